//! Settings that may contain a password, and can be read from an environment variable or a file.

use std::fmt;
use std::path::{Path, PathBuf};

use lina_core::{Error, Result};
use serde::Deserialize;

/// A secret value, or its location. It is read only when needed, because programs with different
/// permissions can share one config file.
#[derive(Clone, Deserialize, PartialEq)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected a quoted string, { env = \"NAME\" } or { file = \"PATH\" }")]
pub(crate) enum Secret {
    Text(String),
    Variable { env: String },
    File { file: PathBuf },
}

impl Secret {
    /// Returns the value. A relative file path is resolved against `base_directory`.
    pub(crate) fn read_value(&self, base_directory: &Path) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::Variable { env } => read_variable(env),
            Self::File { file } => read_file(&base_directory.join(file)),
        }
    }
}

impl fmt::Debug for Secret {
    // Even `env` is omitted, since it may have been set to the secret by mistake.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<redacted>")
    }
}

fn read_variable(name: &str) -> Result<String> {
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(Error::invalid(
            "invalid env setting: expected the name of a variable, not its value",
        ));
    }
    let source = format!("the variable {name}");
    // `VarError` is discarded because it quotes a value that is not UTF-8.
    let text = std::env::var(name)
        .map_err(|_| create_read_error(&source, "it is not set, or is not valid UTF-8"))?;
    trim_secret(&text, &source)
}

fn read_file(path: &Path) -> Result<String> {
    let source = path.display().to_string();
    let text = std::fs::read_to_string(path).map_err(|error| create_read_error(&source, error))?;
    trim_secret(&text, &source)
}

/// Removes a byte order mark and surrounding line breaks. Fails if the result is empty.
fn trim_secret(text: &str, source: &str) -> Result<String> {
    match text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']) {
        "" => Err(create_read_error(source, "it is empty")),
        secret => Ok(secret.into()),
    }
}

fn create_read_error(source: &str, cause: impl fmt::Display) -> Error {
    Error::invalid(format_args!("cannot read a secret from {source}: {cause}"))
}

/// The URLs of one node: the primary, then its backups.
#[derive(Default, Deserialize, PartialEq)]
#[serde(from = "OneOrMany")]
pub(crate) struct NodeUrls(pub(crate) Vec<Secret>);

impl NodeUrls {
    pub(crate) fn read_values(&self, base_directory: &Path) -> Result<Vec<String>> {
        self.0.iter().map(|url| url.read_value(base_directory)).collect()
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
#[serde(
    expecting = "expected a quoted URL, { env = \"NAME\" }, { file = \"PATH\" } or an array of these"
)]
enum OneOrMany {
    Many(Vec<Secret>),
    One(Secret),
}

impl From<OneOrMany> for NodeUrls {
    fn from(urls: OneOrMany) -> Self {
        match urls {
            OneOrMany::Many(urls) => Self(urls),
            OneOrMany::One(url) => Self(vec![url]),
        }
    }
}
