//! Whether forwarding is failing, and why.

use lina_core::Error;

#[derive(Default)]
pub(super) struct Health {
    /// The error that currently blocks forwarding to at least one node.
    pub(super) last_error: Option<Error>,
    /// Whether at least one node of the ring has no error. It is false if there is no ring.
    pub(super) has_healthy_node: bool,
    /// Whether a node whose messages are being deferred accepts connections again.
    pub(super) has_recovered_node: bool,
}

#[cfg(feature = "once")]
impl Health {
    /// Returns true if forwarding fails on every node.
    pub(super) fn is_blocked(&self) -> bool {
        self.last_error.is_some() && !self.has_healthy_node
    }
}

#[cfg(all(test, feature = "once"))]
mod tests {
    use super::*;

    #[test]
    fn forwarding_is_blocked_only_with_error_and_no_healthy_node() {
        let mut health = Health::default();
        assert!(!health.is_blocked());
        health.last_error = Some(Error::invalid("wrong password"));
        assert!(health.is_blocked());
        health.has_healthy_node = true;
        assert!(!health.is_blocked());
    }
}
