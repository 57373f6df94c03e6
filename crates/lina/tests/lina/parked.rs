//! Replaying parked messages.

use std::sync::Arc;
use std::time::Duration;

use lina::admin::{DeadLetter, Decision};
use lina::{ErrorKind, Failure, Lina};
use lina_spool::fs::OsFs;
use lina_spool::{Settings, Spool};

use crate::support::*;

const MAX_SPOOL_BYTES: u64 = 256 << 10;
const PARKED_COUNT: u64 = 100;

/// Parks more than `MAX_SPOOL_BYTES`, and opens a `Lina` with that limit.
async fn open_with_spool_full_of_parked(fixture: &Fixture) -> Lina {
    let expired_messages = (0..PARKED_COUNT)
        .map(|number| create_padded_message(number, 4000).with_ttl(Duration::ZERO));
    send_messages(&fixture.open_lina().await, "q", expired_messages).await;
    let lina = fixture
        .create_builder()
        .max_spool(MAX_SPOOL_BYTES)
        .send_timeout(SETTLE_DELAY)
        .open()
        .await
        .unwrap();
    let error =
        lina.producer("q").await.unwrap().try_send(create_numbered_message(0)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Full);
    lina
}

#[tokio::test]
async fn parked_messages_replay_into_full_spool_during_outage() {
    let fixture = Fixture::new();
    let lina = open_with_spool_full_of_parked(&fixture).await;
    fixture.broker.set_down(true);
    let result = lina.dead_letters("q", |_| Decision::Replay).await;
    // Only reading the broker's dead-letter queue fails.
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Unreachable);
    assert_eq!(get_spool_status(&lina).parked, 0);
    assert_eq!(get_spool_status(&lina).waiting, PARKED_COUNT);

    fixture.broker.set_down(false);
    assert_received_in_order(&lina, "q", 0..PARKED_COUNT).await;
}

#[tokio::test]
async fn dead_letter_replays_when_parked_messages_fill_spool() {
    let fixture = Fixture::new();
    let lina = fixture.open_lina().await;
    send_messages(&lina, "q", [create_padded_message(7, 20_000)]).await;
    let consumer = lina.consumer("q").until_idle(SETTLE_DELAY);
    consumer.run(async |_| Err(Failure::permanent("rejected"))).await.unwrap();
    drop(lina);
    let lina = open_with_spool_full_of_parked(&fixture).await;

    let replay_unless_parked =
        |letter: &DeadLetter| if letter.is_parked { Decision::Keep } else { Decision::Replay };
    lina.dead_letters("q", replay_unless_parked).await.unwrap();
    assert_received_in_order(&lina, "q", 7..8).await;
    assert_eq!(get_spool_status(&lina).parked, PARKED_COUNT);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_replays_send_each_parked_message_once() {
    let fixture = Fixture::new();
    let first_lina = fixture.open_lina().await;
    let second_lina = fixture.open_lina().await;
    send_messages(
        &first_lina,
        "q",
        (0..300).map(|number| create_numbered_message(number).with_ttl(Duration::ZERO)),
    )
    .await;
    let replay_all = async |lina: &Lina| {
        lina.dead_letters("q", |_| Decision::Replay).await.unwrap();
        flush_spool(lina, "q").await;
    };
    tokio::join!(replay_all(&first_lina), replay_all(&first_lina), replay_all(&second_lina));
    assert_eq!(get_ready_count(&first_lina, "q").await, 300);
}

#[tokio::test]
async fn parked_record_of_newer_format_is_not_replayed() {
    let fixture = Fixture::new();
    let lina = fixture.open_lina().await;
    send_messages(&lina, "q", [create_numbered_message(0).with_ttl(Duration::ZERO)]).await;
    let spool_path = lina.spools().unwrap()[0].path().to_owned();
    drop(lina);

    // The first byte of a record is the codec's version.
    let record = [2; 20];
    let slot = Spool::new(Arc::new(OsFs), &spool_path).claim_slot(Settings::default()).unwrap();
    slot.reserve_space(record.len()).unwrap();
    slot.append(record.len(), |buffer| buffer.extend(record)).unwrap();
    slot.close().unwrap();

    let lina = fixture.open_lina().await;
    let producer = lina.producer("q").await.unwrap();
    producer.flush(WAIT_TIMEOUT).await.unwrap();
    let error = lina.dead_letters("q", |_| Decision::Replay).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NewerFormat);
    producer.flush(WAIT_TIMEOUT).await.unwrap();
    assert_eq!(get_ready_count(&lina, "q").await, 1);
    let letters = list_dead_letters(&lina, "q").await;
    assert_eq!(letters.len(), 1, "{letters:?}");
    assert_eq!(letters[0].message.body()[..], record);
}
