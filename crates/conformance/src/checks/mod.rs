//! The checks. Each takes a new [`Fixture`](crate::Fixture), and panics if the transport violates
//! the contract.

// A new check must also be listed in `declare_tests!`.
mod acks;
mod competing;
mod consumers;
mod dead_letters;
mod publishing;
mod queues;
mod topics;

pub use acks::*;
pub use competing::*;
pub use consumers::*;
pub use dead_letters::*;
pub use publishing::*;
pub use queues::*;
pub use topics::*;
