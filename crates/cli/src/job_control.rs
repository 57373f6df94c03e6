//! Delays SIGTSTP, SIGTTIN and SIGTTOU until the process holds no lock of the embedded queue.
//!
//! Every thread blocks these signals, so they stay pending. One thread polls for a pending signal
//! without consuming it, and unblocks the signals between transactions. The kernel then applies the
//! default action, unless a SIGCONT has discarded the signal in the meantime.
#![allow(unsafe_code)]

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};

use lina::transport::Embedded;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// Must be called before any other thread starts, since threads inherit the signal mask.
pub fn defer_stop_signals() {
    let Some(signal_fd) = open_signal_fd() else { return };
    set_signal_mask(libc::SIG_BLOCK);
    let watch_signals = move || {
        let wait_for_signal = || poll(&mut [PollFd::new(&signal_fd, PollFlags::IN)], None);
        while retry_on_intr(wait_for_signal).is_ok() {
            run_with_stop_signals_unblocked(|| ());
        }
    };
    if std::thread::Builder::new().name("job-control".into()).spawn(watch_signals).is_err() {
        unblock_stop_signals();
    }
}

/// Unblocks the signals in the calling thread. It is async-signal-safe.
pub fn unblock_stop_signals() {
    set_signal_mask(libc::SIG_UNBLOCK);
}

/// While SIGTTIN is blocked, a background job's read of its terminal fails with `EIO`. This stops
/// the job as that read would have, and returns true once the job is in the foreground. It returns
/// false if the error has another cause.
pub fn wait_for_foreground(terminal: &File) -> bool {
    // SAFETY: the call takes no pointer, and `terminal` is an open descriptor.
    let foreground_group = unsafe { libc::tcgetpgrp(terminal.as_raw_fd()) };
    let process_group = rustix::process::getpgrp().as_raw_nonzero().get();
    let is_background = foreground_group > 0 && foreground_group != process_group;
    is_background
        && run_with_stop_signals_unblocked(|| rustix::io::read(terminal, &mut [0_u8; 0]).is_ok())
}

fn run_with_stop_signals_unblocked<T>(action: impl FnOnce() -> T) -> T {
    Embedded::run_between_transactions(|| {
        unblock_stop_signals();
        let output = action();
        set_signal_mask(libc::SIG_BLOCK);
        output
    })
}

fn create_signal_set() -> libc::sigset_t {
    let mut signal_set = MaybeUninit::zeroed();
    // SAFETY: `sigemptyset` initialises `signal_set`, and the signal numbers are valid.
    unsafe {
        libc::sigemptyset(signal_set.as_mut_ptr());
        for signal in [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
            libc::sigaddset(signal_set.as_mut_ptr(), signal);
        }
        signal_set.assume_init()
    }
}

fn set_signal_mask(operation: libc::c_int) {
    // SAFETY: the set is initialised, and the pointer for the previous mask may be null.
    unsafe { libc::pthread_sigmask(operation, &create_signal_set(), std::ptr::null_mut()) };
}

/// Returns a descriptor that is readable while one of the stop signals is pending.
#[cfg(target_os = "linux")]
fn open_signal_fd() -> Option<OwnedFd> {
    use std::os::fd::FromRawFd;
    // SAFETY: the set is initialised, and a descriptor that `signalfd` returns has no other owner.
    unsafe {
        let descriptor = libc::signalfd(-1, &create_signal_set(), libc::SFD_CLOEXEC);
        (descriptor >= 0).then(|| OwnedFd::from_raw_fd(descriptor))
    }
}

#[cfg(not(target_os = "linux"))]
fn open_signal_fd() -> Option<OwnedFd> {
    None
}
