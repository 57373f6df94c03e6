//! Interoperation with each broker's own JMS client.

use lina::Value;
use lina::actions::ActionError;

use super::*;
use crate::actions::GenerateText;

on_brokers!(activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ => [
    messages_interoperate_with_jms_client,
    send_all_receives_replies_from_jms_responder,
    structured_message_is_dead_lettered_and_original_is_preserved,
]);

async fn messages_interoperate_with_jms_client(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let queue = generate_queue_name();
    // A keyed message has a JMS priority only on a priority queue, which ActiveMQ lacks.
    let jms_priority = if kind == Kind::ActiveMq { 4 } else { 7 };
    lina.declare(&queue, (kind != Kind::ActiveMq).then_some(lina::Order::Priority)).await.unwrap();

    let text_message = Message::json("café")
        .unwrap()
        .with_key("customer:7")
        .with_correlation_id("call-1")
        .with_reply_to(&queue)
        .with_priority(7)
        .with_header("jms-type", "order")
        .with_header("note", "a:b\\c")
        .with_header("till", 3)
        .with_header("gift", true);
    send_messages(&lina, &queue, [text_message, Message::new(vec![0, 255])]).await;
    assert_eq!(
        run_java_client(kind, "receive", &queue, 2).await,
        format!(
            "text \"café\"|call-1|{queue}|order|customer:7|{jms_priority}|a:b\\c|3|true\n\
             bytes 00ff|null|null|null|null|4|null|null|false\n"
        )
    );

    run_java_client(kind, "send", &queue, 2).await;
    let [text, bytes] = &consume_messages(&lina, &queue, 2).await[..] else {
        panic!("expected 2 messages")
    };
    assert_eq!((text.text().unwrap(), text.content_type()), ("café \u{1f4da}", Some("text/plain")));
    assert_eq!((text.correlation_id(), text.reply_to()), (Some("call-1"), Some(&*queue)));
    // ActiveMQ does not expose the message group to STOMP clients.
    let key = (kind != Kind::ActiveMq).then_some("customer:7");
    assert_eq!((text.key(), text.priority()), (key, Some(7)));
    // STOMP header values are always strings.
    let has_typed_headers = kind == Kind::Artemis;
    let gift: Value = if has_typed_headers { true.into() } else { "true".into() };
    let till: Value = if has_typed_headers { 3.into() } else { "3".into() };
    let expected_headers = [
        ("gift", &gift),
        ("jms-type", &"order".into()),
        ("note", &"a:b\\c".into()),
        ("till", &till),
    ];
    assert_eq!(text.headers().collect::<Vec<_>>(), expected_headers);
    assert_eq!(
        (&bytes.body()[..], bytes.content_type(), bytes.priority()),
        (&[0, 255, 10][..], None, None)
    );
    assert!(text.id().is_some() && text.id() != bytes.id() && text.created().is_some());
}

async fn send_all_receives_replies_from_jms_responder(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let queue = generate_queue_name();
    lina.declare(&queue, None).await.unwrap();
    let caller = lina.caller(&queue);
    let (outcomes, _) = tokio::join!(
        caller.send_all([2, 0, 1].map(GenerateText), WAIT_TIMEOUT),
        run_java_client(kind, "respond", &queue, 3)
    );

    let results: Vec<_> = outcomes.unwrap().into_iter().map(|outcome| outcome.result).collect();
    assert!(
        matches!(&results[..], [Ok(two), Err(ActionError::Failed(())), Ok(one)] if two == "xx" && one == "x"),
        "{results:?}"
    );
}

async fn structured_message_is_dead_lettered_and_original_is_preserved(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let queue = generate_queue_name();
    lina.declare(&queue, None).await.unwrap();
    run_java_client(kind, "send-structured", &queue, 4).await;
    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(parse_number(&message));
        Ok(())
    };
    lina.consumer(&queue).until(log.clone().wait_for_len(1)).run(handler).await.unwrap();
    assert_eq!(log.entries(), [0]);

    let letters = list_dead_letters(&lina, &queue).await;
    assert!(
        letters.len() >= 2 && letters.iter().all(|letter| letter.reason.contains("JMS")),
        "{letters:?}"
    );

    let original_queue = match kind {
        Kind::ActiveMq => "ActiveMQ.DLQ".into(),
        Kind::HornetQ => format!("{queue}.unreadable"),
        _ => format!("{queue}.dead"),
    };
    assert!(run_java_client(kind, "receive", &original_queue, 2).await.starts_with("object|"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Artemis"]
async fn property_types_survive_dead_letter_replay_and_bridge_on_artemis() {
    let (_directory, lina) = open_shared_broker(Kind::Artemis).await;
    let queue = generate_queue_name();
    lina.declare(&queue, None).await.unwrap();
    run_java_client(Kind::Artemis, "send-typed", &queue, 1).await;
    dead_letter_next(&lina, &queue).await;

    let replay = |letter: &lina::admin::DeadLetter| {
        assert_eq!(letter.message.header("d"), Some(&Value::Integer(4)));
        lina::admin::Decision::Replay
    };
    lina.dead_letters(&queue, replay).await.unwrap();

    let bridged_queue = generate_queue_name();
    with_timeout(lina.consumer(&queue).limit(1).bridge(&lina, &bridged_queue)).await.unwrap();
    assert_eq!(
        run_java_client(Kind::Artemis, "receive-types", &bridged_queue, 1).await.trim(),
        "Byte:-1 Short:2 Integer:3 Long:4 Float:0.1 exists=true:null"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Artemis"]
async fn amqp_only_types_pass_through_artemis() {
    let (_directory, lina) = open_shared_broker(Kind::Artemis).await;
    let queue = generate_queue_name();
    let uuid = "0190a1b2-c3d4-7e5f-8a9b-0c1d2e3f4a5b";
    // The header is not sent, so the consumer derives it from the types on the wire.
    let types = "@message-id=ulong,@correlation-id=uuid,at=timestamp,tenant=uuid,@body=binary";
    let sent = create_numbered_message(0)
        .with_id("18446744073709551615")
        .with_correlation_id(uuid)
        .with_header("at", 1_700_000_000_000_i64)
        .with_header("tenant", uuid)
        .with_header("lina-amqp-types", types);
    send_messages(&lina, &queue, [sent.clone()]).await;
    let received = consume_messages(&lina, &queue, 1).await.remove(0);
    assert_eq!(received, sent.with_created(received.created().unwrap()));
}
