//! The streams that store dead letters, and the size limit of a dead letter.

use lina::admin::Decision;

use super::*;

const MAX_PAYLOAD: usize = 1 << 20;

async fn list_dead_letter_numbers(lina: &Lina, queue: &str) -> Vec<u64> {
    list_dead_letters(lina, queue)
        .await
        .iter()
        .map(|letter| parse_number(&letter.message))
        .collect()
}

/// Creates a queue in the shared stream `stream`, and returns its name. Dead letters 0 and 1 are
/// published directly to that stream, and then Lina dead-letters message 2.
async fn create_earlier_and_new_dead_letters(lina: &Lina, stream: &str) -> String {
    let queue = format!("{stream}.new");
    run_nats_py(format!(
        "await js.add_stream(name='{stream}', subjects=['{stream}.>'], max_age=3600)
         for body in [b'0', b'1']: await js.publish('{queue}.dead', body, headers={{'lina-dead-reason': 'earlier'}})"
    ))
    .await;
    assert_eq!(list_dead_letter_numbers(lina, &queue).await, [0, 1]);
    send_messages(lina, &queue, [create_numbered_message(2)]).await;
    reject_messages(lina, &queue, 1, "rejected").await;
    queue
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn dead_letter_is_stored_outside_shared_stream() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let stream = generate_queue_name();
    let queue = create_earlier_and_new_dead_letters(&lina, &stream).await;
    let output = run_nats_py(format!(
        "print((await js.stream_info('{stream}')).state.messages)
         dead = await js.stream_info('{stream}~new~dead')
         print(dead.state.messages, bool(dead.config.max_age))"
    ));
    assert_eq!(output.await, "3\n1 False\n");
    assert_eq!(list_dead_letter_numbers(&lina, &queue).await, [0, 1, 2]);
    assert_eq!(get_ready_count(&lina, &format!("{queue}.dead")).await, 3);

    let replay_even = |letter: &lina::admin::DeadLetter| match parse_number(&letter.message) {
        1 => Decision::Keep,
        _ => Decision::Replay,
    };
    lina.dead_letters(&queue, replay_even).await.unwrap();
    assert_eq!(list_dead_letter_numbers(&lina, &queue).await, [1]);
    assert_eq!(
        consume_messages(&lina, &queue, 2).await.iter().map(parse_number).collect::<Vec<_>>(),
        [0, 2]
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn dead_letter_consumer_reads_shared_stream_first() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let stream = generate_queue_name();
    let queue = create_earlier_and_new_dead_letters(&lina, &stream).await;
    assert_received_in_order(&lina, &format!("{queue}.dead"), 0..3).await;
    assert!(list_dead_letters(&lina, &queue).await.is_empty());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn message_near_max_payload_is_dead_lettered_and_replayed_unchanged() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let queue = generate_queue_name();
    // The headers take 127 bytes, so only the first message has space for part of a reason.
    let messages = [(0, 170), (1, 150), (2, 130)].map(|(number, margin)| {
        create_padded_message(number, MAX_PAYLOAD - margin)
            .with_key("k")
            .with_content_type("text/plain")
    });
    send_messages(&lina, &queue, messages.clone()).await;
    reject_messages(&lina, &queue, 3, "a reason that is too long for the remaining space").await;
    let letters = list_dead_letters(&lina, &queue).await;
    assert_eq!(letters.len(), 3);
    assert_eq!(letters[0].reason, "a reason that is");

    lina.dead_letters(&queue, |_| Decision::Replay).await.unwrap();
    let replayed = consume_messages(&lina, &queue, 3).await;
    for ((sent, letter), received) in messages.iter().zip(&letters).zip(&replayed) {
        assert!(!letter.is_parked && received.body() == sent.body());
        assert!(*received == letter.message);
        assert!(letter.message.created().is_some());
        assert_eq!((received.key(), received.content_type()), (sent.key(), sent.content_type()));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn foreign_message_at_size_limit_is_dead_lettered_and_replayed() {
    let id_header_bytes = "NATS/1.0\r\nNats-Msg-Id: m1\r\n\r\n".len();
    for (max_msg_size, headers, body_bytes) in [
        (-1, "None", MAX_PAYLOAD),
        (-1, "{'Nats-Msg-Id': 'm1'}", MAX_PAYLOAD - id_header_bytes),
        (5000, "None", 5000),
    ] {
        let (_directory, lina) = open_shared_broker(Kind::Nats).await;
        let queue = generate_queue_name();
        run_nats_py(format!(
            "await js.add_stream(name='{queue}', max_msg_size={max_msg_size})
             await js.publish('{queue}', b'x' * {body_bytes}, headers={headers})
             await js.publish('{queue}', b'1')"
        ))
        .await;
        let handler = async |message: Message| match message.body().len() {
            1 => Ok(()),
            _ => Err(lina::Failure::permanent("rejected")),
        };
        with_timeout(lina.consumer(&queue).limit(1).run(handler)).await.unwrap();

        let body = "x".repeat(body_bytes);
        let [letter] = &list_dead_letters(&lina, &queue).await[..] else {
            panic!("expected one dead letter")
        };
        assert!(*letter.message.body() == body && letter.message.id().is_some());
        lina.dead_letters(&queue, |_| Decision::Replay).await.unwrap();
        assert!(*consume_messages(&lina, &queue, 1).await[0].body() == body);
    }
}
