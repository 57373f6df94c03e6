//! Workers whose actions run in `once` transactions.

use futures_util::StreamExt;
use lina::actions::ActionError;
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::actions::{Job, JobError, create_failing_job, create_job, run_job, unwrap_outputs};

define_database_tests! {
    all:
        redelivered_action_commits_once_and_returns_stored_reply,
        failed_and_timed_out_actions_are_rolled_back;
    servers:
        reply_is_delivered_after_disconnect_at_commit
}

/// Starts a worker that inserts the number of each job into `effects`, then runs the job.
fn spawn_once_worker<DB: TestDatabase>(
    fixture: &OnceFixture<DB>,
    pool: &Pool<DB>,
) -> AbortOnDropHandle<()> {
    let worker =
        fixture.harness.lina().worker("q").once("a", pool).on(async |tx: &mut Tx<DB>, job: Job| {
            insert_effect(tx, create_numbered_message(job.number)).await?;
            Ok(run_job(job).await)
        });
    AbortOnDropHandle::new(tokio::spawn(async { worker.run().await.unwrap() }))
}

async fn redelivered_action_commits_once_and_returns_stored_reply<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let _worker = spawn_once_worker(&fixture, &fixture.pool);
    let caller = fixture.harness.lina().caller("q");
    fixture.harness.broker().set_duplicating(true);
    let outcomes = caller.send_all((0..30).map(create_job), WAIT_TIMEOUT).await.unwrap();
    assert_eq!(unwrap_outputs(outcomes), Vec::from_iter(0..30));

    let call_with_id = async |id: &str, job: Job| {
        let request = Message::json(&job).unwrap().with_id(id);
        let (_, reply) =
            caller.stream_requests([request], WAIT_TIMEOUT).unwrap().next().await.unwrap();
        reply
    };
    // The second request with each id gets the reply to the first, although its body differs.
    for job_number in [30, 99] {
        assert_eq!(
            parse_number(&call_with_id("succeeds", create_job(job_number)).await.unwrap()),
            30
        );
    }
    for job in [create_failing_job(JobError::SoldOut), create_job(99)] {
        assert!(matches!(call_with_id("fails", job).await, Err(ActionError::Failed(_))));
    }
    assert_eq!(fixture.query_effects(), list_numbers_below(31));
}

async fn failed_and_timed_out_actions_are_rolled_back<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let _worker = spawn_once_worker(&fixture, &fixture.pool);
    let caller = fixture.harness.lina().caller("q");
    let jobs = [create_failing_job(JobError::Panic), create_job(u64::MAX), create_job(1)];
    let outcomes = caller.send_all(jobs, WAIT_TIMEOUT).await.unwrap();
    assert!(matches!(outcomes[0].result, Err(ActionError::Panicked(_))), "{outcomes:?}");
    // `u64::MAX` overflows a bigint column, except in SQLite, which does not check the range.
    assert!(
        matches!(outcomes[1].result, Err(ActionError::Other(_))) || DB::ENGINE.is_none(),
        "{outcomes:?}"
    );

    let result = caller.call(create_failing_job(JobError::Hang), SETTLE_DELAY).await;
    assert!(matches!(result, Err(ActionError::Timeout(None))), "{result:?}");

    caller.call(create_job(2), WAIT_TIMEOUT).await.unwrap();
    assert_eq!(
        fixture.database.query_integers("SELECT n FROM effects WHERE n < 9 ORDER BY n"),
        [1, 2]
    );
    fixture.assert_no_dead_letters();
}

async fn reply_is_delivered_after_disconnect_at_commit<DB: TestDatabase>() {
    let fixture = OnceFixture::<DB>::new().await;
    let proxy = Proxy::start(fixture.database.port().unwrap());
    proxy.set_disconnect_trigger("COMMIT", 4);
    let _worker = spawn_once_worker(&fixture, &fixture.create_proxied_pool(&proxy));
    let caller = fixture.harness.lina().caller("q");
    let outcomes = caller.send_all((0..30).map(create_job), WAIT_TIMEOUT).await.unwrap();

    assert_eq!(unwrap_outputs(outcomes), Vec::from_iter(0..30));
    assert_eq!(fixture.query_effects(), list_numbers_below(30));
    assert!(proxy.triggered_disconnect_count() >= 7);
}
