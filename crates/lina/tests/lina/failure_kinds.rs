//! Conversion of other error types to `Failure`, and their classification.

use std::error::Error as StdError;

use anyhow::Context;
use lina::{Error, ErrorKind, Failure, FailureKind, Message};

use crate::support::*;

#[derive(Debug, thiserror::Error)]
enum ShopError {
    #[error("cannot read the order")]
    Wrapped(#[source] Error),
    #[error(transparent)]
    Transparent(Error),
    #[error(transparent)]
    Boxed(Box<dyn StdError + Send + Sync>),
    #[error("the card was declined")]
    Declined,
    #[error("the gateway timed out")]
    Timeout,
}

#[test]
fn lina_error_is_classified_through_any_wrapper() {
    let cases = [
        (ErrorKind::Invalid, FailureKind::Permanent),
        (ErrorKind::Full, FailureKind::Unavailable),
        (ErrorKind::Timeout, FailureKind::Retry),
    ];
    for (error_kind, expected) in cases {
        let create_error = || Error::new(error_kind, "the cause");
        let failures: [Failure; 7] = [
            create_error().into(),
            anyhow::Error::new(create_error()).into(),
            anyhow::Error::new(create_error()).context("outer").context("outermost").into(),
            ShopError::Wrapped(create_error()).into(),
            ShopError::Transparent(create_error()).into(),
            anyhow::Error::new(ShopError::Transparent(create_error())).into(),
            ShopError::Boxed(anyhow::Error::new(create_error()).into()).into(),
        ];
        for failure in failures {
            assert_eq!(failure.kind(), expected, "{failure:?}");
            assert!(failure.to_string().ends_with("the cause"), "{failure}");
        }
    }
}

#[test]
fn failure_keeps_kind_and_cause_through_any_wrapper() {
    let create_failure = || Failure::unavailable("the cause");
    let failures: [Failure; 5] = [
        anyhow::Error::from(create_failure()).into(),
        anyhow::anyhow!(create_failure()).into(),
        anyhow::Error::from(create_failure()).context("outer").into(),
        create_failure().into_error().into(),
        ShopError::Boxed(create_failure().into_error()).into(),
    ];
    for failure in failures {
        assert_eq!(failure.kind(), FailureKind::Unavailable, "{failure:?}");
        assert!(failure.to_string().ends_with("the cause"), "{failure}");
    }

    let inner = Failure::from(anyhow::Error::new(ShopError::Declined));
    let outer = Failure::from(anyhow::Error::from(inner));
    assert!(matches!(outer.cause(), Some(ShopError::Declined)));
}

#[test]
fn borrowed_string_converts_to_retry() {
    let text = String::from("out of stock");
    assert_eq!(Failure::from(text.as_str()).kind(), FailureKind::Retry);
}

#[tokio::test]
async fn anyhow_handler_errors_determine_attempt_count() {
    async fn handle_order(message: Message) -> anyhow::Result<()> {
        match parse_number(&message) {
            0 => {
                message.parse_json::<Vec<String>>().context("cannot read the titles")?;
                Ok(())
            }
            1 => Err(Failure::permanent("no such book").into()),
            2 => Err(ShopError::Declined.into()),
            3 => Err(ShopError::Timeout).context("cannot charge"),
            _ => Ok(()),
        }
    }

    let harness = create_harness_with((0..5).map(create_numbered_message)).await;
    harness
        .consumer("q")
        .attempts(3)
        .classify(|error: &ShopError| match error {
            ShopError::Declined => Some(FailureKind::Permanent),
            _ => None,
        })
        .run(lina::handler(handle_order))
        .await
        .unwrap();

    let letters = harness.dead_letters("q");
    assert_eq!(collect_attempt_counts(&letters), [(0, 1), (1, 1), (2, 1), (3, 3)]);
    assert_eq!(letters[3].reason, "cannot charge: the gateway timed out");
}

#[tokio::test]
async fn anyhow_once_handler_failure_rolls_back() {
    use lina::once::{Tx, handler};
    use lina::sqlx::sqlite::{Sqlite, SqliteConnectOptions, SqlitePool};

    async fn bill_order(tx: &mut Tx<Sqlite>, message: Message) -> anyhow::Result<()> {
        tx.send("invoices", message.clone())?;
        anyhow::ensure!(parse_number(&message) == 1, Failure::permanent("no such customer"));
        Ok(())
    }

    let directory = tempfile::tempdir().unwrap();
    let options =
        SqliteConnectOptions::new().filename(directory.path().join("db")).create_if_missing(true);
    let pool = SqlitePool::connect_with(options).await.unwrap();
    let harness = create_harness_with((0..2).map(create_numbered_message)).await;
    harness.consumer("q").once("billing", pool).run(handler(bill_order)).await.unwrap();

    wait_until("the invoice is sent", async || !harness.sent("invoices").is_empty()).await;
    assert_eq!(parse_message_numbers(&harness.sent("invoices")), [1]);
    assert_eq!(harness.dead_letters("q")[0].attempts, 1);
}
