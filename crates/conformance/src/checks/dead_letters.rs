//! Checks of listing, replaying and purging dead letters.

use lina::Lina;
use lina::admin::{DeadLetter, Decision};

use crate::fixture::{Fixture, consume_until, create_builder, send_messages};
use crate::messages::{create_message, create_message_with_id, parse_number};

/// Dead letters are listed in order, with their reasons and attempt counts. Replaying or purging
/// one removes only that one. Uses the capability `browse`.
pub async fn dead_letters_are_listed_replayed_and_purged(fixture: Fixture) {
    if !fixture.capabilities().browse {
        fixture.assert_browse_is_refused().await;
        return;
    }

    let queue = fixture.queue_name();
    let messages = (0..4).map(|number| {
        create_message(number).with_id(format!("id-{number}")).with_key("k").with_header("h", 1)
    });
    send_messages(&fixture.lina, queue, messages).await;
    fixture.reject_messages(queue, 4, "out of\nstock").await;

    let letters = fixture.list_dead_letters(queue).await;
    let summaries: Vec<_> = letters
        .iter()
        .map(|letter| (parse_number(&letter.message), &*letter.reason, letter.attempts))
        .collect();
    assert_eq!(summaries, [0, 1, 2, 3].map(|number| (number, "out of stock", 1)));

    let decide = |letter: &DeadLetter| match parse_number(&letter.message) {
        1 => Decision::Replay,
        2 => Decision::Purge,
        _ => Decision::Keep,
    };
    fixture.lina.dead_letters(queue, decide).await.unwrap();
    assert_eq!(consume_until(&fixture.lina, queue, |_| true).await, [letters[1].message.clone()]);

    let remaining = fixture.list_dead_letters(queue).await;
    let numbers: Vec<_> = remaining.iter().map(|letter| parse_number(&letter.message)).collect();
    assert_eq!(numbers, [0, 3]);
}

/// Two clients that replay one dead-letter queue concurrently replay each message exactly once.
/// Uses the capability `browse`.
pub async fn concurrent_replays_send_each_dead_letter_once(fixture: Fixture) {
    const LETTER_COUNT: u64 = 300;

    if !fixture.capabilities().browse {
        fixture.assert_browse_is_refused().await;
        return;
    }

    fixture.lina.declare(fixture.queue_name(), None).await.unwrap();
    let letters = (0..LETTER_COUNT).map(create_message_with_id);
    fixture.publish(&fixture.queue.dead_letter_queue(), letters).await;

    // The second client has a separate data directory, as it would on another machine.
    let directory = tempfile::tempdir().unwrap();
    let second_client = create_builder(&fixture.transport, directory.path()).open().await.unwrap();

    let replay_all = async |lina: &Lina| {
        let mut numbers = Vec::new();
        let decide = |letter: &DeadLetter| {
            numbers.push(parse_number(&letter.message));
            Decision::Replay
        };
        lina.dead_letters(fixture.queue_name(), decide).await.unwrap();
        numbers
    };
    let (first, second) = tokio::join!(replay_all(&fixture.lina), replay_all(&second_client));
    let mut replayed = [first, second].concat();
    replayed.sort_unstable();
    assert_eq!(replayed, Vec::from_iter(0..LETTER_COUNT));
}
