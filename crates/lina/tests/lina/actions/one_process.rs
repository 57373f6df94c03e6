//! Action tests that do not depend on the broker, and so run within one process.

use std::time::UNIX_EPOCH;

use futures_util::StreamExt;
use lina::actions::ActionError;
use lina::testing::Harness;
use lina::{ErrorKind, Failure, Message, Next, Order};
use tokio::time::sleep;

use super::*;

#[tokio::test]
async fn calls_time_out_with_cause_when_broker_is_unreachable() {
    let (_directory, lina) =
        open_lina(&format!("amqp://127.0.0.1:{}", lina_testbed::find_free_port())).await;
    let caller = lina.caller("q");
    let jobs = (0..20_000).map(create_job);
    let outcomes = with_timeout(caller.send_all(jobs, Duration::from_secs(1))).await.unwrap();
    assert_eq!(outcomes.len(), 20_000);
    for outcome in &outcomes {
        let Err(ActionError::Timeout(Some(cause))) = &outcome.result else {
            panic!("expected a timeout with a cause, got {outcome:?}");
        };
        assert!(cause.to_string().contains("127.0.0.1"), "{cause}");
    }

    // An empty call or an invalid queue name returns without waiting for the broker.
    let no_timeout = Duration::MAX;
    assert!(with_timeout(caller.send_all(Vec::<Job>::new(), no_timeout)).await.unwrap().is_empty());
    with_timeout(caller.mix().send_all(no_timeout)).await.unwrap();
    let error = lina.caller("a\nb").send_all([create_job(0)], no_timeout).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);

    // Shutdown ends a pending call.
    let call_future = with_timeout(caller.call(create_job(0), no_timeout));
    let (result, _) = tokio::join!(call_future, lina.shutdown(SETTLE_DELAY));
    assert!(matches!(result, Err(ActionError::Other(error)) if error.kind() == ErrorKind::Closed));
}

#[tokio::test]
async fn call_completes_after_broker_outage() {
    let harness = Harness::new().await.unwrap();
    let log = EventLog::new();
    let _worker = spawn_worker(create_logging_worker(harness.lina(), "q", &log));
    let caller = harness.lina().caller("q");
    let jobs = (0..5).map(|number| Job { delay_ms: 100, ..create_job(number) });
    let inject_outage = async {
        log.wait_for_len(5).await;
        harness.broker().set_down(true);
        // The jobs finish during the outage, so their replies cannot be published.
        sleep(SETTLE_DELAY).await;
        harness.broker().set_down(false);
    };
    let (outcomes, ()) = tokio::join!(caller.send_all(jobs, WAIT_TIMEOUT), inject_outage);
    assert_eq!(unwrap_outputs(outcomes.unwrap()), [0, 1, 2, 3, 4]);
}

#[tokio::test]
async fn send_all_completes_when_actions_exceed_buffer_capacity() {
    let lina = open_in_memory().await;
    let _worker = spawn_worker(create_worker(&lina, "q"));
    let outcomes =
        lina.caller("q").send_all((0..20_000).map(create_job), WAIT_TIMEOUT).await.unwrap();
    assert_eq!(unwrap_outputs(outcomes), Vec::from_iter(0..20_000));
}

#[tokio::test]
async fn deadline_cancels_running_action_and_skips_prefetched_action() {
    let lina = open_in_memory().await;
    let log = EventLog::new();
    let sequential_worker = create_logging_worker(&lina, "q", &log).concurrency(1);
    let _worker = spawn_worker(sequential_worker.configure(|consumer| consumer.prefetch(10)));
    let caller = lina.caller("q");
    caller.call(create_job(9), WAIT_TIMEOUT).await.unwrap();

    // Job 0 hangs until the deadline, so job 1 must never start.
    let jobs = [create_failing_job(JobError::Hang), create_job(1)];
    caller.send_all(jobs, Duration::from_secs(1)).await.unwrap();
    assert_eq!(caller.call(create_job(2), WAIT_TIMEOUT).await.unwrap(), 2);
    assert_eq!(log.entries(), [9, 0, 2]);
}

#[tokio::test]
async fn request_is_handled_despite_caller_clock_skew() {
    let lina = open_in_memory().await;
    let _worker = spawn_worker(lina.worker("q").on(run_job));
    let request = Message::json(&create_job(1)).unwrap().with_created(UNIX_EPOCH + SETTLE_DELAY);
    let (_, reply) =
        lina.caller("q").stream_requests([request], WAIT_TIMEOUT).unwrap().next().await.unwrap();
    assert_eq!(parse_number(&reply.unwrap()), 1);
}

#[tokio::test]
async fn queued_actions_start_in_declared_queue_order() {
    for (order, expected) in
        [(Order::Fifo, [0, 1, 2]), (Order::Lifo, [2, 1, 0]), (Order::Priority, [1, 2, 0])]
    {
        let lina = open_in_memory().await;
        let log = EventLog::new();
        lina.declare("q", Some(order)).await.unwrap();
        let jobs = (0..)
            .zip([1, 9, 5])
            .map(|(number, priority)| Job { priority: Some(priority), ..create_job(number) });
        let caller = lina.caller("q");
        let spawn_worker_when_queued = async {
            wait_until("all requests are queued", async || get_ready_count(&lina, "q").await == 3)
                .await;
            spawn_worker(create_logging_worker(&lina, "q", &log).order(order).concurrency(1))
        };
        let (outcomes, _worker) =
            tokio::join!(caller.send_all(jobs, WAIT_TIMEOUT), spawn_worker_when_queued);

        assert_eq!(unwrap_outputs(outcomes.unwrap()), [0, 1, 2]);
        assert_eq!(log.entries(), expected);
    }
}

#[tokio::test]
async fn middleware_observes_action_errors_and_its_failure_is_replied_without_retry() {
    let lina = open_in_memory().await;
    let (log, middleware_log) = EventLog::new_pair();
    let middleware = async move |request: Message, next: Next| {
        if request.parse_json::<Job>()?.number == 13 {
            return Err(Failure::retry("not allowed"));
        }
        next.run(request).await.inspect_err(|failure| middleware_log.push(failure.to_string()))
    };
    let _worker = spawn_worker(create_worker(&lina, "q").wrap(middleware));
    let jobs = [create_job(1), create_job(13), create_failing_job(JobError::SoldOut)];
    let outcomes = lina.caller("q").send_all(jobs, WAIT_TIMEOUT).await.unwrap();

    let expected = ["Ok(1)", "Err(Other(Worker: not allowed))", "Err(Failed(SoldOut))"];
    assert_eq!(format_results(&outcomes), expected);
    assert_eq!(log.entries(), [r#"the action failed: "SoldOut""#]);
}

#[tokio::test]
async fn failed_request_without_reply_address_is_dead_lettered() {
    let harness = Harness::new().await.unwrap();
    let jobs =
        [create_job(1), create_failing_job(JobError::SoldOut), create_failing_job(JobError::Panic)];
    for job in jobs {
        harness.send("q", Message::json(&job).unwrap()).await.unwrap();
    }
    let job_worker = harness.lina().worker("q").on(run_job).concurrency(1);
    job_worker
        .configure(|consumer| consumer.attempts(2).until_idle(SETTLE_DELAY))
        .run()
        .await
        .unwrap();
    assert!(harness.dead_letters("q").iter().map(|letter| letter.attempts).eq([1, 2]));
}

#[tokio::test]
async fn request_has_no_deadline_when_resent_by_producer() {
    let lina = open_in_memory().await;
    let archive_producer = lina.producer("archive").await.unwrap();
    let handler = async move |request: Message| {
        assert!(request.deadline().is_some());
        archive_producer.send(request).await?;
        Ok(())
    };

    // The handler sends no reply, so the test does not await the call.
    let caller = lina.caller("q");
    let call_task = tokio::spawn(async move { caller.call(create_job(0), WAIT_TIMEOUT).await });
    with_timeout(lina.consumer("q").limit(1).run(handler)).await.unwrap();
    call_task.abort();
    assert_eq!(receive_exactly(&lina, "archive", 1).await[0].deadline(), None);
}

#[tokio::test]
async fn misconfigured_worker_fails_to_start() {
    let lina = open_in_memory().await;
    let cases = [
        (lina.worker("q"), "no handlers"),
        (create_worker(&lina, "q").on(run_job), "two handlers"),
        (create_worker(&lina, "q").concurrency(0), "concurrency"),
    ];
    for (invalid_worker, expected_text) in cases {
        let error = invalid_worker.run().await.unwrap_err();
        assert!(error.to_string().contains(expected_text), "{error}");
    }
}

#[tokio::test]
async fn worker_uses_concurrency_set_through_configure() {
    let lina = open_in_memory().await;
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |job: Job| {
        handler_log.push(job.number);
        sleep(Duration::from_millis(20)).await;
        handler_log.push(job.number);
        Ok(job.number)
    };
    let _worker =
        spawn_worker(lina.worker("q").configure(|consumer| consumer.concurrency(1)).on(handler));
    lina.caller("q").send_all((0..4).map(create_job), WAIT_TIMEOUT).await.unwrap();
    assert_eq!(log.entries(), [0, 0, 1, 1, 2, 2, 3, 3]);
}
