//! An AMQP 1.0 connection with one session. It tracks links, link credit and transfers.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use lina_core::{ErrorKind, Result};

use super::errors::convert_broker_error;
use super::link::{LinkHandle, LinkKind};
use crate::amqp10::encoder::Encoder;
use crate::amqp10::frames::{self, Frame, code};
use crate::amqp10::types::AmqpValue;
use crate::amqp10::{self, SESSION_WINDOW};
use crate::common::error_condition::ErrorCondition;
use crate::common::{BROKER_POLL_INTERVAL, DecodeError, MAX_INCOMING_BYTES, generate_unique_name};
use crate::net::socket::Socket;
use crate::net::url::BrokerUrl;

/// The bytes of a transfer frame that are reserved for the frame header and the performative.
const TRANSFER_OVERHEAD_BYTES: usize = 256;
/// The frame size that every AMQP 1.0 peer must accept.
const MIN_MAX_FRAME_BYTES: u32 = 512;
/// The maximum wait for the broker's `close` frame.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    pub(super) socket: Socket,
    max_frame_bytes: usize,
    /// The session's id of the next transfer frame to send.
    next_outgoing_id: u32,
    /// The session's id of the next transfer frame to receive.
    next_incoming_id: u32,
    next_delivery_id: u32,
    links: Vec<LinkState>,
    partial_delivery: Option<PartialDelivery>,
}

#[derive(Default)]
struct LinkState {
    /// The broker's handle for this link.
    remote_handle: Option<u32>,
    delivery_count: u32,
    /// The value of `delivery_count` at which the sender has no credit left.
    credit_limit: u32,
    is_draining: bool,
}

/// The frames received so far of a message that spans several frames.
struct PartialDelivery {
    delivery_id: u32,
    payload: BytesMut,
}

pub(super) struct AttachedLink {
    pub(super) handle: LinkHandle,
    /// The address of the link's source, as the broker reports it. Empty if there is none.
    pub(super) source_address: String,
}

/// A complete message from the broker, not yet decoded.
pub(super) struct Transfer {
    pub(super) delivery_id: u32,
    /// The message's encoded sections.
    pub(super) payload: Bytes,
}

pub(super) enum Event {
    Transfer(Transfer),
    /// Any other frame, such as a `flow` or a `disposition`.
    Control(Frame),
}

impl Connection {
    /// Connects with a random container id.
    pub(super) async fn open(broker_url: &Arc<BrokerUrl>) -> Result<Self> {
        Self::open_with_id(broker_url, &generate_unique_name()).await
    }

    /// Connects as soon as no other connection uses `container_id`. Artemis allows a container id
    /// on only one connection at a time.
    pub(super) async fn open_when_id_is_unused(
        broker_url: &Arc<BrokerUrl>,
        container_id: &str,
    ) -> Result<Self> {
        loop {
            match Self::open_with_id(broker_url, container_id).await {
                Err(error) if ErrorCondition::ClientIdInUse.is_cause_of(&error) => {
                    tokio::time::sleep(BROKER_POLL_INTERVAL).await;
                }
                result => return result,
            }
        }
    }

    pub(super) async fn open_with_id(
        broker_url: &Arc<BrokerUrl>,
        container_id: &str,
    ) -> Result<Self> {
        let credentials = broker_url.user_and_password();
        let mut connection = Self {
            socket: amqp10::connect_and_authenticate(broker_url, credentials, "ANONYMOUS").await?,
            max_frame_bytes: 0,
            next_outgoing_id: 0,
            next_incoming_id: 0,
            next_delivery_id: 0,
            links: Vec::new(),
            partial_delivery: None,
        };

        let open_frame = amqp10::encode_open(broker_url, container_id, &broker_url.host);
        connection.socket.write_queue.enqueue_unbounded(open_frame);
        let response = connection.wait_for_frame(code::OPEN).await?;
        connection.socket.start_heartbeats();
        connection.socket.close_frame = frames::encode(code::CLOSE, |_| ());

        let [_, _, max_frame_size, .., properties] = response.fields::<10>();
        let max_frame_bytes = max_frame_size.as_uint().unwrap_or(u32::MAX);
        connection.max_frame_bytes =
            max_frame_bytes.clamp(MIN_MAX_FRAME_BYTES, frames::MAX_FRAME_BYTES) as usize;
        if let Some(product) = properties.find_entry("product").and_then(AmqpValue::as_str)
            && !product.contains("artemis")
        {
            let cause = format_args!("the server is {product:?}, not Artemis; check the scheme");
            return Err(broker_url.create_error(ErrorKind::Refused, cause));
        }

        connection.socket.write_queue.enqueue_unbounded(amqp10::encode_begin());
        let response = connection.wait_for_frame(code::BEGIN).await?;
        let [_, broker_next_outgoing_id] = response.fields();
        connection.next_incoming_id = broker_next_outgoing_id.as_uint().unwrap_or(0);
        Ok(connection)
    }

    /// Returns the next control frame with `descriptor`, and discards the events before it.
    pub(super) async fn wait_for_frame(&mut self, descriptor: u64) -> Result<Frame> {
        loop {
            if let Event::Control(frame) = self.read_event().await?
                && frame.descriptor == descriptor
            {
                return Ok(frame);
            }
        }
    }

    pub(super) async fn attach_link(&mut self, kind: LinkKind<'_>) -> Result<AttachedLink> {
        let handle = self.links.len();
        self.links.push(LinkState::default());
        self.socket.write_queue.enqueue_unbounded(kind.encode_attach(handle));

        let response = self.wait_for_frame(code::ATTACH).await?;
        let [_, remote_handle, _, _, _, source, target, _, _, initial_delivery_count] =
            response.fields();
        let remote_terminus = if kind.is_receiver() { source } else { target };
        if remote_terminus == AmqpValue::Null {
            // The broker rejected the link. The `detach` that follows makes this call fail with
            // the broker's error.
            self.wait_for_frame(code::DETACH).await?;
        }

        let link = &mut self.links[handle];
        link.remote_handle = remote_handle.as_uint();
        if kind.is_receiver() {
            link.delivery_count = initial_delivery_count.as_uint().unwrap_or(0);
            link.credit_limit = link.delivery_count;
        }

        let [source_address] = source.fields();
        let source_address = source_address.as_str().unwrap_or_default().to_owned();
        Ok(AttachedLink { handle, source_address })
    }

    fn find_link(&mut self, remote_handle: AmqpValue<'_>) -> Option<&mut LinkState> {
        let remote_handle = remote_handle.as_uint()?;
        self.links.iter_mut().find(|link| link.remote_handle == Some(remote_handle))
    }

    /// Returns the next event if it is already buffered. Does not read from the socket. Fails if
    /// the broker has closed a link, the session or the connection.
    pub(super) fn take_buffered_event(&mut self) -> Result<Option<Event>> {
        loop {
            let decoded = frames::decode(&mut self.socket.read_buffer);
            let Some(frame) = decoded.map_err(|error| self.socket.convert_decode_error(error))?
            else {
                return Ok(None);
            };

            match frame.descriptor {
                code::TRANSFER => match self.assemble_transfer(frame)? {
                    Some(transfer) => return Ok(Some(Event::Transfer(transfer))),
                    None => continue,
                },
                code::FLOW => self.apply_flow(&frame),
                code::DETACH => {
                    let [_, _, error] = frame.fields();
                    return Err(convert_broker_error(&self.socket, error));
                }
                code::END | code::CLOSE => {
                    let [error] = frame.fields();
                    return Err(convert_broker_error(&self.socket, error));
                }
                _ => {}
            }
            return Ok(Some(Event::Control(frame)));
        }
    }

    fn apply_flow(&mut self, frame: &Frame) {
        let [_, _, _, _, remote_handle, delivery_count, credit] = frame.fields();
        let Some(link) = self.find_link(remote_handle) else { return };
        let delivery_count = delivery_count.as_uint().unwrap_or(0);
        link.credit_limit = delivery_count.wrapping_add(credit.as_uint().unwrap_or(0));
        // During a drain, the broker adds its unused credit to the delivery count.
        if link.is_draining {
            link.delivery_count = delivery_count;
        }
    }

    /// Processes a transfer frame. Returns the message if `frame` completes it.
    fn assemble_transfer(&mut self, frame: Frame) -> Result<Option<Transfer>> {
        let [remote_handle, delivery_id, _, _, _, more, _, _, _, aborted] = frame.fields();
        let delivery_id = delivery_id.as_uint().unwrap_or(0);
        let has_more = more == AmqpValue::Bool(true);
        let is_aborted = aborted == AmqpValue::Bool(true);

        self.next_incoming_id = self.next_incoming_id.wrapping_add(1);
        if (is_aborted || !has_more)
            && let Some(link) = self.find_link(remote_handle)
        {
            link.delivery_count = link.delivery_count.wrapping_add(1);
        }

        if self.partial_delivery.is_none() && !has_more && !is_aborted {
            return Ok(Some(Transfer { delivery_id, payload: frame.payload }));
        }

        let mut partial = match self.partial_delivery.take() {
            Some(partial) => partial,
            None => PartialDelivery { delivery_id, payload: BytesMut::new() },
        };
        partial.payload.extend_from_slice(&frame.payload);
        if partial.payload.len() > MAX_INCOMING_BYTES {
            return Err(self.socket.convert_decode_error(DecodeError::Oversized));
        }
        if is_aborted {
            return Ok(None);
        }
        if has_more {
            self.partial_delivery = Some(partial);
            return Ok(None);
        }
        Ok(Some(Transfer { delivery_id: partial.delivery_id, payload: partial.payload.freeze() }))
    }

    /// Waits for the next event. This method is cancel-safe.
    pub(super) async fn read_event(&mut self) -> Result<Event> {
        loop {
            match self.take_buffered_event()? {
                Some(event) => return Ok(event),
                None => self.socket.fill_buffer().await?,
            }
        }
    }

    /// Returns true if part of a message or of a frame has been received.
    pub(super) fn has_partial_input(&self) -> bool {
        self.partial_delivery.is_some() || !self.socket.read_buffer.is_empty()
    }

    /// Returns the number of messages that the link's sender may send now.
    pub(super) fn get_credit(&self, handle: LinkHandle) -> usize {
        let link = &self.links[handle];
        (link.credit_limit.wrapping_sub(link.delivery_count) as i32).max(0) as usize
    }

    /// Appends a `flow` frame that allows `credit` messages beyond those already received.
    pub(super) fn put_flow(&mut self, out: &mut Vec<u8>, handle: LinkHandle, credit: usize) {
        let link = &mut self.links[handle];
        link.credit_limit = link.delivery_count.wrapping_add(credit as u32);

        let encode_fields = |flow: &mut Encoder<'_>| {
            flow.uint(self.next_incoming_id).uint(SESSION_WINDOW);
            flow.uint(self.next_outgoing_id).uint(SESSION_WINDOW);
            flow.uint(handle as u32).uint(link.delivery_count).uint(credit as u32);
            if link.is_draining {
                flow.nulls(1).bool(link.is_draining);
            }
        };
        frames::put_frame(out, code::FLOW, encode_fields, &[]);
    }

    /// Makes the broker use all of the link's credit, so that no message is in flight afterwards.
    /// Returns the delivery ids of the messages that arrived during the drain.
    pub(super) async fn drain_link(&mut self, handle: LinkHandle) -> Result<Vec<u32>> {
        self.links[handle].is_draining = true;
        let credit = self.get_credit(handle);
        if credit > 0 {
            let mut out = Vec::new();
            self.put_flow(&mut out, handle, credit);
            self.socket.write_queue.enqueue_unbounded(out);
        }

        let mut delivery_ids = Vec::new();
        while self.get_credit(handle) > 0 {
            if let Event::Transfer(transfer) = self.read_event().await? {
                delivery_ids.push(transfer.delivery_id);
            }
        }
        self.links[handle].is_draining = false;
        Ok(delivery_ids)
    }

    /// Appends the transfer frames of one message, and returns the message's delivery id.
    pub(super) fn put_transfer(
        &mut self,
        out: &mut Vec<u8>,
        handle: LinkHandle,
        transaction_id: Option<&[u8]>,
        sections: &[u8],
    ) -> u32 {
        const MESSAGE_FORMAT: u32 = 0;
        const IS_SETTLED: bool = false;

        let delivery_id = self.next_delivery_id;
        self.next_delivery_id = delivery_id.wrapping_add(1);
        let link = &mut self.links[handle];
        link.delivery_count = link.delivery_count.wrapping_add(1);

        let delivery_tag = delivery_id.to_be_bytes();
        let mut chunks = sections.chunks(self.max_frame_bytes - TRANSFER_OVERHEAD_BYTES).peekable();
        while let Some(chunk) = chunks.next() {
            let has_more = chunks.peek().is_some();
            let encode_fields = |transfer: &mut Encoder<'_>| {
                transfer.uint(handle as u32).uint(delivery_id).binary(&delivery_tag);
                transfer.uint(MESSAGE_FORMAT).bool(IS_SETTLED).bool(has_more);
                if let Some(transaction_id) = transaction_id {
                    transfer.nulls(1).list(code::TRANSACTIONAL_STATE, |state| {
                        state.binary(transaction_id);
                    });
                }
            };
            frames::put_frame(out, code::TRANSFER, encode_fields, chunk);
            self.next_outgoing_id = self.next_outgoing_id.wrapping_add(1);
        }
        delivery_id
    }

    /// Closes every link and the connection. Returns after the broker has processed all frames that
    /// were sent on those links.
    pub(super) async fn close(mut self) -> Result<()> {
        for handle in 0..self.links.len() {
            let detach_frame = frames::encode(code::DETACH, |detach| {
                let is_closed = true;
                detach.uint(handle as u32).bool(is_closed);
            });
            self.socket.write_queue.enqueue_unbounded(detach_frame);
            amqp10::read_until_frame(&mut self.socket, &[code::DETACH]).await?;
        }

        self.socket.write_queue.enqueue_unbounded(std::mem::take(&mut self.socket.close_frame));
        let response = amqp10::read_until_frame(&mut self.socket, &[code::CLOSE]);
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, response).await;
        Ok(())
    }
}
