//! Declares, finds, inspects and deletes queues.

use lina_core::transport::{Order, QueueInfo, TopicParts};
use lina_core::{Destination, Error, ErrorKind};

use super::error::DbResult;
use super::transaction::Transaction;

/// One row of the table `queues`.
pub(super) struct Queue {
    pub(super) id: i64,
    pub(super) order: Order,
    pub(super) published_count: i64,
}

/// The values of the column `queues.ordering`.
const ORDER_NAMES: [(Order, &str); 3] =
    [(Order::Fifo, "fifo"), (Order::Lifo, "lifo"), (Order::Priority, "priority")];

fn get_order_name(order: Order) -> &'static str {
    ORDER_NAMES.iter().find(|(candidate, _)| *candidate == order).map_or("", |(_, name)| name)
}

fn parse_order(name: &str) -> Option<Order> {
    ORDER_NAMES.iter().find(|(_, candidate)| *candidate == name).map(|(order, _)| *order)
}

pub(super) fn find(tx: &Transaction<'_>, name: &str) -> DbResult<Option<Queue>> {
    tx.query_optional("SELECT id, ordering, sent FROM queues WHERE name = ?", [name], |row| {
        let order = parse_order(row.get_ref(1)?.as_str()?).unwrap_or_default();
        Ok(Queue { id: row.get(0)?, order, published_count: row.get(2)? })
    })
}

/// Like [`find`], but fails if the queue does not exist.
pub(super) fn require(tx: &Transaction<'_>, name: &str) -> DbResult<Queue> {
    let Some(queue) = find(tx, name)? else {
        let cause = format_args!("queue {name} was not found");
        return Err(Error::new(ErrorKind::Unreachable, cause).into());
    };
    Ok(queue)
}

/// Returns the subscriptions of `topic`, whose names start with `topic` and a colon. The topic itself
/// is a row of `queues` that has no messages.
pub(super) fn list_subscriptions(tx: &Transaction<'_>, topic: &str) -> DbResult<Vec<Queue>> {
    // ';' is the character after ':', so this range is a prefix search that can use the index.
    let sql = "SELECT name FROM queues WHERE name > ?1 || ':' AND name < ?1 || ';'";
    let names = tx.query_all(sql, [topic], |row| row.get::<_, String>(0))?;
    names
        .iter()
        .filter(|name| TopicParts::parse(name).is_some())
        .map(|name| require(tx, name))
        .collect()
}

/// Creates the queue if it does not exist. Fails if an existing queue's order differs from `order`.
pub(super) fn declare(tx: &Transaction<'_>, name: &str, order: Option<Order>) -> DbResult<()> {
    let Some(queue) = find(tx, name)? else {
        let order_name = get_order_name(order.unwrap_or_default());
        tx.execute_cached("INSERT INTO queues (name, ordering) VALUES (?, ?)", [name, order_name])?;
        return Ok(());
    };

    if let Some(requested_order) = order
        && requested_order != queue.order
    {
        let cause = format!(
            "cannot declare {name} with {} order: it exists with {} order",
            get_order_name(requested_order),
            get_order_name(queue.order)
        );
        return Err(Error::new(ErrorKind::Refused, cause).into());
    }
    Ok(())
}

/// Deletes all messages of the queue, and their chunks.
pub(super) fn purge(tx: &Transaction<'_>, queue_id: i64) -> DbResult<()> {
    for sql in [
        "DELETE FROM chunks WHERE id IN (SELECT chunk FROM messages WHERE queue = ?)",
        "DELETE FROM chunk_uses WHERE chunk IN (SELECT chunk FROM messages WHERE queue = ?)",
        "DELETE FROM messages WHERE queue = ?",
    ] {
        tx.execute_cached(sql, [queue_id])?;
    }
    Ok(())
}

/// Deletes the queue and its messages. Fails if the queue has consumers.
pub(super) fn delete(tx: &Transaction<'_>, name: &str) -> DbResult<()> {
    let queue_id = require(tx, name)?.id;
    if tx.query_integer("SELECT 1 FROM consumers WHERE queue = ?", [queue_id])?.is_some() {
        let cause = format_args!("cannot delete {name}: it has consumers");
        return Err(Error::new(ErrorKind::Refused, cause).into());
    }

    purge(tx, queue_id)?;
    tx.execute_cached("DELETE FROM queues WHERE id = ?", [queue_id])?;
    Ok(())
}

/// Returns the counts of a queue. For a topic, `consumers` is the number of subscriptions.
pub(super) fn inspect(
    tx: &Transaction<'_>,
    destination: &Destination,
) -> DbResult<Option<QueueInfo>> {
    let name = destination.name();
    let Some(queue) = find(tx, name)? else { return Ok(None) };
    if let Some(TopicParts { subscription: None, .. }) = destination.topic_parts() {
        return Ok(Some(QueueInfo {
            consumers: Some(list_subscriptions(tx, name)?.len() as u64),
            ..QueueInfo::default()
        }));
    }

    let query_count = |sql| DbResult::Ok(tx.query_integer(sql, [queue.id])?.unwrap_or(0) as u64);
    Ok(Some(QueueInfo {
        ready: query_count("SELECT count(*) FROM messages WHERE queue = ? AND holder <= 0")?,
        held: Some(query_count("SELECT count(*) FROM messages WHERE queue = ? AND holder > 0")?),
        consumers: Some(query_count("SELECT count(*) FROM consumers WHERE queue = ?")?),
        is_lower_bound: false,
    }))
}
