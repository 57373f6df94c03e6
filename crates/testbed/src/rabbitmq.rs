//! Runs RabbitMQ nodes and clusters, `rabbitmqctl`, and the Python client pika.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::process::{ChildGuard, TempDirectory, get_required_env, run_command};
use crate::{find_free_port, is_listening, wait_until, write_certificates};

/// A RabbitMQ node. `LINA_RABBITMQ` is the `sbin` directory of the installation, and `LINA_ERLANG`
/// is the directory that contains `erl`.
pub struct RabbitMq {
    process: Mutex<Option<ChildGuard>>,
    /// The Erlang port mapper. In a cluster, only the first node runs one.
    epmd_process: Option<ChildGuard>,
    directory: TempDirectory,
    sbin_directory: PathBuf,
    port: u16,
    tls_port: u16,
    epmd_port: u16,
    distribution_port: u16,
    /// The first port of the range that `rabbitmqctl` can listen on.
    min_ctl_port: u16,
    erlang_flags: String,
}

impl RabbitMq {
    /// The size of the largest message that the node accepts.
    pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

    /// Returns the process-wide node. Callers must not kill it, restart it or block its publishers.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<RabbitMq> = LazyLock::new(RabbitMq::start);
        &SHARED
    }

    /// Starts a dedicated node.
    pub fn start() -> Self {
        Self::start_with_erlang_flags("")
    }

    /// Starts a dedicated node, and passes `erlang_flags` to `erl`.
    pub fn start_with_erlang_flags(erlang_flags: &str) -> Self {
        Self::start_node(erlang_flags, None)
    }

    /// Starts a cluster of three nodes.
    pub fn start_cluster() -> [Self; 3] {
        let first = Self::start();
        let second = Self::start_node("", Some(&first));
        let third = Self::start_node("", Some(&first));
        [first, second, third]
    }

    /// The Erlang node name.
    pub fn node_name(&self) -> String {
        format!("lina{}@localhost", self.port)
    }

    /// Starts a node that joins the cluster of `seed_node`, or a standalone node if that is `None`.
    fn start_node(erlang_flags: &str, seed_node: Option<&Self>) -> Self {
        let mut node = Self {
            process: Mutex::new(None),
            epmd_process: None,
            directory: TempDirectory::new(),
            sbin_directory: get_required_env("LINA_RABBITMQ").into(),
            port: find_free_port(),
            tls_port: find_free_port(),
            epmd_port: seed_node.map_or_else(find_free_port, |seed_node| seed_node.epmd_port),
            distribution_port: find_free_port(),
            min_ctl_port: find_free_port(),
            erlang_flags: erlang_flags.into(),
        };
        write_certificates(node.directory());
        node.write_config(seed_node);

        if let Some(seed_node) = seed_node {
            let cookie = ".erlang.cookie";
            fs::copy(seed_node.directory().join(cookie), node.directory().join(cookie)).unwrap();
        } else {
            let mut epmd = ChildGuard::create_command("epmd");
            epmd.envs(node.build_environment());
            node.epmd_process = Some(node.directory.spawn_server(&mut epmd));
        }
        wait_until("epmd is listening", || is_listening(node.epmd_port));

        node.restart();
        node
    }

    fn write_config(&self, seed_node: Option<&Self>) {
        let directory = self.directory().display();
        let mut config = format!(
            "listeners.tcp.1 = 127.0.0.1:{}\n\
             listeners.ssl.1 = 127.0.0.1:{}\n\
             distribution.listener.interface = 127.0.0.1\n\
             ssl_options.cacertfile = {directory}/ca.pem\n\
             ssl_options.certfile = {directory}/server.pem\n\
             ssl_options.keyfile = {directory}/server.key\n\
             ssl_options.verify = verify_peer\n\
             ssl_options.fail_if_no_peer_cert = true\n\
             ssl_cert_login_from = common_name\n\
             auth_mechanisms.1 = PLAIN\n\
             auth_mechanisms.2 = EXTERNAL\n\
             max_message_size = {}\n",
            self.port,
            self.tls_port,
            Self::MAX_MESSAGE_BYTES
        );
        if let Some(seed_node) = seed_node {
            let key = "cluster_formation.classic_config.nodes";
            config +=
                &format!("{key}.1 = {}\n{key}.2 = {}\n", seed_node.node_name(), self.node_name());
        }

        fs::write(self.directory().join("rabbitmq.conf"), config).unwrap();
        fs::write(self.directory().join("plugins"), "[rabbitmq_auth_mechanism_ssl].").unwrap();
    }

    /// Returns the environment variables for the server, `epmd` and `rabbitmqctl`.
    fn build_environment(&self) -> Vec<(&'static str, String)> {
        let directory = self.directory().display();
        vec![
            ("HOME", directory.to_string()),
            ("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", self.erlang_flags.clone()),
            ("PATH", format!("{}:{}", get_required_env("LINA_ERLANG"), get_required_env("PATH"))),
            ("ERL_EPMD_ADDRESS", "127.0.0.1".into()),
            ("ERL_EPMD_PORT", self.epmd_port.to_string()),
            ("RABBITMQ_NODENAME", self.node_name()),
            ("RABBITMQ_DIST_PORT", self.distribution_port.to_string()),
            ("RABBITMQ_CTL_DIST_PORT_MIN", self.min_ctl_port.to_string()),
            ("RABBITMQ_CTL_DIST_PORT_MAX", (self.min_ctl_port + 500).to_string()),
            ("RABBITMQ_CTL_ERL_ARGS", "-kernel inet_dist_use_interface {127,0,0,1}".into()),
            ("RABBITMQ_CONF_ENV_FILE", format!("{directory}/no-such.conf")),
            ("RABBITMQ_CONFIG_FILE", format!("{directory}/rabbitmq.conf")),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", format!("{directory}/plugins")),
            ("RABBITMQ_MNESIA_BASE", format!("{directory}/data")),
            ("RABBITMQ_LOG_BASE", format!("{directory}/log")),
            // Makes the start script `exec` the server, so that the server receives the SIGKILL.
            ("RUNNING_UNDER_SYSTEMD", "true".into()),
        ]
    }

    /// The URL without credentials, which selects the default user.
    pub fn url(&self) -> String {
        format!("amqp://127.0.0.1:{}", self.port)
    }

    /// The plaintext port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The TLS port, which requires a client certificate.
    pub fn tls_port(&self) -> u16 {
        self.tls_port
    }

    /// The working directory, which contains `ca.pem`, `client.pem` and `client.key`.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Sends SIGKILL to the node, and waits for it to exit.
    pub fn kill(&self) {
        self.process.lock().take();
    }

    /// Kills the node if it is running, then starts it with the same data and ports.
    pub fn restart(&self) {
        self.kill();
        let mut command = ChildGuard::create_command(self.sbin_directory.join("rabbitmq-server"));
        command.envs(self.build_environment());
        *self.process.lock() = Some(self.directory.spawn_server(&mut command));

        wait_until("RabbitMQ is listening", || {
            let log = self.directory.read_log();
            assert!(!log.contains("BOOT FAILED"), "RabbitMQ failed to start: {log}");
            is_listening(self.port) && is_listening(self.tls_port)
        });
    }

    /// Runs `rabbitmqctl` with `arguments`, and returns its stdout.
    #[track_caller]
    pub fn run_rabbitmqctl(&self, arguments: &[&str]) -> String {
        let mut command = Command::new(self.sbin_directory.join("rabbitmqctl"));
        command.arg("--quiet").args(arguments);
        run_command(command.envs(self.build_environment()).current_dir(self.directory()))
    }

    /// Returns the number of ready messages in `queue`, as reported by a passive declare.
    #[track_caller]
    pub fn count_ready_messages(&self, queue: &str) -> u64 {
        let declare = format!("channel.queue_declare({queue:?}, passive=True)");
        self.run_pika(&format!("print({declare}.method.message_count)")).trim().parse().unwrap()
    }

    /// Runs the Python `script`, and returns its stdout. The script can use the pika objects
    /// `connection` and `channel`, which are connected to this node.
    #[track_caller]
    pub fn run_pika(&self, script: &str) -> String {
        let program = format!(
            "import pika\n\
             connection = pika.BlockingConnection(pika.ConnectionParameters('127.0.0.1', {}))\n\
             channel = connection.channel()\nchannel.confirm_delivery()\n{script}\nconnection.close()",
            self.port
        );
        run_command(Command::new("python3").args(["-c", &program]))
    }
}
