//! `lina agent`: resolves the agent's settings, opens its targets and starts it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;
use lina::config::ConfigFile;

use super::Exit;
use crate::agent::{self, Settings, TlsPaths};
use crate::global_args::GlobalArgs;
use crate::value_parsers::parse_duration;

const MIN_TOKEN_CHARS: usize = 16;
const DEFAULT_LISTEN_ADDRESS: &str = "127.0.0.1:5462";
const DEFAULT_MAX_CONNECTIONS: usize = 1024;
const DEFAULT_CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// The client timeout and the grace period are clamped to this duration.
const MAX_TIMEOUT: Duration = Duration::from_hours(24);

#[derive(Args)]
#[command(after_help = "The bearer token is read from LINA_AGENT_TOKEN, or from the [agent] \
    table of the config file.")]
pub struct AgentArgs {
    /// HOST:PORT or unix:PATH to listen on; a non-loopback host requires a token [default:
    /// 127.0.0.1:5462]
    #[arg(long, env = "LINA_LISTEN", value_name = "ADDRESS")]
    listen: Option<String>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, value_name = "FILE")]
    tls_certificate: Option<PathBuf>,
    /// PEM private key for --tls-certificate
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Grace period after SIGTERM to acknowledge received messages, finish requests and forward spooled messages
    /// [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    grace: Option<Duration>,
}

pub async fn run_subcommand(global: GlobalArgs, args: AgentArgs) -> Result<Exit> {
    let config_file = global.config.as_ref().map(ConfigFile::read).transpose()?.unwrap_or_default();
    let settings = resolve_settings(args, &config_file)?;

    // Install the recorder first: a metric that is registered before it records nothing.
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    let mut clients = vec![global.create_builder().open().await?];
    for name in config_file.target_names() {
        if name != clients[0].target() {
            clients.push(global.create_builder_without_broker().target(name).open().await?);
        }
    }

    agent::run_agent(clients, settings, metrics).await?;
    Ok(Exit::Success)
}

/// Takes each setting from `args`, else from `config_file`, else from its default.
fn resolve_settings(args: AgentArgs, config_file: &ConfigFile) -> Result<Settings> {
    let configured = config_file.agent().clone();
    let token = resolve_token(config_file)?;

    let certificate_path = args.tls_certificate.or(configured.tls_certificate);
    let key_path = args.tls_key.or(configured.tls_key);
    let tls = match (certificate_path, key_path) {
        (None, None) => None,
        (Some(certificate), Some(key)) => Some(TlsPaths { certificate, key }),
        _ => bail!("TLS requires both --tls-certificate and --tls-key"),
    };

    let client_timeout = configured.client_timeout.unwrap_or(DEFAULT_CLIENT_TIMEOUT);
    ensure!(!client_timeout.is_zero(), "client_timeout must be greater than zero");
    let grace_period = args.grace.or(configured.grace).unwrap_or(DEFAULT_GRACE_PERIOD);

    Ok(Settings {
        listen_address: args
            .listen
            .or(configured.listen)
            .unwrap_or_else(|| DEFAULT_LISTEN_ADDRESS.into()),
        token,
        tls,
        max_connections: configured
            .max_connections
            .map_or(DEFAULT_MAX_CONNECTIONS, |count| count.get().into()),
        client_timeout: client_timeout.min(MAX_TIMEOUT),
        grace_period: grace_period.min(MAX_TIMEOUT),
    })
}

fn resolve_token(config_file: &ConfigFile) -> Result<Option<String>> {
    let token = match std::env::var("LINA_AGENT_TOKEN") {
        Ok(token) if !token.is_empty() => Some(token),
        _ => config_file.read_agent_token()?,
    };
    if let Some(token) = &token {
        ensure!(
            token.len() >= MIN_TOKEN_CHARS && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "invalid token: expected at least {MIN_TOKEN_CHARS} characters, all visible ASCII; generate one with `openssl rand -hex 16`"
        );
    }
    Ok(token)
}
