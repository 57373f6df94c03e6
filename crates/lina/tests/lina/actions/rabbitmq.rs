//! Actions on RabbitMQ: interoperability with pika, size limits and broker failures.

use futures_util::StreamExt;
use lina::actions::ActionError;
use lina::{ErrorKind, Message, Order};
use lina_testbed::RabbitMq;

use super::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn caller_receives_replies_from_pika_worker() {
    let server = RabbitMq::shared();
    let queue = generate_queue_name();
    let (_directory, lina) = open_lina(&server.url()).await;
    lina.declare(&queue, None).await.unwrap();

    // The script sends each reply twice. The caller must ignore the duplicate.
    let script = format!(
        "import json
for _, (method, request, body) in zip(range(3), channel.consume('{queue}')):
    job = json.loads(body)
    budget_ms = request.headers['lina-budget-ms']
    print(request.headers['lina-action'], 60_000 < budget_ms == int(request.expiration))
    if job['error']:
        reply = job['error']
        headers = {{'lina-status': 'failed'}}
    else:
        reply = job['number'] * 2
        headers = None
    properties = pika.BasicProperties(correlation_id=request.correlation_id, headers=headers)
    for _ in range(2):
        channel.basic_publish('', request.reply_to, json.dumps(reply), properties)
    channel.basic_ack(method.delivery_tag)"
    );
    let pika_task = tokio::task::spawn_blocking(move || server.run_pika(&script));
    let jobs = [create_job(1), create_failing_job(JobError::SoldOut), create_job(4)];
    let outcomes = lina.caller(&queue).send_all(jobs, WAIT_TIMEOUT).await.unwrap();

    assert_eq!(format_results(&outcomes), ["Ok(2)", "Err(Failed(SoldOut))", "Ok(8)"]);
    assert_eq!(pika_task.await.unwrap(), "job True\n".repeat(3));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn worker_replies_to_pika_caller_with_clock_skew() {
    let server = RabbitMq::shared();
    let queue = generate_queue_name();
    let (_directory, lina) = open_lina(&server.url()).await;
    lina.declare(&queue, None).await.unwrap();
    let _worker = spawn_worker(lina.worker(&queue).on(generate_text));

    let stdout = server.run_pika(&format!(
        "reply_queue = channel.queue_declare('', exclusive=True).method.queue
request = pika.BasicProperties(
    reply_to=reply_queue, correlation_id='c', timestamp=1, headers={{'lina-budget-ms': 60000}})
channel.basic_publish('', '{queue}', '3', request)
_, properties, body = next(channel.consume(reply_queue, inactivity_timeout=60))
print(properties.correlation_id, properties.reply_to, properties.expiration, body.decode())"
    ));
    assert_eq!(stdout, "c None None \"xxx\"\n");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn oversized_request_or_reply_fails_only_its_action() {
    let queue = generate_queue_name();
    let (_caller_directory, caller_lina) = open_lina(&RabbitMq::shared().url()).await;
    let (_worker_directory, worker_lina) = open_lina(&RabbitMq::shared().url()).await;
    let _worker = spawn_worker(worker_lina.worker(&queue).on(generate_text));
    let caller = caller_lina.caller(&queue);

    // The number in each request is the length of the text in its reply.
    let oversized_len = RabbitMq::MAX_MESSAGE_BYTES + 1;
    let requests = [
        create_numbered_message(1),
        create_numbered_message(oversized_len as u64),
        create_padded_message(1, oversized_len),
        Message::new("2"),
    ];
    let mut outcomes: Vec<_> =
        caller.stream_requests(requests, WAIT_TIMEOUT).unwrap().collect().await;
    outcomes.sort_by_key(|(index, _)| *index);

    let expected_texts = [
        "Ok(",
        "cannot send the reply: the body is too large",
        "cannot send the request: the body is too large",
        "Ok(",
    ];
    for ((_, outcome), expected_text) in outcomes.iter().zip(expected_texts) {
        assert!(format!("{outcome:?}").contains(expected_text), "{outcome:?}");
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn wrong_password_and_unsupported_order_fail_immediately() {
    let url = RabbitMq::shared().url();
    let (_directory, lina) = open_lina(&url.replace("//", "//guest:wrong@")).await;
    let result = with_timeout(lina.caller("q").call(create_job(0), Duration::MAX)).await;
    assert!(matches!(result, Err(ActionError::Other(error)) if error.kind() == ErrorKind::Refused));

    let error = create_worker(&lina, "q").order(Order::Lifo).run().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn calls_complete_after_broker_restart_and_reply_queue_deletion() {
    let server = RabbitMq::start();
    let (_caller_directory, caller_lina) = open_lina(&server.url()).await;
    let (_worker_directory, worker_lina) = open_lina(&server.url()).await;
    let log = EventLog::new();
    let _worker = spawn_worker(create_logging_worker(&worker_lina, "q", &log).concurrency(10));
    let caller = caller_lina.caller("q");
    // RabbitMQ does not recover a quorum queue if it is killed just after creating the queue.
    caller.call(Job { delay_ms: 3000, ..create_job(0) }, WAIT_TIMEOUT).await.unwrap();

    let jobs = (0..50).map(|number| Job { delay_ms: 300, ..create_job(number) });
    let restart_broker = async {
        log.wait_for_len(15).await;
        server.restart();
    };
    let (outcomes, ()) = tokio::join!(caller.send_all(jobs, WAIT_TIMEOUT), restart_broker);
    assert_eq!(unwrap_outputs(outcomes.unwrap()), Vec::from_iter(0..50));

    let delete_exclusive_queues = "[rabbit_amqqueue:delete(Q, false, false, <<\"test\">>) \
        || Q <- rabbit_amqqueue:list(), amqqueue:get_exclusive_owner(Q) =/= none].";
    server.run_rabbitmqctl(&["eval", delete_exclusive_queues]);
    assert_eq!(caller.call(create_job(7), WAIT_TIMEOUT).await.unwrap(), 7);

    caller_lina.shutdown(SETTLE_DELAY).await;
    worker_lina.shutdown(WAIT_TIMEOUT).await;
    let list_queues = || server.run_rabbitmqctl(&["list_queues", "--no-table-headers", "name"]);
    wait_until("only the request queue remains", async || list_queues().trim() == "q").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn full_reply_queue_does_not_block_other_callers() {
    let server = RabbitMq::shared();
    let queue = generate_queue_name();
    let (_directory, lina) = open_lina(&server.url()).await;
    lina.declare(&queue, None).await.unwrap();
    let log = EventLog::new();
    let _worker = spawn_worker(create_logging_worker(&lina, &queue, &log));

    server.run_pika(&format!(
        "arguments = {{'x-max-length': 0, 'x-overflow': 'reject-publish'}}
channel.queue_declare('{queue}-full', durable=True, arguments=arguments)
request = pika.BasicProperties(reply_to='{queue}-full')
channel.basic_publish('', '{queue}', '{{\"number\":1,\"delay_ms\":0}}', request)"
    ));
    // The job runs a second time because its reply was rejected.
    log.wait_for_len(2).await;
    assert_eq!(lina.caller(&queue).call(create_job(2), WAIT_TIMEOUT).await.unwrap(), 2);
}
