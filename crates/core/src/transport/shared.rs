//! The [`Transport`] implementation for a shared transport.

use std::sync::Arc;

use super::{
    Capabilities, Order, Publisher, QueueInfo, Source, Subscription, Transport, async_trait,
};
use crate::{Destination, Result};

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Transport for Arc<dyn Transport> {
    fn capabilities(&self) -> Capabilities {
        (**self).capabilities()
    }

    fn validate_name(&self, destination: &Destination) -> Result<()> {
        (**self).validate_name(destination)
    }

    async fn check_health(&self) -> Result<()> {
        (**self).check_health().await
    }

    async fn declare(&self, destination: &Destination, order: Option<Order>) -> Result<()> {
        (**self).declare(destination, order).await
    }

    async fn inspect(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        (**self).inspect(queue).await
    }

    async fn inspect_consistent(&self, queue: &Destination) -> Result<Option<QueueInfo>> {
        (**self).inspect_consistent(queue).await
    }

    async fn delete_queue(&self, queue: &str) -> Result<()> {
        (**self).delete_queue(queue).await
    }

    async fn publisher(&self) -> Result<Box<dyn Publisher>> {
        (**self).publisher().await
    }

    async fn subscribe(&self, source: &Source, prefetch: usize) -> Result<Box<dyn Subscription>> {
        (**self).subscribe(source, prefetch).await
    }

    async fn subscribe_in_order(
        &self,
        source: &Source,
        prefetch: usize,
    ) -> Result<Box<dyn Subscription>> {
        (**self).subscribe_in_order(source, prefetch).await
    }
}
