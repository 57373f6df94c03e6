//! Queue names outside the portable character set.

use super::*;

on_brokers!(activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ => [
    name_with_special_characters_is_one_queue,
]);

async fn name_with_special_characters_is_one_queue(kind: Kind) {
    let (_directory, lina) = open_shared_broker(kind).await;
    let prefix = generate_queue_name();
    let suffixes = [
        "orders eu/worker1@host",
        "Shop.Events:Placed+V2",
        "größe \u{1f4da}",
        r#"(a['b"\n\c$|%41{"#,
        if kind == Kind::ActiveMq { "a#b" } else { "a,b>" },
    ];
    // Messages under `lossy.` expire, unless the overrides apply to exactly this name.
    let names = suffixes.map(|suffix| format!("lossy.{prefix} {suffix}"));
    let lina = &lina;
    let round_trips = names.iter().map(async |name| {
        let message = Message::new(name.clone()).with_reply_to(name).with_key("k").with_priority(9);
        send_messages(lina, name, [message]).await;
        assert_eq!(get_ready_count(lina, name).await, 1, "{name}");
        dead_letter_next(lina, name).await;
        let letters = list_dead_letters(lina, name).await;
        let [letter] = &letters[..] else { panic!("{name}: {letters:?}") };
        assert_eq!(letter.message.text().unwrap(), name);
        assert_eq!(letter.message.reply_to(), Some(&**name));
    });
    futures_util::future::join_all(round_trips).await;

    send_messages(lina, &names[0], [Message::new(vec![7])]).await;
    assert!(run_java_client(kind, "receive", &names[0], 1).await.starts_with("bytes 07|"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Artemis"]
async fn dead_letter_queue_of_qualified_name_gets_only_dead_letters_on_artemis() {
    let (_directory, lina) = open_shared_broker(Kind::Artemis).await;
    let address = generate_queue_name();
    let queue = format!("{address}::{address}-queue");
    lina.declare(&queue, None).await.unwrap();
    send_messages(&lina, &address, (0..4).map(create_numbered_message)).await;
    assert_eq!(get_ready_count(&lina, &queue).await, 4);
    dead_letter_next(&lina, &queue).await;
    send_messages(&lina, &format!("{queue}.dead"), [create_numbered_message(9)]).await;
    let letters = list_dead_letters(&lina, &queue).await;
    assert!(letters.iter().map(|letter| parse_number(&letter.message)).eq([0, 9]), "{letters:?}");
    assert!(letters.iter().all(|letter| letter.message.headers().next().is_none()));
}
