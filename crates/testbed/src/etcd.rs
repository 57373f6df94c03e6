//! Runs a single-member etcd cluster, and `etcdctl`.

use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::Mutex;

use crate::process::{ChildGuard, TempDirectory, get_required_env, run_command};
use crate::{find_free_port, wait_until, write_certificates};

/// An etcd process. `LINA_ETCD` is the directory that contains `etcd` and `etcdctl`.
pub struct Etcd {
    process: Mutex<Option<ChildGuard>>,
    directory: TempDirectory,
    port: u16,
    tls_port: u16,
    peer_port: u16,
}

fn get_program_path(name: &str) -> PathBuf {
    PathBuf::from(get_required_env("LINA_ETCD")).join(name)
}

impl Etcd {
    /// Starts a server with authentication disabled.
    pub fn start() -> Self {
        let etcd = Self {
            process: Mutex::new(None),
            directory: TempDirectory::new(),
            port: find_free_port(),
            tls_port: find_free_port(),
            peer_port: find_free_port(),
        };
        write_certificates(etcd.directory());
        etcd.restart();
        etcd
    }

    /// The discovery URL, with the key prefix `/lina`.
    pub fn url(&self) -> String {
        format!("etcd://127.0.0.1:{}/lina", self.port)
    }

    /// The plaintext port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The TLS port.
    pub fn tls_port(&self) -> u16 {
        self.tls_port
    }

    /// The working directory, which contains `ca.pem`.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Sends SIGKILL to the server, and waits for it to exit.
    pub fn kill(&self) {
        self.process.lock().take();
    }

    /// Kills the server if it is running, then starts it with the same data and ports.
    pub fn restart(&self) {
        self.kill();
        self.directory.remove_log();

        let Self { port, tls_port, peer_port, .. } = self;
        let peer_url = format!("http://127.0.0.1:{peer_port}");
        let arguments = format!(
            "--data-dir data --cert-file server.pem --key-file server.key --bcrypt-cost 4 \
             --listen-client-urls http://127.0.0.1:{port},https://127.0.0.1:{tls_port} \
             --advertise-client-urls http://127.0.0.1:{port} --listen-peer-urls {peer_url} \
             --initial-advertise-peer-urls {peer_url} --initial-cluster default={peer_url}"
        );
        let mut command = ChildGuard::create_command(get_program_path("etcd"));
        command.args(arguments.split_whitespace());
        *self.process.lock() = Some(self.directory.spawn_server(&mut command));

        wait_until("etcd has started", || {
            self.directory.read_log().contains("serving insecure client requests")
        });
    }

    /// Runs `etcdctl` with `arguments`, and returns its stdout.
    #[track_caller]
    pub fn run_etcdctl(&self, arguments: &[&str]) -> String {
        let endpoint = format!("--endpoints=127.0.0.1:{}", self.port);
        run_command(Command::new(get_program_path("etcdctl")).arg(endpoint).args(arguments))
    }
}
