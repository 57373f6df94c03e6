//! One module per subcommand, and the types that they share.

pub mod agent;
pub mod bench;
pub mod blobs;
pub mod bridge;
pub mod completions;
pub mod dead;
pub mod declare;
pub mod flush;
pub mod receive;
pub mod register;
pub mod ring;
pub mod send;
pub mod send_all;
pub mod sink;
pub mod spool;
pub mod status;
pub mod tables;
pub mod work;

/// The exit code of the process.
#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Success = 0,
    Failure = 1,
    UsageError = 2,
    /// The messages were accepted, but some are parked, damaged or not forwarded. Sending them
    /// again would create duplicates.
    NeedsAttention = 3,
}
