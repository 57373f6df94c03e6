//! Compatibility with data that the first release wrote.
//!
//! The files in `tests/golden/*-1` must never change. The unit tests in `src/discovery` cover the
//! etcd entries and the ring cache.

mod overflow;
mod wire;

use std::path::{Path, PathBuf};

fn get_golden_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(name)
}
