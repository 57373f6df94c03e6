//! Tests that forked processes generate distinct ids.
//!
//! This is a separate test binary, because forking while other tests' threads run is unsafe.
#![allow(unsafe_code, clippy::unwrap_used)]

use std::collections::HashSet;
use std::io::{Read, Write};
use std::time::{Duration, UNIX_EPOCH};

use lina_core::Message;

/// The creation time is fixed, so only the random bits can differ.
fn generate_id() -> String {
    let mut message = Message::new("").with_created(UNIX_EPOCH + Duration::from_secs(1));
    message.prepare_for_send().unwrap().to_string()
}

fn generate_id_in_child() -> String {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: the only other thread is the test harness, which waits and holds no lock.
    let child_pid = unsafe { libc::fork() };
    assert!(child_pid >= 0);
    if child_pid == 0 {
        let _ = writer.write_all(generate_id().as_bytes());
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(0) };
    }

    drop(writer);
    let mut id = String::new();
    reader.read_to_string(&mut id).unwrap();
    assert_eq!(id.len(), 36);
    id
}

#[test]
fn ids_are_unique_after_fork() {
    // Use the random number generator, so that the first two forks happen after its first use but
    // before the first id is generated.
    rand::random::<u8>();
    let mut ids = HashSet::new();
    for _ in 0..2 {
        ids.extend([generate_id_in_child(), generate_id_in_child(), generate_id()]);
    }
    assert_eq!(ids.len(), 6);
}
