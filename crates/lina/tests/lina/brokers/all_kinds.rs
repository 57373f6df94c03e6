//! Cases that run on ActiveMQ, Artemis, HornetQ, Kafka and NATS.

use std::collections::HashSet;

use lina::sqlx::Sqlite;
use lina_testbed::Database;

use super::*;
use crate::once::{create_message_with_id, create_pool, insert_effect, list_numbers_below};

on_brokers!(activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ, kafka: Kafka, nats: Nats => [
    tls_login_succeeds_only_with_valid_password_and_certificate,
    connection_error_names_protocol_mismatch,
    header_values_cannot_inject_frames,
    oversized_message_is_parked_without_blocking_others,
    dotted_name_is_one_queue_and_wildcards_are_rejected,
    once_commits_each_message_once,
    concurrent_declarations_succeed,
]);

async fn tls_login_succeeds_only_with_valid_password_and_certificate(kind: Kind) {
    let broker = Broker::shared(kind);
    let queue = generate_queue_name();
    let valid_url =
        format!("{}?cacertfile={}/ca.pem", broker.tls_url(), broker.directory().display());
    let (_directory, lina) = open_lina(&valid_url).await;
    send_messages(&lina, &queue, (0..10).map(create_numbered_message)).await;
    assert_received_in_order(&lina, &queue, 0..10).await;

    let wrong_password_url = valid_url.replace("hunter", "sesame");
    let url_without_ca = broker.tls_url();
    let login_causes = ["password", "login", "uthentication", "uthorization"];
    for (url, causes) in
        [(wrong_password_url, &login_causes[..]), (url_without_ca, &["certificate"])]
    {
        let (_directory, lina) = open_lina(&url).await;
        let error = lina.declare(&queue, None).await.unwrap_err();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Refused, "{text}");
        assert!(causes.iter().any(|cause| text.contains(cause)), "{text}");
        assert!(!text.contains("sesame"), "{text}");
    }
}

async fn connection_error_names_protocol_mismatch(kind: Kind) {
    let port = Broker::shared(kind).port();
    let other_schemes = Kind::ALL
        .into_iter()
        .filter(|other| *other != kind && (*other != Kind::Kafka || cfg!(feature = "kafka")))
        .map(|other| other.scheme())
        .chain(["amqp".into()]);
    let attempts = other_schemes.map(|scheme| async move {
        let (_directory, lina) =
            open_lina(&format!("{scheme}://admin:hunter%3A2@127.0.0.1:{port}")).await;
        let text = with_timeout(lina.declare("q", None)).await.unwrap_err().to_string();
        let causes = ["does not use", "handshake", "the server is", "not responded", "login"];
        assert!(causes.iter().any(|cause| text.contains(cause)), "{text}");
    });
    futures_util::future::join_all(attempts).await;
}

async fn header_values_cannot_inject_frames(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let queue = generate_queue_name();
    let texts = [
        "a:b\\c\\n",
        " padded ",
        "",
        "x\r\n\r\nPUB y 0\r\n\n\0SEND\ndestination:z\n\n\0",
        "\u{1f4da}%41",
    ];
    let reserved_header_names = [
        "destination",
        "receipt",
        "content-length",
        "Nats-Msg-Id",
        "_AMQ_DUPL_ID",
        "_HQ_DUPL_ID",
        "lina_id",
    ];
    let messages = texts.map(|text| {
        let mut message = Message::new(text)
            .with_content_type("text/plain")
            .with_key(text)
            .with_header(text, text)
            .with_correlation_id(text);
        for name in reserved_header_names {
            message = message.with_header(name, "1");
        }
        message
    });

    send_messages(&lina, &queue, messages.clone()).await;
    for (sent, received) in messages.iter().zip(consume_messages(&lina, &queue, texts.len()).await)
    {
        assert_eq!(sent.correlation_id(), received.correlation_id());
        assert_eq!((sent.body(), sent.key()), (received.body(), received.key()));
        assert_eq!(sent.headers().collect::<Vec<_>>(), received.headers().collect::<Vec<_>>());
    }
}

async fn oversized_message_is_parked_without_blocking_others(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let queue = generate_queue_name();
    let messages = [
        create_numbered_message(0),
        create_padded_message(1, 3 << 20),
        create_padded_message(2, 900_000).with_content_type("text/plain"),
        create_numbered_message(3).with_header("long", "x".repeat(400_000)),
        create_numbered_message(4),
    ];
    send_messages(&lina, &queue, messages.clone()).await;

    let expected: &[u64] = match kind {
        Kind::Kafka => &[0, 2, 3, 4],
        Kind::Nats => &[0, 2, 4],
        _ => &[0, 1, 2, 4],
    };
    let received = receive_until(&lina, &queue, |message| parse_number(message) == 4).await;
    assert_eq!(received.iter().map(parse_number).collect::<Vec<_>>(), expected);
    assert!(
        received
            .iter()
            .all(|message| message.body() == messages[parse_number(message) as usize].body())
    );

    let parked = list_dead_letters(&lina, &queue).await;
    assert_eq!(parked.len(), messages.len() - expected.len());
    assert!(parked.iter().all(|letter| letter.is_parked && letter.reason.contains("too large")));
}

async fn dotted_name_is_one_queue_and_wildcards_are_rejected(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let prefix = generate_queue_name();
    let names = ["", ".a", ".a.b", "-a", "..a", "."].map(|suffix| format!("{prefix}{suffix}"));
    for (name, index) in names.iter().zip(0..) {
        send_messages(&lina, name, [create_numbered_message(index)]).await;
    }
    for (name, expected) in names.iter().zip(0..) {
        assert_eq!(get_ready_count(&lina, name).await, 1, "{name}");
        assert_eq!(parse_number(&consume_messages(&lina, name, 1).await[0]), expected);
    }

    let patterns: &[&str] = match kind {
        Kind::ActiveMq => &["a.*", "a.>", "a,b", "a?consumer.exclusive=true", " a", "a "],
        Kind::Artemis => &["a.*", "a.#", "a?consumer-priority=1", "a b::", "a b::c::d"],
        Kind::HornetQ => &["a.*", "a.#"],
        Kind::Kafka => &["a.*", "a.>", "a.#", "a,b", "^a"],
        Kind::Nats => &["a.*", "a.>"],
    };
    for pattern in patterns {
        assert_eq!(lina.producer(pattern).await.err().unwrap().kind(), ErrorKind::Invalid);
    }
}

async fn once_commits_each_message_once(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let queue = generate_queue_name();
    let copy_queue = format!("{queue}.copies");
    let database = Database::new(None);
    database.run_sql("CREATE TABLE effects (n bigint)");
    let pool = create_pool::<Sqlite>(&database.url());
    send_messages(
        &lina,
        &queue,
        (0..1000).chain(0..1000).chain([1000]).map(create_message_with_id),
    )
    .await;

    // The first two consumers are cancelled while they are handling messages.
    for row_count in [100, 500, 1001] {
        let copy_queue = copy_queue.clone();
        let consumer = lina.consumer(&queue).once("test", &pool).run(async move |tx, message| {
            tx.send(&copy_queue, create_numbered_message(parse_number(&message)))?;
            insert_effect(tx, message).await
        });
        let is_done = async || {
            database.count_rows("effects") >= row_count
                && (row_count < 1001 || database.count_rows("lina_outbox") == 0)
        };
        tokio::select! {
            result = consumer => panic!("the consumer stopped unexpectedly: {result:?}"),
            () = wait_until("the rows are committed", is_done) => {}
        }
    }
    assert_eq!(
        database.query_integers("SELECT n FROM effects ORDER BY n"),
        list_numbers_below(1001)
    );

    let mut copy_ids = HashSet::new();
    let is_last = |copy: &Message| {
        copy_ids.insert(copy.id().cloned());
        copy_ids.len() == 1001
    };
    receive_until(&lina, &copy_queue, is_last).await;
}

async fn concurrent_declarations_succeed(kind: Kind) {
    for _ in 0..5 {
        let (_directory, lina) = open_shared_broker(kind).await;
        let queue = generate_queue_name();
        let declarations = (0..6).map(|_| lina.declare(&queue, None));
        futures_util::future::try_join_all(declarations).await.unwrap();
        send_messages(&lina, &queue, (0..2).map(create_numbered_message)).await;
        assert_received_in_order(&lina, &queue, 0..2).await;
    }
}
