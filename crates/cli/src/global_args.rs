//! The options that every subcommand accepts, and the client builder that they configure.

use std::path::PathBuf;

use clap::Args;
use lina::{Builder, Lina};

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
pub struct GlobalArgs {
    /// Directory for spools (on-disk logs of unconfirmed messages) and the embedded queue
    /// [default: lina in the user's data directory]
    #[arg(long, global = true, env = "LINA_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// URL of the broker, or of the etcd that stores the rings (sets of brokers that queues are
    /// sharded across); repeat to add backups [default: the embedded queue]
    #[arg(long, global = true, env = "LINA_BROKER", hide_env_values = true, value_name = "URL")]
    broker: Vec<String>,
    /// Use a target (a named broker in the config file) instead of --broker
    #[arg(long, global = true, env = "LINA_TARGET", value_name = "NAME")]
    target: Option<String>,
    /// Directory or s3://BUCKET/PREFIX that stores the bodies that are too large for the broker
    #[arg(
        long,
        global = true,
        env = "LINA_BLOB_STORE",
        hide_env_values = true,
        value_name = "LOCATION"
    )]
    blob_store: Option<String>,
    /// TOML config file
    #[arg(long, global = true, env = "LINA_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl GlobalArgs {
    /// Makes `--broker` override `LINA_TARGET`, and `--target` override `LINA_BROKER`.
    pub fn resolve_broker_and_target(&mut self) {
        let broker_urls = collect_broker_flags();
        let is_target_from_environment = self.target == std::env::var("LINA_TARGET").ok();
        if !broker_urls.is_empty() {
            self.broker = broker_urls;
            if is_target_from_environment {
                self.target = None;
            }
        } else if !is_target_from_environment {
            self.broker.clear();
        }
    }

    /// Returns a builder with every global option applied. An empty value counts as unset.
    pub fn create_builder(&self) -> Builder {
        let mut builder = self.create_builder_without_broker();
        for url in self.broker.iter().filter(|url| !url.is_empty()) {
            builder = builder.broker(url);
        }
        if let Some(target) = &self.target
            && !target.is_empty()
        {
            builder = builder.target(target);
        }
        // There is no flag for the credentials, because other users can read a command line.
        if let Ok(credentials) = std::env::var("LINA_LOGIN")
            && !credentials.is_empty()
        {
            builder = builder.credentials(None, credentials);
        }
        builder
    }

    /// Like [`create_builder`](Self::create_builder), but with no broker, target or credentials.
    pub fn create_builder_without_broker(&self) -> Builder {
        let mut builder = Lina::builder();
        if let Some(data_directory) = &self.data {
            builder = builder.data(data_directory);
        }
        if let Some(blob_store) = &self.blob_store
            && !blob_store.is_empty()
        {
            builder = builder.blob_store(blob_store);
        }
        if let Some(config_path) = &self.config {
            builder = builder.config_file(config_path);
        }
        builder
    }
}

/// Returns the value of every `--broker` flag. If the flag occurs both before and after the
/// subcommand, clap keeps only the values after it.
fn collect_broker_flags() -> Vec<String> {
    let mut arguments = std::env::args_os()
        .map(|argument| argument.to_string_lossy().into_owned())
        .take_while(|argument| argument != "--");
    let mut urls = Vec::new();
    while let Some(argument) = arguments.next() {
        if argument == "--broker" {
            urls.extend(arguments.next());
        } else if let Some(url) = argument.strip_prefix("--broker=") {
            urls.push(url.into());
        }
    }
    urls
}
