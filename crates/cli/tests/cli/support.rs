//! Runs the `lina` command in a temporary directory, and asserts on its output.

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// The path of the executable under test.
pub const LINA_PATH: &str = env!("CARGO_BIN_EXE_lina");

/// The working directory and the broker for a test's commands. The data directory is `data`.
pub struct CliFixture {
    pub directory: TempDir,
    /// The value of `LINA_BROKER`. Lina treats an empty value as unset.
    pub broker_url: String,
}

impl CliFixture {
    /// Creates a fixture that uses the embedded queue.
    pub fn new() -> Self {
        Self::with_broker(String::new())
    }

    pub fn with_broker(broker_url: String) -> Self {
        Self { directory: tempfile::tempdir().unwrap(), broker_url }
    }

    pub fn with_unreachable_broker() -> Self {
        Self::with_broker(create_unreachable_broker_url())
    }

    /// Creates a fixture with `config` in `lina.toml`, and an empty `broker_url`.
    pub fn with_config(config: &str) -> Self {
        let cli = Self::new();
        cli.write_file("lina.toml", config);
        cli
    }

    /// The absolute path of `name` in the working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Returns the contents of the file `name`, or an empty string if it cannot be read.
    pub fn read_file(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// Creates a command that runs `program` with the fixture's directory and environment.
    pub fn create_program_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.directory)
            .env("LINA_DATA", self.path("data"))
            .env("LINA_BROKER", &self.broker_url)
            .env_remove("LINA_TARGET")
            .env_remove("LINA_CONFIG")
            .env_remove("LINA_LOGIN")
            .stdin(Stdio::null());
        if self.path("lina.toml").exists() {
            command.env("LINA_CONFIG", "lina.toml");
        }
        command
    }

    /// Creates a `lina` command. `arguments` is split at spaces, except that any text after ` -- `
    /// is passed to `sh -c` as one script.
    pub fn create_command(&self, arguments: &str) -> Command {
        let mut command = self.create_program_command(LINA_PATH);
        if let Some((lina_arguments, script)) = arguments.split_once(" -- ") {
            command.args(lina_arguments.split(' ')).args(["--", "sh", "-c", script]);
        } else {
            command.args(arguments.split(' '));
        }
        command
    }

    /// Runs `script` in `bash`. In the script, `lina` runs the executable under test.
    pub fn run_script(&self, script: &str) -> CommandOutput {
        let script = format!("lina() {{ \"$0\" \"$@\"; }}; set -o pipefail; {script}");
        run_command(self.create_program_command("bash").args(["-c", &script, LINA_PATH]))
    }

    /// Starts `lina` in the background, and discards its stderr.
    pub fn spawn(&self, arguments: &str) -> ChildProcess {
        ChildProcess::spawn(self.create_command(arguments).stderr(Stdio::null()))
    }

    /// Starts `lina` in the background with piped stdin and stdout, and discards its stderr.
    pub fn spawn_piped(&self, arguments: &str) -> ChildProcess {
        ChildProcess::spawn_piped(self.create_command(arguments).stderr(Stdio::null()))
    }

    pub fn run_with_stdin(&self, arguments: &str, input: impl AsRef<[u8]>) -> CommandOutput {
        let mut command = self.create_command(arguments);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();

        let mut stdin = child.stdin.take().unwrap();
        let input = input.as_ref();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap().into()
        })
    }

    /// Runs `lina` with an empty stdin.
    pub fn run(&self, arguments: &str) -> CommandOutput {
        self.run_with_stdin(arguments, "")
    }

    /// Runs `lina`, asserts that it succeeds, and returns its stdout.
    #[track_caller]
    pub fn run_checked(&self, arguments: &str) -> String {
        self.run(arguments).assert_success().into_stdout_text()
    }

    /// Runs `lina`, asserts that it succeeds, and parses each line of its stdout as JSON.
    #[track_caller]
    pub fn run_jsonl(&self, arguments: &str) -> Vec<Value> {
        parse_jsonl(&self.run_checked(arguments))
    }

    /// Returns the status of the only spool, after asserting that its counts add up to `accepted`.
    pub fn get_spool_status(&self) -> Value {
        let status = self.run_jsonl("status --json")[0]["spools"][0].clone();
        let states = ["waiting", "forwarded", "parked", "damaged", "dropped", "removed"];
        let total_count: Option<u64> = states.iter().map(|state| status[state].as_u64()).sum();
        assert_eq!(status["accepted"].as_u64(), total_count, "{status}");
        status
    }

    /// Returns `field` of the `broker` object that `lina status` prints for `queue`.
    pub fn get_broker_field(&self, queue: &str, field: &str) -> Value {
        self.run_jsonl(&format!("status {queue} --json"))[0]["broker"][field].clone()
    }
}

/// The result of a command that has exited.
pub struct CommandOutput {
    /// `None` if a signal terminated the process.
    pub exit_code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl From<Output> for CommandOutput {
    fn from(output: Output) -> Self {
        let stderr = String::from_utf8_lossy(&output.stderr).into();
        Self { exit_code: output.status.code(), stdout: output.stdout, stderr }
    }
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_success(self) -> Self {
        self.assert_exit_code(0)
    }

    #[track_caller]
    pub fn assert_exit_code(self, expected_code: i32) -> Self {
        assert_eq!(self.exit_code, Some(expected_code), "stderr: {}", self.stderr);
        self
    }

    /// Asserts the exit code, and that stderr contains `stderr_fragment`.
    #[track_caller]
    pub fn assert_exit(self, expected_code: i32, stderr_fragment: &str) -> Self {
        let output = self.assert_exit_code(expected_code);
        assert_contains(&output.stderr, stderr_fragment);
        output
    }

    pub fn into_stdout_text(self) -> String {
        String::from_utf8(self.stdout).unwrap()
    }
}

/// A background process that receives SIGKILL when this value is dropped.
pub struct ChildProcess {
    pub child: Child,
}

impl ChildProcess {
    pub fn spawn(command: &mut Command) -> Self {
        Self { child: command.spawn().unwrap() }
    }

    /// Spawns `command` with piped stdin and stdout.
    pub fn spawn_piped(command: &mut Command) -> Self {
        Self::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub fn take_stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().unwrap()
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns the exit code, or `None` if a signal terminated the process.
    pub fn wait_for_exit(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs `command` until it exits, and captures its output.
pub fn run_command(command: &mut Command) -> CommandOutput {
    command.output().unwrap().into()
}

#[track_caller]
pub fn assert_contains(text: &str, fragment: &str) {
    assert!(text.contains(fragment), "expected {fragment:?} in: {text}");
}

#[track_caller]
pub fn assert_not_contains(text: &str, fragment: &str) {
    assert!(!text.contains(fragment), "unexpected {fragment:?} in: {text}");
}

/// Returns the URL of an unused loopback port, with the password `hunter2`.
pub fn create_unreachable_broker_url() -> String {
    format!("amqp://ann:hunter2@127.0.0.1:{}", lina_testbed::find_free_port())
}

/// Returns the state letter from `/proc/PID/stat`, or `None` if the process does not exist.
pub fn get_process_state(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// Returns one line for each number in `numbers`.
pub fn format_numbers(numbers: Range<u64>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

/// Parses each line of `text` as a number.
pub fn parse_numbers(text: &str) -> Vec<u64> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

/// Parses each line of `text` as JSON.
pub fn parse_jsonl(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns the sorted paths of all files in `directory` and its subdirectories.
pub fn list_files_recursively(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(list_files_recursively(&path));
        } else {
            files.push(path);
        }
    }
    files.sort();
    files
}
