//! The reports on queues, spools, rings and requests that the subcommands and the agent share.

pub mod backlog;
pub mod queue;
pub mod request;
pub mod ring;
pub mod spool;
