//! Tests of the spool, on a simulated file system and on the real one.
#![allow(clippy::expect_used, clippy::unwrap_used, clippy::panic)]

mod capacity;
mod damage;
mod sim_fs;
mod simulation;
mod slots;
mod support;
