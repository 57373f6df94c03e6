//! The table of inputs.

use lina_testbed::Kind;

const ALL_INTERFACES: &[&str] = &["async", "blocking", "command", "http"];

#[derive(Clone, Copy, PartialEq)]
pub enum Scenario {
    /// Send the messages, and then receive them.
    Messages,
    /// Dead-letter the messages, and then list and replay them.
    DeadLetters,
    /// Send the messages as requests to a worker.
    Calls,
    /// Handle the messages with `once`, starting with `row_count` rows in the inbox table.
    Inbox { row_count: u64 },
}

#[derive(Clone, Copy)]
pub enum Backend {
    Embedded,
    /// The embedded queue, with 5 ms added to each sync.
    SlowDisk,
    /// RabbitMQ behind a proxy that adds latency.
    RemoteRabbitMq,
    /// Another broker behind a proxy that adds latency.
    Remote(Kind),
}

#[derive(Clone, Copy)]
pub struct Input {
    pub name: &'static str,
    pub scenario: Scenario,
    pub backend: Backend,
    pub interfaces: &'static [&'static str],
    pub message_count: u64,
    pub body_size: usize,
    pub header_count: usize,
    /// 0 for messages without keys.
    pub key_count: u64,
    pub queue_count: u64,
}

#[rustfmt::skip]
pub fn list_inputs() -> Vec<Input> {
    use {Backend::*, Scenario::*};
    let base = Input {
        name: "1 KiB",
        scenario: Messages,
        backend: Embedded,
        interfaces: ALL_INTERFACES,
        message_count: 64_000,
        body_size: 1024,
        header_count: 0,
        key_count: 0,
        queue_count: 1,
    };
    let many_queues = Input { interfaces: &["async", "blocking", "http"], message_count: 32_000, queue_count: 1000, ..base };
    let async_only = Input { interfaces: &["async"], ..base };
    let dead_letters = Input { scenario: DeadLetters, interfaces: &["async", "command", "http"], message_count: 100_000, ..base };
    let calls = Input { scenario: Calls, message_count: 10_000, body_size: 100, ..dead_letters };
    let inbox = Input { interfaces: &["async", "command"], message_count: 32_000, ..base };

    vec![
        base,
        Input { name: "1 KiB, ten times as many", message_count: 640_000, ..base },
        Input { name: "10 B", body_size: 10, ..base },
        Input { name: "64 KiB", body_size: 64 << 10, message_count: 3200, ..base },
        Input { name: "16 MiB", body_size: 16 << 20, message_count: 16, ..base },
        Input { name: "50 headers", header_count: 50, message_count: 32_000, ..base },
        Input { name: "one hot key", key_count: 1, ..base },
        Input { name: "a million keys", key_count: 1_000_000, message_count: 1_000_000, body_size: 10, ..base },
        Input { name: "1,000 queues", ..many_queues },
        Input { name: "5 ms syncs", backend: SlowDisk, message_count: 16_000, ..base },
        Input { name: "5 ms syncs, 1,000 queues", backend: SlowDisk, ..many_queues },
        Input { name: "20 ms to RabbitMQ", backend: RemoteRabbitMq, message_count: 32_000, ..base },
        Input { name: "20 ms to NATS", backend: Remote(Kind::Nats), message_count: 32_000, ..async_only },
        Input { name: "20 ms to Artemis", backend: Remote(Kind::Artemis), message_count: 32_000, ..async_only },
        Input { name: "20 ms to ActiveMQ", backend: Remote(Kind::ActiveMq), message_count: 16_000, ..async_only },
        Input { name: "20 ms to HornetQ", backend: Remote(Kind::HornetQ), message_count: 1600, ..async_only },
        Input { name: "100,000 dead letters", ..dead_letters },
        Input { name: "100,000 dead letters, 20 ms to RabbitMQ", backend: RemoteRabbitMq, interfaces: &["async"], ..dead_letters },
        Input { name: "10,000 dead letters, 20 ms to NATS", backend: Remote(Kind::Nats), interfaces: &["async"], message_count: 10_000, ..dead_letters },
        Input { name: "10,000 actions", ..calls },
        Input { name: "10,000 actions, 20 ms to RabbitMQ", backend: RemoteRabbitMq, ..calls },
        Input { name: "once, an empty inbox", scenario: Inbox { row_count: 0 }, ..inbox },
        Input { name: "once, 10 million in the inbox", scenario: Inbox { row_count: 10_000_000 }, ..inbox },
    ]
}
