//! The macro that declares the checks as tests.

/// Declares a `#[tokio::test]` for every function in [`crate::checks`], with the same name.
///
/// Each test evaluates the expression `fixture`, and awaits it to get a [`crate::Fixture`].
/// Attributes before `fixture` apply to every test. The calling crate must depend on `tokio` with
/// the features `macros` and `rt`.
///
/// ```
/// mod nats {
///     use lina_conformance::Fixture;
///
///     lina_conformance::declare_tests! {
///         #[ignore = "needs NATS"]
///         fixture: Fixture::new(lina::transport::from_url("nats://localhost").unwrap().transport),
///     }
/// }
/// ```
///
/// For an incomplete adapter, `checks` selects the tests to declare:
///
/// ```
/// # use lina::transport::Embedded as MyTransport;
/// lina_conformance::declare_tests! {
///     fixture: lina_conformance::Fixture::new(MyTransport::in_memory()),
///     checks: [message_fields_survive_round_trip, pipelined_batches_keep_order],
/// }
/// ```
#[macro_export]
macro_rules! declare_tests {
    ($(#[$attribute:meta])* fixture: $fixture:expr $(,)?) => {
        $crate::declare_tests! {
            $(#[$attribute])*
            fixture: $fixture,
            checks: [
                message_fields_survive_round_trip,
                pipelined_batches_keep_order,
                publish_to_missing_queue_fails_or_is_stored,
                large_body_is_parked_or_sent_through_blob_store,

                unacked_messages_are_redelivered_in_order,
                acks_are_applied_before_close_returns,
                cancelled_receive_loses_no_message,

                prefetch_limits_each_competing_subscription,
                exclusive_standby_takes_over_in_order,
                key_affinity_keeps_key_on_one_subscription,

                successive_consumers_keep_order_without_duplicates,
                consumer_stops_at_limit_and_keeps_order,
                paused_consumer_releases_messages_in_order,

                peek_leaves_queue_unchanged,
                reply_queue_is_deleted_with_its_subscription,
                delivery_order_is_applied_or_refused,

                dead_letters_are_listed_replayed_and_purged,
                concurrent_replays_send_each_dead_letter_once,

                topic_subscription_receives_messages_sent_after_declaration,
                topic_without_subscription_keeps_messages_in_spool,
                topic_subscriptions_have_separate_dead_letters,
                topic_subscription_redelivers_in_order_after_consumer_crash,
            ],
        }
    };
    (
        $(#[$attribute:meta])*
        fixture: $fixture:expr,
        checks: [$($check:ident),+ $(,)?] $(,)?
    ) => {
        // The attributes become one token tree, so that they can be repeated for each check.
        $crate::declare_tests!(@tests [$(#[$attribute])*] $fixture; $($check)+);
    };
    (@tests $attributes:tt $fixture:expr; $($check:ident)+) => {
        $($crate::declare_tests!(@test $attributes $fixture; $check);)+
    };
    (@test [$(#[$attribute:meta])*] $fixture:expr; $check:ident) => {
        #[::tokio::test]
        $(#[$attribute])*
        async fn $check() {
            $crate::checks::$check($fixture.await).await;
        }
    };
}
