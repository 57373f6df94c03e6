//! The kinds of fault, and their relative frequencies.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Kills a producer with `SIGKILL` and restarts it. The other `Kill` variants also restart.
    KillProducer,
    KillConsumer,
    /// Stops a producer or a consumer with `SIGSTOP`.
    SuspendProcess,
    /// Fills the file system that contains the producers' spools.
    FillDisk,
    KillBroker,
    /// Closes all connections to one broker node.
    DisconnectBroker,
    /// Discards all traffic on the existing connections to one broker node.
    BlackholeBroker,
    /// Stalls one of a node's two addresses, so that its clients fail over to the other address.
    Failover,
    KillDatabase,
    /// Closes the consumers' connections to the database.
    DisconnectDatabase,
    KillEtcd,
    /// Adds or removes a ring node. A background task does this, not the random schedule.
    RingChange,
}

/// The faults in the random schedule, with their weights. Faults that kill a server have low
/// weights, because a server takes seconds to restart.
pub const FAULT_WEIGHTS: [(Fault, u32); 11] = [
    (Fault::KillProducer, 20),
    (Fault::KillConsumer, 10),
    (Fault::SuspendProcess, 12),
    (Fault::FillDisk, 10),
    (Fault::KillBroker, 2),
    (Fault::DisconnectBroker, 10),
    (Fault::BlackholeBroker, 2),
    (Fault::Failover, 2),
    (Fault::KillDatabase, 2),
    (Fault::DisconnectDatabase, 12),
    (Fault::KillEtcd, 2),
];
