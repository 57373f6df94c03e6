//! Prunes inbox rows that are older than the retention period.
//!
//! `lina_consumers.pruned` is the prune watermark: the latest `stamp` that may have been deleted.
//! It is raised before any row is deleted. A duplicate of a pruned message is therefore always at
//! or below the watermark, and is dead-lettered as unverifiable.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lina_core::to_unix_millis;
use tokio::time::sleep;

use super::database_context::DatabaseContext;
use super::inbox::Inbox;
use super::sql::Param::{Bytes, BytesList, Number};
use super::sql::{QueryResult, Statement};

/// The inbox is scanned in id ranges of this size. An index on `stamp` would slow every insert.
const ROWS_PER_RANGE: usize = 4096;
const MIN_PRUNE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
const MAX_DELETE_DELAY: Duration = Duration::from_secs(1);

pub(super) async fn prune_periodically(
    database: Arc<DatabaseContext>,
    inbox: Inbox,
    retention: Duration,
) {
    let interval = (retention / 10).clamp(MIN_PRUNE_INTERVAL, MAX_PRUNE_INTERVAL);
    let delete_delay = interval.min(MAX_DELETE_DELAY);
    loop {
        if let Err(error) = prune_inbox(&database, inbox, retention, delete_delay).await {
            tracing::warn!("failed to prune lina_inbox: {}", inbox.dialect.convert_error(&error));
        }
        sleep(interval).await;
    }
}

/// Raises the watermark, waits for `delete_delay`, and deletes the rows at or below the watermark.
async fn prune_inbox(
    database: &DatabaseContext,
    inbox: Inbox,
    retention: Duration,
    delete_delay: Duration,
) -> sqlx::Result<()> {
    let cutoff_ms = to_unix_millis(SystemTime::now().checked_sub(retention).unwrap_or(UNIX_EPOCH));
    let range_starts = find_range_starts(database, inbox).await?;
    let select_in_range = |columns: &str, range_index: usize, max_stamp: i64| {
        let select =
            inbox.build_for_consumer(&format!("SELECT {columns} FROM lina_inbox")).push_sql(
                " AND stamp <= ? AND id >= ?",
                [Number(max_stamp), Bytes(&range_starts[range_index])],
            );
        match range_starts.get(range_index + 1) {
            Some(range_end) => select.push_sql(" AND id < ?", [Bytes(range_end)]),
            None => select,
        }
    };

    let mut watermark = 0;
    for range_index in 0..range_starts.len() {
        let select = select_in_range("max(stamp)", range_index, cutoff_ms - 1);
        let max_stamp = execute_uncached(database, select).await?.first_number().unwrap_or(0);
        watermark = watermark.max(max_stamp);
    }
    if watermark == 0 {
        return Ok(());
    }

    let update = inbox.dialect.build_with_params(
        "UPDATE lina_consumers SET pruned = ? WHERE id = ? AND pruned < ?",
        [Number(watermark), Number(inbox.consumer_id), Number(watermark)],
    );
    execute_uncached(database, update).await?;
    // At REPEATABLE READ, a claim that is in progress still reads the previous watermark.
    sleep(delete_delay).await;

    for range_index in 0..range_starts.len() {
        let select = select_in_range("stamp, id", range_index, watermark);
        let rows = execute_uncached(database, select).await?.rows;
        for chunk in rows.chunks(ROWS_PER_RANGE) {
            let ids = chunk.iter().filter_map(|row| row.bytes.as_deref()).collect();
            let delete = inbox
                .build_for_consumer(inbox.dialect.delete_from_inbox)
                .push_sql(" AND stamp <= ? AND id", [Number(watermark)])
                .push_in_list(BytesList(ids));
            execute_uncached(database, delete).await?;
        }
    }
    Ok(())
}

/// Divides the consumer's ids into ranges, and returns the inclusive lower bound of each range.
async fn find_range_starts(database: &DatabaseContext, inbox: Inbox) -> sqlx::Result<Vec<Vec<u8>>> {
    let mut range_starts = vec![Vec::new()];
    let next_start_sql = format!(" AND id >= ? ORDER BY id LIMIT 1 OFFSET {ROWS_PER_RANGE}");
    while let Some(start) = range_starts.last() {
        let select = inbox
            .build_for_consumer("SELECT stamp, id FROM lina_inbox")
            .push_sql(&next_start_sql, [Bytes(start)]);
        let Some(row) = execute_uncached(database, select).await?.rows.pop() else { break };
        range_starts.push(row.bytes.unwrap_or_default());
    }
    Ok(range_starts)
}

/// Acquires a session for each statement, so that consumers can use the connection in between.
async fn execute_uncached(
    database: &DatabaseContext,
    statement: Statement<'_>,
) -> sqlx::Result<QueryResult> {
    database.pool.acquire_session().await?.execute(statement.disable_statement_cache()).await
}
