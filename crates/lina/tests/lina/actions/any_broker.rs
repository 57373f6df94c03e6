//! Action tests that run in memory, on the embedded queue, and on each broker with replies.

use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::future::join_all;
use lina::actions::{ActionError, Caller, time_left};
use lina::{Durability, Message};
use tokio::sync::Barrier;
use tokio::time::sleep;

use super::*;

/// A request queue, and one `Lina` each for the caller and the workers.
struct ActionFixture {
    caller_lina: Lina,
    /// A clone of `caller_lina` for `memory:`, because an in-memory broker belongs to one `Lina`.
    worker_lina: Lina,
    queue: String,
    caller: Caller,
    _directory: tempfile::TempDir,
}

impl ActionFixture {
    /// `DIRECTORY` in `url` is replaced with the path of a temporary directory.
    async fn new(url: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let url = url.replace("DIRECTORY", directory.path().to_str().unwrap());
        let open_client = async || {
            Lina::builder().broker(&url).durability(Durability::Broker).open().await.unwrap()
        };
        let caller_lina = open_client().await;
        let worker_lina = if url == "memory:" { caller_lina.clone() } else { open_client().await };
        let queue = generate_queue_name();
        let caller = caller_lina.caller(&queue);
        Self { caller_lina, worker_lina, queue, caller, _directory: directory }
    }

    /// Starts a worker that handles `Job` and `GenerateText`.
    fn spawn_default_worker(&self) -> WorkerGuard {
        spawn_worker(create_worker(&self.worker_lina, &self.queue))
    }

    /// Starts a worker whose handlers return only when `job_count` of them are running.
    fn spawn_barrier_worker(&self, job_count: usize) -> WorkerGuard {
        let barrier = Arc::new(Barrier::new(job_count));
        spawn_worker(self.worker_lina.worker(&self.queue).on(async move |job: Job| {
            barrier.wait().await;
            Ok(job.number)
        }))
    }

    /// Waits until the queue is empty, and asserts that it has no dead letters.
    async fn assert_queue_drains(&self) {
        wait_until("the queue is empty", async || {
            let info = self.caller_lina.inspect(&self.queue).await.unwrap().unwrap();
            info.ready + info.held.unwrap_or(0) == 0
        })
        .await;
        let dead_letter_info = self.caller_lina.inspect_dead_letters(&self.queue).await.unwrap();
        assert_eq!(dead_letter_info.unwrap_or_default().ready, 0);
    }
}

async fn send_all_returns_outcomes_in_order_and_isolates_failures(fixture: ActionFixture) {
    let _worker = fixture.spawn_default_worker();
    // The first call connects, which must not count against the short timeout below.
    fixture.caller.call(create_job(0), WAIT_TIMEOUT).await.unwrap();
    let jobs = [
        Job { delay_ms: 200, ..create_job(7) },
        create_failing_job(JobError::SoldOut),
        create_failing_job(JobError::Hang),
        create_failing_job(JobError::Panic),
        create_job(8),
    ];
    let outcomes = fixture.caller.send_all(jobs.clone(), Duration::from_secs(3)).await.unwrap();

    let indexed_actions = outcomes.iter().map(|outcome| (outcome.index, &outcome.action));
    assert!(indexed_actions.eq(jobs.iter().enumerate()));
    let expected = [
        "Ok(7)",
        "Err(Failed(SoldOut))",
        "Err(Timeout(None))",
        r#"Err(Panicked("injected panic"))"#,
        "Ok(8)",
    ];
    assert_eq!(format_results(&outcomes), expected);
    fixture.assert_queue_drains().await;
}

async fn worker_runs_200_actions_concurrently(fixture: ActionFixture) {
    let _worker = fixture.spawn_barrier_worker(200);
    let outcomes = fixture.caller.send_all((0..400).map(create_job), WAIT_TIMEOUT).await.unwrap();
    assert_eq!(unwrap_outputs(outcomes), Vec::from_iter(0..400));
}

async fn replies_match_requests_with_1000_concurrent_callers(fixture: ActionFixture) {
    let _worker = fixture.spawn_default_worker();
    let spawn_caller = |caller_index: u64| {
        let caller = fixture.caller.clone();
        let numbers = caller_index * 10..(caller_index + 1) * 10;
        tokio::spawn(async move {
            let jobs = numbers.clone().map(create_job);
            let outcomes = caller.send_all(jobs, WAIT_TIMEOUT).await.unwrap();
            assert_eq!(unwrap_outputs(outcomes), Vec::from_iter(numbers));
        })
    };
    for result in join_all((0..1000).map(spawn_caller)).await {
        result.unwrap();
    }
}

async fn order_id_serializes_only_its_actions_with_multiple_workers(fixture: ActionFixture) {
    let (log, handler_log) = EventLog::new_pair();
    // No handler passes the barrier unless both order ids run concurrently.
    let barrier = Arc::new(Barrier::new(2));
    let handler = async move |job: Job| {
        handler_log.push((job.number, "start"));
        barrier.wait().await;
        sleep(Duration::from_millis(20 - job.number)).await;
        handler_log.push((job.number, "end"));
        if job.number == 4 { Err(JobError::SoldOut) } else { Ok(job.number) }
    };
    let _workers: Vec<_> = (0..3)
        .map(|_| spawn_worker(fixture.worker_lina.worker(&fixture.queue).on(handler.clone())))
        .collect();
    let jobs = (0..12)
        .map(|number| Job { order_id: Some((number % 2).to_string()), ..create_job(number) });
    let outcomes = fixture.caller.send_all(jobs, WAIT_TIMEOUT).await.unwrap();

    assert_eq!(outcomes.iter().filter(|outcome| outcome.result.is_ok()).count(), 11);
    for parity in 0..2 {
        let expected =
            (parity..12).step_by(2).flat_map(|number| [(number, "start"), (number, "end")]);
        assert!(log.entries().into_iter().filter(|(number, _)| number % 2 == parity).eq(expected));
    }
}

async fn order_id_does_not_serialize_separate_calls(fixture: ActionFixture) {
    let _worker = fixture.spawn_barrier_worker(5);
    let call_job = |number| {
        let job = Job { order_id: Some("steps".into()), ..create_job(number) };
        fixture.caller.call(job, WAIT_TIMEOUT)
    };
    let results = join_all((0..5).map(call_job)).await;
    assert!(results.into_iter().map(Result::unwrap).eq(0..5));
}

async fn expired_actions_are_neither_started_nor_dead_lettered(fixture: ActionFixture) {
    fixture.caller_lina.declare(&fixture.queue, None).await.unwrap();
    let jobs = (0..5).map(create_job);
    let outcomes = fixture.caller.send_all(jobs, Duration::from_secs(1)).await.unwrap();
    assert!(outcomes.iter().all(|outcome| matches!(outcome.result, Err(ActionError::Timeout(_)))));
    // A request's TTL starts when the broker receives it, so it can end after the call's deadline.
    sleep(Duration::from_secs(2)).await;

    let log = EventLog::new();
    let _worker = spawn_worker(create_logging_worker(&fixture.worker_lina, &fixture.queue, &log));
    assert_eq!(fixture.caller.call(create_job(5), WAIT_TIMEOUT).await.unwrap(), 5);
    assert_eq!(log.entries(), [5]);
    assert!(list_dead_letters(&fixture.caller_lina, &fixture.queue).await.is_empty());
}

async fn reply_to_cancelled_call_is_ignored_by_next_call(fixture: ActionFixture) {
    let log = EventLog::new();
    let _worker = spawn_worker(create_logging_worker(&fixture.worker_lina, &fixture.queue, &log));
    let cancelled_job = Job { delay_ms: 200, ..create_job(1) };
    tokio::select! {
        result = fixture.caller.call(cancelled_job, WAIT_TIMEOUT) => {
            panic!("the call completed before it was cancelled: {result:?}");
        }
        () = log.clone().wait_for_len(1) => {}
    }

    let next_job = Job { delay_ms: 600, ..create_job(2) };
    assert_eq!(fixture.caller.call(next_job, WAIT_TIMEOUT).await.unwrap(), 2);
}

async fn requests_of_aborted_worker_are_redelivered_to_another(fixture: ActionFixture) {
    let (log, handler_log) = EventLog::new_pair();
    let hanging_worker =
        spawn_worker(fixture.worker_lina.worker(&fixture.queue).on(async move |_: Job| {
            handler_log.push(());
            std::future::pending().await
        }));
    let call_future = fixture.caller.send_all((0..5).map(create_job), WAIT_TIMEOUT);
    let replace_worker = async {
        log.wait_for_len(5).await;
        drop(hanging_worker);
        fixture.spawn_default_worker()
    };
    let (outcomes, _replacement_worker) = tokio::join!(call_future, replace_worker);
    assert_eq!(unwrap_outputs(outcomes.unwrap()), [0, 1, 2, 3, 4]);
}

async fn nested_calls_inherit_deadline(fixture: ActionFixture) {
    let nested_caller = fixture.worker_lina.caller(&fixture.queue);
    let (log, handler_log) = EventLog::new_pair();
    // Job N calls job N - 1 twice and adds the results, so it returns 2^N.
    let handler = async move |parent: Job| {
        handler_log.push(time_left().unwrap());
        if parent.number == 0 {
            return Ok(1);
        }
        let child_jobs = vec![create_job(parent.number - 1); 2];
        let outcomes = nested_caller.send_all(child_jobs, WAIT_TIMEOUT * 100).await.unwrap();
        Ok(unwrap_outputs(outcomes).iter().sum())
    };
    let _worker = spawn_worker(fixture.worker_lina.worker(&fixture.queue).on(handler));
    assert_eq!(fixture.caller.call(create_job(3), WAIT_TIMEOUT).await.unwrap(), 8);

    let expected_range = WAIT_TIMEOUT / 2..WAIT_TIMEOUT + SETTLE_DELAY;
    for remaining_time in log.entries() {
        assert!(expected_range.contains(&remaining_time), "{remaining_time:?}");
    }
}

async fn mix_returns_typed_results_and_slow_type_does_not_starve_others(fixture: ActionFixture) {
    let _worker = spawn_worker(
        create_worker(&fixture.worker_lina, &fixture.queue).queue_per_action().concurrency(2),
    );
    let caller = fixture.caller.clone().queue_per_action();
    // The first call connects, which must not count against the short timeout below.
    caller.call(GenerateText(0), WAIT_TIMEOUT).await.unwrap();

    let mut mix = caller.mix();
    let hanging_tickets: Vec<_> =
        (0..10).map(|_| mix.add(&create_failing_job(JobError::Hang))).collect();
    let text_ticket = mix.add(&GenerateText(2));
    let mut outcomes = mix.send_all(Duration::from_secs(2)).await.unwrap();

    assert_eq!(outcomes.take(text_ticket).unwrap(), "xx");
    for ticket in hanging_tickets {
        assert!(matches!(outcomes.take(ticket), Err(ActionError::Timeout(None))));
    }
    let ticket_of_other_mix = caller.mix().add(&GenerateText(1));
    assert!(matches!(outcomes.take(ticket_of_other_mix), Err(ActionError::Other(_))));
}

async fn invalid_request_or_reply_fails_only_its_action_with_cause(fixture: ActionFixture) {
    /// Has the name of `GenerateText`, but a different output type.
    #[derive(Deserialize, Serialize)]
    struct WrongOutputAction(usize);

    impl Action for WrongOutputAction {
        const NAME: &str = "text";
        type Output = bool;
        type Error = ();
    }

    let _worker = fixture.spawn_default_worker();
    let error = fixture.caller.call(WrongOutputAction(1), WAIT_TIMEOUT).await.unwrap_err();
    assert!(format!("{error:?}").contains("cannot read the reply"), "{error:?}");

    let create_request = |action_name: &str, body: Vec<u8>| {
        Message::new(body).with_header("lina-action", action_name)
    };
    let requests = [
        create_request("job", "{invalid".into()),
        create_request("unknown", vec![]),
        create_request("text", vec![b' '; Message::MAX_BODY_BYTES + 1]),
        create_request("text", "1".into()),
    ];
    let mut outcomes: Vec<_> =
        fixture.caller.stream_requests(requests, WAIT_TIMEOUT).unwrap().collect().await;
    outcomes.sort_by_key(|(index, _)| *index);

    let expected_texts =
        ["cannot read the request", r#"UnknownAction("unknown")"#, "the limit is 64 MiB", "Ok("];
    for ((_, outcome), expected_text) in outcomes.iter().zip(expected_texts) {
        assert!(format!("{outcome:?}").contains(expected_text), "{outcome:?}");
    }
    fixture.assert_queue_drains().await;
}

async fn stream_all_yields_outcomes_in_completion_order(fixture: ActionFixture) {
    let _worker = fixture.spawn_default_worker();
    let jobs = [create_failing_job(JobError::Hang), create_job(1)];
    let started_at = Instant::now();
    let first_outcome =
        fixture.caller.stream_all(jobs, WAIT_TIMEOUT).unwrap().next().await.unwrap();

    assert_eq!(first_outcome.index, 1);
    assert_eq!(first_outcome.action, create_job(1));
    assert!(started_at.elapsed() < WAIT_TIMEOUT);
}

/// Defines `$module`, with one test for each case above, on the broker at `$url`.
macro_rules! define_broker_tests {
    ($module:ident, $url:expr, $attribute:meta) => {
        define_broker_tests!($module, $url, $attribute:
            send_all_returns_outcomes_in_order_and_isolates_failures,
            worker_runs_200_actions_concurrently,
            replies_match_requests_with_1000_concurrent_callers,
            order_id_serializes_only_its_actions_with_multiple_workers,
            order_id_does_not_serialize_separate_calls,
            expired_actions_are_neither_started_nor_dead_lettered,
            reply_to_cancelled_call_is_ignored_by_next_call,
            requests_of_aborted_worker_are_redelivered_to_another,
            nested_calls_inherit_deadline,
            mix_returns_typed_results_and_slow_type_does_not_starve_others,
            invalid_request_or_reply_fails_only_its_action_with_cause,
            stream_all_yields_outcomes_in_completion_order);
    };
    ($module:ident, $url:expr, $attribute:meta: $($case:ident),*) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[$attribute]
            async fn $case() {
                super::$case(super::ActionFixture::new($url).await).await;
            }
        )*}
    };
}

define_broker_tests!(memory, "memory:", cfg(test));
define_broker_tests!(file, "file:DIRECTORY", cfg(test));
define_broker_tests!(rabbitmq, &lina_testbed::RabbitMq::shared().url(), ignore = "needs RabbitMQ");
define_broker_tests!(
    activemq,
    &lina_testbed::Broker::shared(lina_testbed::Kind::ActiveMq).url(),
    ignore = "needs ActiveMQ"
);
define_broker_tests!(
    artemis,
    &lina_testbed::Broker::shared(lina_testbed::Kind::Artemis).url(),
    ignore = "needs Artemis"
);
define_broker_tests!(
    hornetq,
    &lina_testbed::Broker::shared(lina_testbed::Kind::HornetQ).url(),
    ignore = "needs HornetQ"
);
define_broker_tests!(
    nats,
    &lina_testbed::Broker::shared(lina_testbed::Kind::Nats).url(),
    ignore = "needs NATS"
);
