//! Runs PostgreSQL and MariaDB servers, and their command-line clients.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::process::{ChildGuard, TempDirectory, get_required_env, run_command};
use crate::{find_free_port, is_listening, wait_until};

/// The password of the user `lina`, which has all privileges.
pub(crate) static PASSWORD: LazyLock<String> =
    LazyLock::new(|| format!("hunter2{:032x}", rand::random::<u128>()));
/// The user and group id of `nobody`.
const NOBODY_ID: u32 = 65534;
/// PostgreSQL is spawned again if it is not listening after this time.
const POSTGRES_START_TIMEOUT: Duration = Duration::from_secs(2);

/// The product that a [`SqlServer`] runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    /// PostgreSQL. `LINA_POSTGRES` is the `bin` directory of the installation.
    Postgres,
    /// MariaDB. `LINA_MARIADB` is the prefix of the installation.
    MariaDb,
}

/// A database server process with its default durability settings.
pub struct SqlServer {
    process: Mutex<Option<ChildGuard>>,
    directory: TempDirectory,
    installation_directory: PathBuf,
    pub(crate) engine: Engine,
    pub(crate) port: u16,
}

impl SqlServer {
    /// Returns the process-wide server of `engine`. Callers must not kill or restart it.
    pub fn shared(engine: Engine) -> Arc<Self> {
        static POSTGRES: LazyLock<Arc<SqlServer>> =
            LazyLock::new(|| SqlServer::start(Engine::Postgres));
        static MARIADB: LazyLock<Arc<SqlServer>> =
            LazyLock::new(|| SqlServer::start(Engine::MariaDb));
        match engine {
            Engine::Postgres => POSTGRES.clone(),
            Engine::MariaDb => MARIADB.clone(),
        }
    }

    /// Starts a dedicated server.
    pub fn start(engine: Engine) -> Arc<Self> {
        let installation_directory = get_required_env(match engine {
            Engine::Postgres => "LINA_POSTGRES",
            Engine::MariaDb => "LINA_MARIADB",
        });
        let server = Self {
            process: Mutex::new(None),
            directory: TempDirectory::new(),
            installation_directory: installation_directory.into(),
            engine,
            port: find_free_port(),
        };
        server.initialize_directory();
        server.restart();
        Arc::new(server)
    }

    fn initialize_directory(&self) {
        let directory = self.directory.path();
        fs::set_permissions(directory, fs::Permissions::from_mode(0o700)).unwrap();
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(directory, Some(NOBODY_ID), None).unwrap();
        }

        let argv = match self.engine {
            Engine::Postgres => {
                fs::write(directory.join("password"), &*PASSWORD).unwrap();
                let options = "-D data -U lina --pwfile password -A scram-sha-256 -E UTF8 --locale C --no-sync";
                self.build_unprivileged_argv("initdb", options)
            }
            Engine::MariaDb => {
                let grant =
                    format!("GRANT ALL ON *.* TO lina@'127.0.0.1' IDENTIFIED BY '{}';", *PASSWORD);
                fs::write(directory.join("init.sql"), grant).unwrap();
                let options = format!(
                    "--no-defaults --datadir={}/data --skip-test-db --skip-name-resolve",
                    directory.display()
                );
                self.build_unprivileged_argv("bin/mariadb-install-db", &options)
            }
        };

        // At start-up, MariaDB deletes all temporary tables in TMPDIR, including other servers'.
        let mut command = Command::new(&argv[0]);
        run_command(command.args(&argv[1..]).current_dir(directory).env("TMPDIR", directory));
    }

    /// Returns the command line that runs `program` from the installation. Neither server runs as
    /// root, so the command switches to `nobody` if the current user is root.
    fn build_unprivileged_argv(&self, program: &str, options: &str) -> Vec<String> {
        let mut argv = Vec::new();
        if rustix::process::geteuid().is_root() {
            argv.extend([
                "setpriv".into(),
                format!("--reuid={NOBODY_ID}"),
                format!("--regid={NOBODY_ID}"),
                "--clear-groups".into(),
            ]);
        }
        argv.push(self.installation_directory.join(program).display().to_string());
        argv.extend(options.split_whitespace().map(String::from));
        argv
    }

    /// Sends SIGKILL to the server, and waits for it to exit.
    pub fn kill(&self) {
        self.process.lock().take();
    }

    /// Kills the server if it is running, then starts it with the same data and port.
    pub fn restart(&self) {
        self.respawn_process();
        let mut spawn_time = Instant::now();
        wait_until("the database accepts queries", || {
            // PostgreSQL exits at start-up while child processes of the killed server still exist.
            if self.engine == Engine::Postgres
                && spawn_time.elapsed() > POSTGRES_START_TIMEOUT
                && !is_listening(self.port)
            {
                self.respawn_process();
                spawn_time = Instant::now();
            }
            let result = self.create_client_command(None, "SELECT 1").output();
            result.is_ok_and(|output| output.status.success())
        });
    }

    fn respawn_process(&self) {
        self.kill();
        let directory = self.directory.path().display();
        let port = self.port;
        let argv = match self.engine {
            Engine::Postgres => self.build_unprivileged_argv(
                "postgres",
                &format!(
                    "-D data -h 127.0.0.1 -p {port} -k {directory} \
                     -c max_connections=300 -c max_prepared_transactions=20"
                ),
            ),
            Engine::MariaDb => self.build_unprivileged_argv(
                "sbin/mariadbd",
                &format!(
                    "--no-defaults --datadir={directory}/data --bind-address=127.0.0.1 --port={port} \
                     --tmpdir={directory} --socket={directory}/socket --pid-file={directory}/pid \
                     --init-file={directory}/init.sql \
                     --skip-name-resolve --character-set-server=utf8mb4 --max-connections=300"
                ),
            ),
        };

        let mut command = ChildGuard::create_command(&argv[0]);
        *self.process.lock() = Some(self.directory.spawn_server(command.args(&argv[1..])));
    }

    /// Creates a command that runs `sql` in the server's native client. The client prints one line
    /// per row, with tab-separated columns.
    pub(crate) fn create_client_command(&self, database: Option<&str>, sql: &str) -> Command {
        let port = self.port.to_string();
        match self.engine {
            Engine::Postgres => {
                let mut client = Command::new(self.installation_directory.join("psql"));
                client
                    .args(["-XAtq", "-F", "\t"])
                    .args(["-h", "127.0.0.1", "-p", &port, "-U", "lina", "-c", sql])
                    .arg(database.unwrap_or("postgres"))
                    .env("PGPASSWORD", &*PASSWORD)
                    .env("PGCLIENTENCODING", "UTF8");
                client
            }
            Engine::MariaDb => {
                let mut client = Command::new(self.installation_directory.join("bin/mariadb"));
                client
                    .args(["--no-defaults", "--default-character-set=utf8mb4", "-BNr"])
                    .args(["-h", "127.0.0.1", "-P", &port, "-u", "lina", "-e", sql])
                    .args(database)
                    .env("MYSQL_PWD", &*PASSWORD);
                client
            }
        }
    }
}
