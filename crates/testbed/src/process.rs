//! Child processes and directories that are cleaned up even if the test process is killed.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

const LOG_FILE_NAME: &str = "console.log";

/// A shell that runs a cleanup command when its stdin closes, which happens when the guard is
/// dropped or the test process exits.
pub(crate) struct ChildGuard(Child);

impl ChildGuard {
    /// Creates a command for [`Self::spawn`] whose cleanup sends SIGKILL to `program`.
    pub(crate) fn create_command(program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"trap '' INT TERM; "$@" & read -r _; kill -9 $!; wait $!"#, "sh"])
            .arg(program);
        command
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).spawn().expect("failed to spawn sh"))
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        // `wait` closes stdin first, which starts the cleanup.
        let _ = self.0.wait();
    }
}

/// The working directory of a server. It is deleted on drop, or when the test process exits.
pub(crate) struct TempDirectory {
    path: PathBuf,
    _cleanup_guard: ChildGuard,
}

impl TempDirectory {
    pub(crate) fn new() -> Self {
        let path = tempfile::Builder::new().prefix("lina-testbed-").tempdir().unwrap().keep();
        // When the test process exits, all guards run at once. The sleep lets the server exit first.
        let mut cleanup = Command::new("sh");
        cleanup
            .args(["-c", r#"trap '' INT TERM; read -r _; sleep 0.3; rm -rf "$1""#, "sh"])
            .arg(&path)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Self { path, _cleanup_guard: ChildGuard::spawn(&mut cleanup) }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Spawns `command` in this directory, and appends its stdout and stderr to the log file.
    /// `command` must come from [`ChildGuard::create_command`].
    pub(crate) fn spawn_server(&self, command: &mut Command) -> ChildGuard {
        let log_path = self.path.join(LOG_FILE_NAME);
        let log = File::options().create(true).append(true).open(log_path).unwrap();
        command.current_dir(&self.path).stdout(log.try_clone().unwrap()).stderr(log);
        ChildGuard::spawn(command)
    }

    /// Returns the contents of the log file, or an empty string if it cannot be read.
    pub(crate) fn read_log(&self) -> String {
        fs::read_to_string(self.path.join(LOG_FILE_NAME)).unwrap_or_default()
    }

    pub(crate) fn remove_log(&self) {
        let _ = fs::remove_file(self.path.join(LOG_FILE_NAME));
    }
}

/// Runs `command`, asserts that it succeeds, and returns its stdout.
#[track_caller]
pub(crate) fn run_command(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("failed to spawn {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed with {}: {stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// Returns the environment variable `name`, which `scripts/servers` sets. Panics if it is unset.
pub(crate) fn get_required_env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: use scripts/test"))
}
