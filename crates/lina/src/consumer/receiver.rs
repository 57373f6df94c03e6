//! A consumer's receive loop, which receives, acknowledges and renews as its dispatcher decides.

use std::sync::Arc;
use std::time::Duration;

use lina_core::transport::{Ack, Delivery, FlowControl, Subscription};
use lina_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::dispatch::{AckTrigger, DeliveryMode};
use super::engine::{Engine, WakeConditions};
use super::idle_timer::IdleTimer;
use super::now::Now;
use super::ring::MergedSubscription;
use super::subscribe_options::SubscribeOptions;
use crate::node::{
    ActiveSubscription, Endpoint, ErrorAction, RENEW_INTERVAL, Subscriber, SubscriptionDriver,
};
use crate::runtime::deadline_after;
use crate::topology::Topology;

/// Extends the idle timeout once if the broker reports that the queue is not empty.
const NONEMPTY_QUEUE_IDLE_EXTENSION: Duration = Duration::from_secs(1);
/// Extends it otherwise, for a message that left the queue while the queue was being inspected.
const EMPTY_QUEUE_IDLE_EXTENSION: Duration = Duration::from_millis(20);

/// Runs until the consumer is closed, reaches its limit or fails. It then stops the engine.
pub(super) async fn run_receive_loop(engine: Arc<Engine>) -> Result<()> {
    let topology = engine.context.topology.clone();
    let driver = SubscriptionDriver::new(topology, "consuming", engine.options.queue.clone());
    let mut receive_loop =
        ReceiveLoop { engine: &engine, has_subscribed: false, quota: 0, reconnect_deadline: None };
    let result = driver.run(&mut receive_loop, &engine.stop_token).await;

    engine.stop();
    engine.context.stop_token.cancel();
    result
}

impl Endpoint for Topology {
    fn run_call<T>(
        &self,
        call: impl Future<Output = Result<T>> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        self.with_timeout(call)
    }

    fn adjust_retry_delay(&self, delay: Duration) -> Duration {
        self.single_node().map_or(delay, |node| node.adjust_retry_delay(delay))
    }
}

struct ReceiveLoop<'a> {
    engine: &'a Arc<Engine>,
    has_subscribed: bool,
    /// How many more deliveries the current subscription may receive under the consumer's `limit`.
    quota: u64,
    /// When a consumer with an idle timeout stops retrying after errors.
    reconnect_deadline: Option<Instant>,
}

/// The prefetch and the timers of one subscription.
struct SubscriptionState {
    prefetch: usize,
    /// The end of the ack interval. `None` while no delivery is finished.
    ack_at: Option<Instant>,
    renew_at: Instant,
    idle_timer: IdleTimer,
}

/// What one iteration of the receive loop does.
struct NextStep {
    acks: Vec<Ack>,
    receive_capacity: usize,
    /// The time of the dispatcher's next timer.
    wake_at: Option<Instant>,
    has_unfinished_deliveries: bool,
    should_close: bool,
}

impl Subscriber for ReceiveLoop<'_> {
    type Endpoint = Topology;

    async fn subscribe(&mut self) -> Result<Option<Box<dyn Subscription>>> {
        let engine = self.engine;
        self.wait_while_released().await;
        self.quota = engine.update_state(|state| state.dispatcher.remaining_message_count());
        if self.quota == 0 {
            return Ok(None);
        }

        let topology = &engine.context.topology;
        let options = SubscribeOptions::new(&engine.options, self.get_prefetch());
        let subscription = match topology.single_node() {
            Some(node) => options.subscribe(node).await?,
            None => Box::new(MergedSubscription::open(topology.clone(), options).await?),
        };

        let nodes = topology.get_source_nodes(&engine.options.queue)?;
        let has_byte_window =
            nodes.iter().any(|node| node.capabilities().flow_control == FlowControl::Bytes);
        engine.update_state(|state| state.dispatcher.set_byte_window(has_byte_window));
        self.has_subscribed = true;
        Ok(Some(subscription))
    }

    async fn serve_subscription(
        &mut self,
        subscription: ActiveSubscription<'_, Topology>,
    ) -> Result<()> {
        let result = self.receive_until_closed(subscription).await;
        self.engine.update_state(|state| {
            // A released dispatcher has already replaced its deliveries with copies.
            if !state.dispatcher.is_released() {
                state.dispatcher.discard_deliveries();
            }
        });
        result
    }

    fn handle_error(&mut self, error: &Error) -> ErrorAction {
        // At start-up, a rejected password or queue name is a configuration error. Later the same
        // error may be transient.
        if !self.has_subscribed && error.kind() != ErrorKind::Unreachable {
            return ErrorAction::Fail;
        }
        if let Some(idle_timeout) = self.engine.options.idle_timeout
            && *self.reconnect_deadline.get_or_insert(deadline_after(idle_timeout))
                <= Instant::now()
        {
            return ErrorAction::Fail;
        }
        self.engine.update_state(|state| state.subscription_error = Some(error.clone()));
        ErrorAction::Retry
    }
}

impl ReceiveLoop<'_> {
    /// Returns the prefetch for a subscription that starts with the current quota.
    fn get_prefetch(&self) -> usize {
        self.quota.min(self.engine.options.prefetch as u64) as usize
    }

    /// Fires the probe timers while a long pause keeps the consumer unsubscribed.
    async fn wait_while_released(&self) {
        while let Some(wake_at) = self.engine.update_dispatcher(|dispatcher, now| {
            if !dispatcher.is_released() {
                return None;
            }
            Some(dispatcher.advance_time(now).unwrap_or_else(|| now.add_delay(RENEW_INTERVAL)))
        }) {
            let _ = timeout_at(wake_at, self.engine.receiver_wakeup.notified()).await;
        }
    }

    async fn receive_until_closed(
        &mut self,
        mut subscription: ActiveSubscription<'_, Topology>,
    ) -> Result<()> {
        let engine = self.engine;
        let mut state = SubscriptionState {
            prefetch: self.get_prefetch(),
            ack_at: None,
            renew_at: deadline_after(RENEW_INTERVAL),
            idle_timer: IdleTimer::new(engine.options.idle_timeout),
        };
        let mut timer = std::pin::pin!(sleep_until(state.renew_at));
        let mut is_stopping = false;

        loop {
            let revoked_tags = subscription.inner().take_revoked();
            if !revoked_tags.is_empty() {
                engine
                    .update_dispatcher(|dispatcher, _| dispatcher.revoke_deliveries(revoked_tags));
            }

            let now = Instant::now();
            let step = self.plan_next_step(&mut state, &Now::from_instant(now));
            if !step.acks.is_empty() {
                subscription.send_acks(&step.acks).await?;
            }
            if step.should_close {
                return subscription.close().await;
            }

            let is_busy = step.has_unfinished_deliveries
                || state.ack_at.is_some()
                || subscription.inner().is_fetching();
            if is_busy {
                state.idle_timer.record_activity();
            }
            let has_idle_timed_out = !is_busy && state.idle_timer.check_expiry(now);

            // An adapter may report the cause of missing deliveries only when it renews.
            if now >= state.renew_at || has_idle_timed_out {
                self.renew_leases(&mut subscription).await?;
                state.renew_at = deadline_after(RENEW_INTERVAL);
            }
            if has_idle_timed_out {
                self.handle_idle_timeout(&mut state.idle_timer).await;
            }

            // The timer is moved only to an earlier time, since a reset costs more than an
            // occasional early wakeup.
            let wake_at = [state.ack_at, step.wake_at, state.idle_timer.deadline()]
                .into_iter()
                .flatten()
                .fold(state.renew_at, Instant::min);
            if wake_at < timer.deadline() || timer.deadline() <= now {
                timer.as_mut().reset(wake_at);
            }

            let capacity = step.receive_capacity;
            tokio::select! {
                biased;
                () = engine.close_token.cancelled() => {}
                () = engine.stop_token.cancelled(), if !is_stopping => {
                    engine.stop();
                    is_stopping = true;
                }
                deliveries = subscription.receive(capacity), if capacity > 0 => {
                    self.admit_deliveries(deliveries?);
                    state.idle_timer = IdleTimer::new(engine.options.idle_timeout);
                    if self.quota == 0 {
                        subscription.stop_receiving().await?;
                    }
                }
                () = engine.receiver_wakeup.notified() => {}
                () = &mut timer => {}
            }
        }
    }

    /// Decides the next step, and sets the conditions that wake the loop, under one lock.
    fn plan_next_step(&self, state: &mut SubscriptionState, now: &Now) -> NextStep {
        let engine = self.engine;
        let is_closing = engine.close_token.is_cancelled();
        engine.update_state(|engine_state| {
            let dispatcher = &mut engine_state.dispatcher;
            let wake_at = dispatcher.advance_time(now);
            let has_unfinished_deliveries = dispatcher.ack_tracker().unfinished_count() > 0;
            let should_release = dispatcher.should_release(now);

            // A stream has no pool that closes it, and its user may never poll it again.
            let is_stream_finished = engine.options.mode != DeliveryMode::Handler
                && dispatcher.is_stopping()
                && (dispatcher.running_job_count() == 0
                    || engine.context.stop_token.is_cancelled());
            let is_quota_finished = self.quota == 0 && !has_unfinished_deliveries;
            let should_close =
                is_closing || is_stream_finished || should_release || is_quota_finished;

            let trigger = if should_close {
                AckTrigger::Close
            } else if state.ack_at.is_some_and(|time| now.has_reached(time)) {
                AckTrigger::Interval
            } else {
                AckTrigger::Poll
            };
            let acks = dispatcher.take_acks(trigger, state.prefetch, now);
            if should_release {
                dispatcher.release_deliveries(now);
            }

            let has_finished_deliveries = dispatcher.ack_tracker().finished_count() > 0;
            if has_finished_deliveries {
                state.ack_at.get_or_insert_with(|| now.add_delay(engine.options.ack.interval));
            } else {
                state.ack_at = None;
            }

            let receive_capacity =
                self.quota.min(dispatcher.get_receive_capacity(state.prefetch) as u64) as usize;
            engine_state.wake_conditions = WakeConditions {
                prefetch: state.prefetch,
                on_receive_capacity: receive_capacity == 0 && self.quota > 0,
                on_finished_delivery: !has_finished_deliveries,
                on_ack_threshold: true,
            };
            NextStep { acks, receive_capacity, wake_at, has_unfinished_deliveries, should_close }
        })
    }

    fn admit_deliveries(&mut self, deliveries: Vec<Delivery>) {
        self.quota = self.quota.saturating_sub(deliveries.len() as u64);
        self.reconnect_deadline = None;
        self.engine.admit_deliveries(deliveries);
    }

    async fn renew_leases(
        &mut self,
        subscription: &mut ActiveSubscription<'_, Topology>,
    ) -> Result<()> {
        let unacked_tags = self.engine.update_state(|state| {
            state.subscription_error = None;
            state.dispatcher.remove_expired_redeliveries(&Now::lazy());
            state.dispatcher.ack_tracker().list_unacked_tags()
        });
        subscription.renew_leases(&unacked_tags).await?;
        self.reconnect_deadline = None;
        Ok(())
    }

    /// Extends the idle timer at its first expiry, and stops the consumer at the second.
    async fn handle_idle_timeout(&self, idle_timer: &mut IdleTimer) {
        let engine = self.engine;
        if idle_timer.is_extended() {
            return engine.stop();
        }

        // A message that the broker counts as unacknowledged may be in transit to this consumer.
        let info =
            engine.context.topology.inspect_queue(&engine.options.queue).await.ok().flatten();
        let has_messages = info.is_some_and(|info| info.ready + info.held.unwrap_or(0) > 0);
        let extension =
            if has_messages { NONEMPTY_QUEUE_IDLE_EXTENSION } else { EMPTY_QUEUE_IDLE_EXTENSION };
        idle_timer.extend(extension);
    }
}
