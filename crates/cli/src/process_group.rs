//! Runs each command of `work` in its own process group, which is killed when this process exits.
//!
//! On Linux the kernel sends the signal, so this also works after `kill -9`. Each group has a pipe,
//! and this process holds both ends. Each end has `O_ASYNC` set, `F_SETSIG` set to SIGKILL and
//! `F_SETOWN` set to the group. Closing either end signals the owner of the other end. An exit
//! closes both ends before the parent process or a restarted `work` can observe the exit.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, kill_process_group, setrlimit, test_kill_process_group,
};
use tokio::process::{Child, Command};

/// Limits the file descriptors that stay open for finished commands. Their groups may contain only
/// unreaped zombies, and so never become empty.
const MAX_RETAINED_GROUPS: usize = 256;

pub struct ProcessGroups {
    /// The `RLIMIT_NOFILE` of the commands.
    descriptor_limit: Rlimit,
    /// The groups in which a successful command has left background processes, oldest first.
    retained: Mutex<VecDeque<ProcessGroup>>,
}

/// Dropping it kills every process in the group.
pub struct ProcessGroup {
    /// `None` if the command was reaped before its pid was read.
    id: Option<Pid>,
    /// If true, `id` may have been reused, so only `kill_pipe` may kill the group. The pipe refers
    /// to the group itself, not to its id.
    is_retained: bool,
    kill_pipe: [OwnedFd; 2],
}

impl ProcessGroups {
    pub fn new(descriptor_limit: Rlimit) -> Self {
        Self { descriptor_limit, retained: Mutex::default() }
    }

    /// Spawns `command` in a new process group. The terminal's Ctrl-C is not sent to that group, so
    /// the command can finish during a graceful stop.
    pub fn spawn_command(&self, mut command: Command) -> io::Result<(Child, ProcessGroup)> {
        let (reader, writer) = io::pipe()?;
        let kill_pipe: [OwnedFd; 2] = [reader.into(), writer.into()];
        let pipe_descriptors = kill_pipe.each_ref().map(AsRawFd::as_raw_fd);
        let descriptor_limit = self.descriptor_limit;
        // The child configures the pipe before `exec`, so the command never runs without it.
        let prepare_child = move || {
            configure_kill_pipe(pipe_descriptors)?;
            crate::job_control::unblock_stop_signals();
            Ok(setrlimit(Resource::Nofile, descriptor_limit)?)
        };
        // SAFETY: between fork and exec, the closure only makes system calls and allocates nothing.
        unsafe { command.pre_exec(prepare_child) };
        let child = command.process_group(0).spawn()?;
        let id = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok((child, ProcessGroup { id, is_retained: false, kill_pipe }))
    }

    /// Lets the background processes of a finished command run until this process exits.
    pub fn retain_until_exit(&self, mut group: ProcessGroup) {
        group.is_retained = true;
        if !group.has_members() {
            return;
        }
        let mut retained = self.retained.lock();
        retained.retain(ProcessGroup::has_members);
        if retained.len() == MAX_RETAINED_GROUPS
            && let Some(oldest) = retained.pop_front()
        {
            oldest.detach();
        }
        retained.push_back(group);
    }
}

impl ProcessGroup {
    fn has_members(&self) -> bool {
        self.id.is_some_and(|id| test_kill_process_group(id).is_ok())
    }

    /// Closes `kill_pipe` without killing the group.
    fn detach(self) {
        for end in &self.kill_pipe {
            let _ = fcntl_setfl(end, OFlags::empty());
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // Closing `kill_pipe` is not enough: another child holds a copy between its fork and exec.
        if let Some(id) = self.id
            && !self.is_retained
        {
            let _ = kill_process_group(id, Signal::KILL);
        }
    }
}

/// Makes the closing of the pipe send SIGKILL to the group that the calling process leads.
#[cfg(target_os = "linux")]
fn configure_kill_pipe(pipe_descriptors: [RawFd; 2]) -> io::Result<()> {
    /// From `asm-generic/fcntl.h`.
    const F_SETSIG: libc::c_int = 10;

    let group_id = rustix::process::getpid().as_raw_nonzero().get();
    let settings =
        [(libc::F_SETOWN, -group_id), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
    for descriptor in pipe_descriptors {
        for (operation, value) in settings {
            // SAFETY: each of these operations takes an integer, and `descriptor` is open.
            if unsafe { libc::fcntl(descriptor, operation, value) } == -1 {
                return Err(io::Error::last_os_error());
            }
        }
    }
    // The parent-death signal also kills a command that moves itself to another group.
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

#[cfg(not(target_os = "linux"))]
fn configure_kill_pipe(_: [RawFd; 2]) -> io::Result<()> {
    Ok(())
}
