//! Runs the conformance suite on the toy adapter.
//!
//! A complete adapter omits `checks`, and so runs every check. The toy adapter supports only one
//! subscription per queue and ignores `prefetch`, so it would fail these two:
//!
//! - `prefetch_limits_each_competing_subscription`
//! - `key_affinity_keeps_key_on_one_subscription`

use lina_conformance::{Fixture, declare_tests};

use super::ToyBroker;

declare_tests! {
    fixture: Fixture::new(ToyBroker::default()),
    checks: [
        message_fields_survive_round_trip,
        pipelined_batches_keep_order,
        publish_to_missing_queue_fails_or_is_stored,
        large_body_is_parked_or_sent_through_blob_store,
        unacked_messages_are_redelivered_in_order,
        acks_are_applied_before_close_returns,
        cancelled_receive_loses_no_message,
        exclusive_standby_takes_over_in_order,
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
