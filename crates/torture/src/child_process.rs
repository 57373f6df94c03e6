//! The parent's handle to a producer or consumer process.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::history::{CallRecord, ProducerHistory};
use crate::roles::{Job, ROLE_VARIABLE, Report, Role};

pub struct ResourceUsage {
    /// Resident anonymous memory.
    pub memory_mib: u64,
    pub descriptor_count: u64,
}

/// A restartable child process. It is killed on drop.
pub struct ChildProcess {
    pub role: Role,
    /// A consumer sends no reports, so its history stays empty.
    pub history: Arc<Mutex<ProducerHistory>>,
    /// The exit status of each instance that exited before it was killed.
    pub unexpected_exits: Vec<String>,
    log_path: PathBuf,
    instance: Option<Instance>,
}

/// One execution of a child process.
struct Instance {
    child: Child,
    report_reader: JoinHandle<()>,
}

impl ChildProcess {
    pub fn start(role: Role, log_path: &Path) -> Self {
        let mut process = Self {
            role,
            history: Arc::default(),
            unexpected_exits: Vec::new(),
            log_path: log_path.into(),
            instance: None,
        };
        process.restart();
        process
    }

    /// Kills the process and starts it again. A producer resumes after the last message that it
    /// reported as accepted.
    pub fn restart(&mut self) {
        self.kill();
        if let Job::Produce { first, .. } = &mut self.role.job {
            *first = self.history.lock().accepted_count;
        }

        let log_file = File::options().create(true).append(true).open(&self.log_path).unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap())
            .env(ROLE_VARIABLE, serde_json::to_string(&self.role).unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log_file)
            .spawn()
            .unwrap();

        let stdout = child.stdout.take().unwrap();
        let history = self.history.clone();
        let report_reader = std::thread::spawn(move || record_reports(stdout, &history));
        self.instance = Some(Instance { child, report_reader });
    }

    /// Sends `SIGKILL`, and waits until all reports of the process are recorded.
    pub fn kill(&mut self) {
        let Some(Instance { mut child, report_reader }) = self.instance.take() else { return };
        if let Some(exit_status) = child.try_wait().unwrap() {
            self.unexpected_exits.push(exit_status.to_string());
        }
        let _ = child.kill();
        let _ = child.wait();
        report_reader.join().unwrap();
    }

    pub fn suspend(&self) {
        self.history.lock().was_suspended_since_last_call = true;
        self.send_signal(Signal::STOP);
    }

    pub fn resume(&self) {
        // A report that was already in the pipe may have cleared the flag since `suspend`.
        self.history.lock().was_suspended_since_last_call = true;
        self.send_signal(Signal::CONT);
    }

    /// Returns `None` if the process is not running.
    pub fn read_usage(&self) -> Option<ResourceUsage> {
        let proc_directory = format!("/proc/{}", self.instance.as_ref()?.child.id());
        let status = std::fs::read_to_string(format!("{proc_directory}/status")).ok()?;
        let memory_field = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
        let memory_kib: u64 = memory_field.split_whitespace().next()?.parse().ok()?;
        let descriptors = std::fs::read_dir(format!("{proc_directory}/fd")).ok()?;
        Some(ResourceUsage {
            memory_mib: memory_kib / 1024,
            descriptor_count: descriptors.count() as u64,
        })
    }

    fn send_signal(&self, signal: Signal) {
        if let Some(instance) = &self.instance {
            kill_process(Pid::from_child(&instance.child), signal).unwrap();
        }
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Adds each report on `stdout` to `history`, until end of file or an incomplete line.
fn record_reports(stdout: ChildStdout, history: &Mutex<ProducerHistory>) {
    let lines = BufReader::new(stdout).lines();
    for report in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
        let mut history = history.lock();
        match report {
            Report::Accepted(accepted_count) => history.accepted_count = accepted_count,
            Report::Failed { is_out_of_space, error } => {
                let is_expected = is_out_of_space && history.was_disk_filled;
                if !is_expected {
                    history.send_errors.push(error);
                }
            }
            Report::Called(call) => {
                let was_suspended = std::mem::take(&mut history.was_suspended_since_last_call);
                history.calls.push(CallRecord { call, was_suspended });
            }
        }
    }
}
