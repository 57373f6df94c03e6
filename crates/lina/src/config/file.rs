//! Reads a config file, and resolves the relative paths in it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use lina_core::{Error, Result};

use super::blob_store::parse_blob_directory;
use super::diagnostics::convert_toml_error;
use super::{AgentSettings, Config, NodeUrls, RingConfig, Secret};

/// A parsed config file, for a program that opens a [`Lina`](crate::Lina) for each target.
///
/// ```
/// # #[tokio::main] async fn main() -> lina::Result<()> {
/// # let directory = tempfile::tempdir().unwrap();
/// # let path = directory.path().join("lina.toml");
/// # std::fs::write(&path, "targets.test.broker = 'memory:'").unwrap();
/// let file = lina::config::ConfigFile::read(&path)?;
/// for target in file.target_names() {
///     let lina = lina::Lina::builder().config_file(&path).target(target).open().await?;
///     assert_eq!(lina.target(), target);
/// }
/// # Ok(()) }
/// ```
#[derive(Default)]
pub struct ConfigFile(Config);

impl ConfigFile {
    /// Reads and validates the file at `path`. Secrets in environment variables or other files are
    /// not read.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Config::read_file(path.as_ref()).map(Self)
    }

    /// Returns the names of the `[targets.NAME]` tables, for
    /// [`Builder::target`](crate::Builder::target).
    pub fn target_names(&self) -> impl Iterator<Item = &str> {
        self.0.targets.keys().map(String::as_str)
    }

    /// Returns the `[agent]` table.
    pub fn agent(&self) -> &AgentSettings {
        &self.0.agent
    }

    /// Reads `agent.token`, which may refer to an environment variable or a file.
    pub fn read_agent_token(&self) -> Result<Option<String>> {
        let token = self.0.agent.token.as_ref();
        token.map(|token| token.read_value(&self.0.base_directory)).transpose()
    }
}

impl fmt::Debug for ConfigFile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ConfigFile")
            .field("targets", &self.0.targets.keys())
            .field("agent", &self.0.agent)
            .finish_non_exhaustive()
    }
}

impl Config {
    pub(crate) fn read_file(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|error| {
            Error::invalid(format_args!("cannot read {}: {error}", path.display()))
        })?;
        let mut config: Self = toml::from_str(&text)
            .map_err(|error| convert_toml_error(&text, &error).context(path.display()))?;
        config.resolve_paths(path.parent().unwrap_or(path));
        Ok(config)
    }

    /// Resolves relative paths against `base_directory`, including those in URLs.
    fn resolve_paths(&mut self, base_directory: &Path) {
        self.base_directory = base_directory.into();

        let paths =
            [&mut self.data_directory, &mut self.agent.tls_certificate, &mut self.agent.tls_key];
        for path in paths.into_iter().flatten() {
            *path = base_directory.join(&path);
        }
        if let Some(directory) = self.blob_store.as_deref().and_then(parse_blob_directory) {
            self.blob_store = Some(format!("file:{}", base_directory.join(directory).display()));
        }
        if let Some(address) = &mut self.agent.listen {
            resolve_url_path(address, base_directory);
        }

        resolve_node_paths(&mut self.broker, &mut self.rings, base_directory);
        for target in self.targets.values_mut() {
            resolve_node_paths(&mut target.broker, &mut target.rings, base_directory);
        }
    }
}

/// Resolves the paths in URLs that are written in the file. URLs that are read from an environment
/// variable or another file are not changed.
fn resolve_node_paths(
    broker: &mut NodeUrls,
    rings: &mut BTreeMap<String, RingConfig>,
    base_directory: &Path,
) {
    let ring_nodes =
        rings.values_mut().flat_map(|ring| ring.nodes.iter_mut().chain(&mut ring.removed));
    for url in ring_nodes.chain([broker]).flat_map(|urls| &mut urls.0) {
        if let Secret::Text(url) = url {
            resolve_url_path(url, base_directory);
        }
    }
}

/// Resolves the path of a `file:` or `unix:` URL. Other URLs are not changed.
fn resolve_url_path(url: &mut String, base_directory: &Path) {
    if let Some((scheme @ ("file" | "unix"), path)) = url.split_once(':') {
        let path = base_directory.join(path.strip_prefix("//").unwrap_or(path));
        *url = format!("{scheme}:{}", path.display());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_omits_secrets() {
        let text = "agent.token = 'hunter2'\n\
                    targets.main = { broker = 'amqp://ann:hunter2@host', logins.a = 'hunter2' }";
        let output = format!("{:?}", ConfigFile(toml::from_str(text).unwrap()));
        assert!(output.contains("main") && !output.contains("hunter2"), "{output}");
    }
}
