//! The events that a dispatcher reports for logs and metrics.

use std::sync::Arc;

use super::job::{Job, PendingDelivery};
use crate::consumer::failure::Failure;

/// An observer's own value. The dispatcher drops it when the reported condition has ended.
pub(crate) type GaugeHandle = Arc<dyn Send + Sync>;

/// Why a delivery prevents later deliveries with its key from running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyBlockCause {
    /// It has failed, and has attempts left.
    Retrying,
    /// It has no attempts left, or its failure was permanent.
    AttemptsExhausted,
    /// It is still unavailable, although the consumer has resumed.
    Unavailable,
}

/// Receives the events of a dispatcher. It cannot affect the dispatcher's decisions.
pub(crate) trait Observer {
    /// The handler has succeeded for `message_count` messages.
    fn record_successes(&self, message_count: usize);

    /// A failure has used one attempt of a delivery.
    fn record_failed_attempt(&self);

    /// A job that contained only `delivery` has conflicted with another transaction.
    fn record_conflict(&self, delivery: &PendingDelivery, failure: &Failure);

    /// The result replaces `delivery.blocked_key_gauge`, which still has its previous value.
    fn record_blocked_key(
        &self,
        delivery: &PendingDelivery,
        cause: KeyBlockCause,
        failure: &Failure,
    ) -> GaugeHandle;

    /// The `failure` of `job` has paused the consumer.
    fn record_pause(&self, job: &Job, failure: &Failure) -> GaugeHandle;

    /// A probe has shown that the dependency is available.
    fn record_resume(&self);
}
