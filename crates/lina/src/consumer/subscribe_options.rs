//! The options with which a consumer subscribes to each node.

use lina_core::transport::{FlowControl, Source, Subscription};
use lina_core::{Destination, Result};

use super::dispatch::DeliveryMode;
use super::options::ConsumerOptions;
use crate::node::NodeClient;

#[derive(Clone)]
pub(super) struct SubscribeOptions {
    pub(super) queue: Destination,
    pub(super) stops_when_idle: bool,
    is_ordered: bool,
    /// True if the concurrency is 1.
    is_serial: bool,
    /// True if deliveries are finished in the order of their arrival.
    finishes_in_order: bool,
    keeps_references: bool,
    /// The prefetch, reduced to the number of messages that the consumer may still handle.
    prefetch: usize,
    /// The prefetch without that reduction, for brokers on which it must never decrease.
    fixed_prefetch: usize,
}

impl SubscribeOptions {
    pub(super) fn new(options: &ConsumerOptions, prefetch: usize) -> Self {
        let is_serial = options.concurrency == 1;
        Self {
            queue: options.queue.clone(),
            stops_when_idle: options.idle_timeout.is_some(),
            is_ordered: options.is_ordered,
            is_serial,
            finishes_in_order: is_serial && options.mode == DeliveryMode::Handler,
            keeps_references: options.keeps_references,
            prefetch,
            fixed_prefetch: options.prefetch,
        }
    }

    /// Selects a shared or an exclusive subscription. Fails if `node` cannot keep the required order.
    pub(super) fn select_source(&self, node: &NodeClient) -> Result<Source> {
        let capabilities = node.capabilities();
        // Key affinity orders only each key, but a concurrency of 1 must order the whole queue.
        if self.is_ordered && (self.is_serial || !capabilities.key_affinity) {
            node.require_feature(capabilities.exclusive, "ordered consumers")?;
            return Ok(Source::Exclusive(self.queue.clone()));
        }
        Ok(Source::Shared(self.queue.clone()))
    }

    pub(super) async fn subscribe(&self, node: &NodeClient) -> Result<Box<dyn Subscription>> {
        let is_prefetch_fixed = node.capabilities().flow_control == FlowControl::FixedPrefetch;
        let prefetch = if is_prefetch_fixed { self.fixed_prefetch } else { self.prefetch };
        let source = self.select_source(node)?;
        if self.keeps_references {
            node.subscribe_keeping_references(&source, prefetch, self.finishes_in_order).await
        } else {
            node.subscribe(&source, prefetch, self.finishes_in_order).await
        }
    }
}
