//! Runs ActiveMQ, Artemis, HornetQ, Kafka and NATS servers, and their native clients.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::process::{ChildGuard, TempDirectory, get_required_env, run_command};
use crate::{find_free_port, wait_until, write_certificates};

/// JVM options that shorten start-up and reduce CPU use.
const TEST_JAVA_OPTIONS: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx2g";
const URL_CREDENTIALS: &str = "admin:hunter%3A2";

/// The product that a [`Broker`] runs. RabbitMQ has a separate type.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Kind {
    ActiveMq,
    Artemis,
    HornetQ,
    Kafka,
    Nats,
}

impl Kind {
    /// All variants.
    pub const ALL: [Self; 5] =
        [Self::ActiveMq, Self::Artemis, Self::HornetQ, Self::Kafka, Self::Nats];

    /// The URL scheme.
    pub fn scheme(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Returns the path of the executable for NATS, and the Java class path for other brokers.
    fn get_installation_path(self) -> String {
        get_required_env(&format!("LINA_{}", self.scheme().to_uppercase()))
    }
}

#[derive(Clone, Copy)]
struct BrokerPorts {
    plain: u16,
    tls: u16,
    /// The port for JMS, the Kafka controller or NATS cluster routes.
    auxiliary: u16,
}

/// A broker process. Its users are `admin`, and `user`, which has no management permission.
pub struct Broker {
    kind: Kind,
    process: Mutex<Option<ChildGuard>>,
    directory: TempDirectory,
    ports: BrokerPorts,
    java_options: &'static str,
    /// Extra server arguments for a member of a failover pair: its role, the JMS port of the other
    /// member, and the directory of the shared store. Empty for a standalone broker.
    failover_arguments: String,
}

impl Broker {
    /// Returns the process-wide broker of `kind`. Callers must not kill or restart it.
    pub fn shared(kind: Kind) -> &'static Self {
        static SHARED: [OnceLock<Broker>; 5] = [const { OnceLock::new() }; 5];
        SHARED[kind as usize].get_or_init(|| Self::start(kind))
    }

    /// Starts a dedicated broker.
    pub fn start(kind: Kind) -> Self {
        Self::start_with_java_options(kind, TEST_JAVA_OPTIONS)
    }

    /// Starts a dedicated broker with `java_options` instead of the default JVM options.
    pub fn start_with_java_options(kind: Kind, java_options: &'static str) -> Self {
        let broker = Self::create_stopped(kind, java_options);
        broker.restart();
        broker
    }

    /// Starts an Artemis or HornetQ primary and its backup, with a shared store and failback.
    pub fn start_failover_pair(kind: Kind) -> [Self; 2] {
        let mut primary = Self::create_stopped(kind, TEST_JAVA_OPTIONS);
        let mut backup = Self::create_stopped(kind, TEST_JAVA_OPTIONS);
        let store = primary.directory().join("data");
        primary.failover_arguments = format!("primary {} {}", backup.jms_port(), store.display());
        backup.failover_arguments = format!("backup {} {}", primary.jms_port(), store.display());

        primary.restart();
        backup.restart();
        [primary, backup]
    }

    /// Starts a NATS server with `jetstream_settings` added to its `jetstream` block.
    pub fn start_with_jetstream_settings(jetstream_settings: &str) -> Self {
        let broker = Self::create_stopped(Kind::Nats, TEST_JAVA_OPTIONS);
        let config = format_nats_config(broker.port())
            .replace("jetstream {", &format!("jetstream {{ {jetstream_settings},"));
        broker.write_config(&config);
        broker.restart();
        broker
    }

    /// Starts a cluster of three NATS servers. Each server's name is `n` followed by its port.
    pub fn start_nats_cluster() -> [Self; 3] {
        let servers = std::array::from_fn(|_| Self::create_stopped(Kind::Nats, TEST_JAVA_OPTIONS));
        let routes =
            servers.each_ref().map(|server| format!("nats://127.0.0.1:{}", server.ports.auxiliary));
        for server in &servers {
            let BrokerPorts { plain: port, auxiliary: route_port, .. } = server.ports;
            let base_config = format_nats_config(port);
            let cluster_config = format!(
                r#"cluster {{ name: testbed, listen: "127.0.0.1:{route_port}", routes: {routes:?} }}"#
            );
            server.write_config(&format!("{base_config}\nserver_name: n{port}\n{cluster_config}"));
        }

        for server in &servers {
            server.restart();
        }
        servers
    }

    /// Allocates the ports and initializes the directory, but starts no server.
    fn create_stopped(kind: Kind, java_options: &'static str) -> Self {
        let broker = Self {
            kind,
            process: Mutex::new(None),
            directory: TempDirectory::new(),
            ports: BrokerPorts {
                plain: find_free_port(),
                tls: find_free_port(),
                auxiliary: find_free_port(),
            },
            java_options,
            failover_arguments: String::new(),
        };
        write_certificates(broker.directory());

        match kind {
            Kind::Nats => broker.write_config(&format_nats_config(broker.port())),
            Kind::Kafka => {
                broker.write_config(&format_kafka_config(broker.ports));
                let arguments =
                    "kafka.tools.StorageTool format -c config -t bGluYS10ZXN0YmVkLWlkcw";
                let mut storage_tool =
                    broker.configure_java(Command::new("java"), TEST_JAVA_OPTIONS);
                run_command(storage_tool.args(arguments.split(' ')));
            }
            Kind::ActiveMq | Kind::Artemis | Kind::HornetQ => {}
        }
        broker
    }

    fn write_config(&self, config: &str) {
        fs::write(self.directory().join("config"), config).unwrap();
    }

    /// Adds `options`, the log levels, the class path and the working directory to `java`.
    fn configure_java(&self, mut java: Command, options: &str) -> Command {
        java.args(options.split(' ')).args(["-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8"]);
        // At the default level, Artemis logs every message.
        let log_levels = ["defaultLogLevel=warn", "log.kafka.server.KafkaRaftServer=info"];
        java.args(log_levels.map(|level| format!("-Dorg.slf4j.simpleLogger.{level}")));
        java.args(["-cp", &self.kind.get_installation_path()]).current_dir(self.directory());
        java
    }

    /// The URL of the plaintext port, with credentials if that port requires them.
    pub fn url(&self) -> String {
        self.url_with_port(self.ports.plain)
    }

    /// The plaintext URL with a different `port`, such as a proxy's.
    pub fn url_with_port(&self, port: u16) -> String {
        match self.kind {
            Kind::Kafka => format!("kafka://127.0.0.1:{port}"),
            kind => format!("{}://{URL_CREDENTIALS}@127.0.0.1:{port}", kind.scheme()),
        }
    }

    /// The TLS URL, with credentials. The caller must add the CA certificate, which is `ca.pem` in
    /// the working directory.
    pub fn tls_url(&self) -> String {
        match self.kind {
            Kind::Nats => format!("tls://{URL_CREDENTIALS}@localhost:{}", self.ports.plain),
            kind => format!("{}s://{URL_CREDENTIALS}@localhost:{}", kind.scheme(), self.ports.tls),
        }
    }

    /// The plaintext port.
    pub fn port(&self) -> u16 {
        self.ports.plain
    }

    /// The JMS port. On HornetQ, this port also serves STOMP with the default settings.
    pub fn jms_port(&self) -> u16 {
        self.ports.auxiliary
    }

    /// The broker's working directory.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Sends SIGKILL to the broker, and waits for it to exit.
    pub fn kill(&self) {
        self.process.lock().take();
    }

    /// Kills the broker if it is running, then starts it with the same data and ports.
    pub fn restart(&self) {
        self.kill();
        self.directory.remove_log();
        *self.process.lock() = Some(self.directory.spawn_server(&mut self.create_server_command()));

        let ready_message = match self.kind {
            Kind::Nats => "Server is ready",
            Kind::Kafka => "Kafka Server started",
            Kind::ActiveMq | Kind::Artemis | Kind::HornetQ => "testbed is ready",
        };
        wait_until("the broker has started", || {
            let log = self.directory.read_log();
            assert!(!log.contains("Exception in thread \"main\""), "broker failed to start: {log}");
            log.contains(ready_message)
        });
    }

    fn create_server_command(&self) -> Command {
        let mut command = match self.kind {
            Kind::Nats => ChildGuard::create_command(self.kind.get_installation_path()),
            _ => self.configure_java(ChildGuard::create_command("java"), self.java_options),
        };
        let arguments = match self.kind {
            Kind::Nats => "-c config".into(),
            Kind::Kafka => "kafka.Kafka config".into(),
            kind => {
                let BrokerPorts { plain, tls, auxiliary: jms } = self.ports;
                format!("{kind:?}Server {plain} {tls} {jms} {}", self.failover_arguments)
            }
        };
        command.args(arguments.split_whitespace());
        command
    }

    /// Runs `subcommand` of the broker's native Java client, and returns its stdout. `JmsPeer` and
    /// `KafkaPeer` in `crates/testbed/java` define the subcommands and the meaning of `count`.
    #[track_caller]
    pub fn run_java_client(&self, subcommand: &str, queue: &str, count: u64) -> String {
        let (main_class, port) = match self.kind {
            Kind::Kafka => ("KafkaPeer", self.port()),
            _ => ("JmsPeer", self.jms_port()),
        };
        let mut java = self.configure_java(Command::new("java"), self.java_options);
        java.args([main_class, &self.kind.scheme(), &port.to_string()]);
        run_command(java.args([subcommand, queue, &count.to_string()]))
    }

    /// Runs the Python `script` in an async function, and returns its stdout. The script can use the
    /// nats-py objects `client` and `js`, which are connected to this server.
    #[track_caller]
    pub fn run_nats_py(&self, script: &str) -> String {
        let body: String = script.lines().map(|line| format!("    {}\n", line.trim())).collect();
        let program = format!(
            "import asyncio, nats\nasync def main():\n    \
             client = await nats.connect('127.0.0.1:{}', user='admin', password='hunter:2')\n    \
             js = client.jetstream(timeout=60)\n{body}    await client.close()\nasyncio.run(main())",
            self.port()
        );
        run_command(Command::new("python3").args(["-c", &program]))
    }
}

fn format_nats_config(port: u16) -> String {
    format!(
        r#"listen: "127.0.0.1:{port}"
           jetstream {{ store_dir: "data" }}
           allow_non_tls: true
           tls {{ cert_file: "server.pem", key_file: "server.key" }}
           authorization {{ users: [{{ user: admin, password: "hunter:2" }}, {{ user: user, password: "hunter:2" }}] }}"#
    )
}

fn format_kafka_config(ports: BrokerPorts) -> String {
    let BrokerPorts { plain, tls, auxiliary: controller } = ports;
    let jaas_config = r#"org.apache.kafka.common.security.plain.PlainLoginModule required user_admin="hunter:2";"#;
    format!(
        "process.roles=broker,controller
         node.id=1
         controller.quorum.voters=1@127.0.0.1:{controller}
         controller.listener.names=CONTROLLER
         listeners=PLAINTEXT://127.0.0.1:{plain},SASL_SSL://127.0.0.1:{tls},CONTROLLER://127.0.0.1:{controller}
         advertised.listeners=PLAINTEXT://127.0.0.1:{plain},SASL_SSL://localhost:{tls}
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
         sasl.enabled.mechanisms=PLAIN
         listener.name.sasl_ssl.plain.sasl.jaas.config={jaas_config}
         ssl.keystore.location=server.p12
         ssl.keystore.password=testbed
         ssl.keystore.type=PKCS12
         log.dirs=data
         offsets.topic.replication.factor=1
         offsets.topic.num.partitions=1
         group.initial.rebalance.delay.ms=0
         group.min.session.timeout.ms=1000
         broker.session.timeout.ms=6000"
    )
}

/// Generates one module per broker, with one ignored test per case. Each case is an async function
/// that takes the [`Kind`].
#[macro_export]
macro_rules! on_brokers {
    ($($module:ident: $kind:ident),+ => $cases:tt) => {
        $($crate::on_brokers!(@module $module $kind $cases);)+
    };
    (@module $module:ident $kind:ident [$($case:ident),+ $(,)?]) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = "needs a broker"]
            async fn $case() {
                super::$case($crate::Kind::$kind).await;
            }
        )+}
    };
}
