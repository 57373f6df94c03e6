//! Compiles the manual's Rust examples, which `build.rs` extracts, and runs the tests among them.

#![allow(dead_code, reason = "only the examples that are tests are called")]

mod prelude;

include!(concat!(env!("OUT_DIR"), "/pages.rs"));
