//! Queue names as subjects, and the names of streams.

use super::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn any_literal_subject_is_a_queue() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let prefix = generate_queue_name();
    let long_suffix = "é".repeat(115);
    let suffixes = [
        "/invoices",
        "@host",
        ".Events:Placed+V2",
        ".größe",
        "*>",
        "%d\\",
        ".a",
        "~a",
        &long_suffix,
    ];
    let names = suffixes.map(|suffix| format!("{prefix}{suffix}"));
    for (name, number) in names.iter().zip(0..) {
        send_messages(&lina, name, [create_numbered_message(number)]).await;
    }
    run_nats_py(format!("for name in {names:?}: await js.publish(name, b'plain')")).await;

    for (name, expected) in names.iter().zip(0..) {
        let handler = async |message: Message| match message.text()? {
            "plain" => Ok(()),
            _ => Err(lina::Failure::permanent("rejected")),
        };
        with_timeout(lina.consumer(name).ordered().limit(1).run(handler)).await.unwrap();
        let letters = list_dead_letters(&lina, name).await;
        assert!(letters.len() == 1 && parse_number(&letters[0].message) == expected, "{name}");
    }
}

#[tokio::test]
async fn wildcard_or_reserved_subject_is_rejected_at_start_up() {
    let (_directory, lina) =
        open_lina(&format!("nats://127.0.0.1:{}", lina_testbed::find_free_port())).await;
    for name in ["orders eu", "a.*", "*.a", ">", "$JS.API.INFO", "_LINA", "_LINA_DEAD.a.dead"] {
        let error = lina.producer(name).await.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert!(error.to_string().contains(&format!("{name:?} for NATS")), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn queue_works_when_another_stream_has_its_name() {
    // On the shared server, the lock stream `LINA` may exist already.
    let broker = Broker::start(Kind::Nats);
    broker.run_nats_py("await js.add_stream(name='orders', subjects=['orders.>'])");
    let (_directory, lina) = open_lina(&broker.url()).await;

    // The first queue has the name of the lock stream.
    for queue in ["LINA", "orders"] {
        lina.declare(queue, None).await.unwrap();
        send_messages(&lina, queue, (0..2).map(create_numbered_message)).await;
        let handler = async |message: Message| match parse_number(&message) {
            0 => Err(lina::Failure::permanent("rejected")),
            _ => Ok(()),
        };
        with_timeout(lina.consumer(queue).ordered().limit(1).run(handler)).await.unwrap();
        assert_eq!(list_dead_letters(&lina, queue).await.len(), 1);
    }
    assert_eq!(broker.run_nats_py("print((await js.stream_info('orders')).state.messages)"), "0\n");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn stream_with_no_ack_is_reported_and_gets_no_messages() {
    let (_directory, lina) = open_shared_broker(Kind::Nats).await;
    let queue = generate_queue_name();
    run_nats_py(format!("await js.add_stream(name='{queue}', no_ack=True)")).await;
    lina.producer(&queue).await.unwrap().send(create_numbered_message(0)).await.unwrap();
    let names_cause = |error: String| error.contains("no_ack");
    wait_until("the cause is reported", async || {
        get_spool_status(&lina).last_error.is_some_and(names_cause)
    })
    .await;
    assert_eq!(get_ready_count(&lina, &queue).await, 0);
}
