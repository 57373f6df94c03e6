//! Runs moto, an in-memory S3 server.

use std::process::Command;

use parking_lot::Mutex;

use crate::process::{ChildGuard, TempDirectory, run_command};
use crate::{find_free_port, is_listening, wait_until};

/// A moto process with the bucket `blobs`.
pub struct S3 {
    process: Mutex<Option<ChildGuard>>,
    directory: TempDirectory,
    port: u16,
}

impl S3 {
    /// Allocates a port, but does not start the server.
    pub fn create_stopped() -> Self {
        Self { process: Mutex::new(None), directory: TempDirectory::new(), port: find_free_port() }
    }

    /// Starts the server, and creates the empty bucket.
    pub fn start(&self) {
        let port = self.port;
        let mut command = ChildGuard::create_command("python3");
        command.args(["-m", "moto.server", "-H", "127.0.0.1", "-p", &port.to_string()]);
        *self.process.lock() = Some(self.directory.spawn_server(&mut command));
        wait_until("moto is listening", || is_listening(port));

        let create_bucket_script = format!(
            "import http.client\n\
             connection = http.client.HTTPConnection('127.0.0.1', {port})\n\
             connection.request('PUT', '/blobs')\n\
             assert connection.getresponse().status == 200"
        );
        run_command(Command::new("python3").args(["-c", &create_bucket_script]));
    }

    /// The URL of `prefix` in the bucket, with credentials.
    pub fn url(&self, prefix: &str) -> String {
        format!(
            "s3://key:hunter2@blobs/{prefix}?region=us-east-1&endpoint=http://127.0.0.1:{}",
            self.port
        )
    }
}
