//! Parses a broker URL.
//!
//! Error messages omit the invalid value, because any part of a mistyped URL can be a password.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::Duration;

use lina_core::{Destination, Error, ErrorKind, Result};
use percent_encoding::percent_decode_str;
use url::{Host, Url};

/// The query options that every scheme accepts, formatted for an error message.
const COMMON_OPTIONS: &str = "cacertfile, certfile, keyfile, server_name_indication and heartbeat";
const DEFAULT_HEARTBEAT_SECONDS: u16 = 10;

/// A parsed broker URL.
#[derive(Clone)]
pub struct BrokerUrl {
    /// The normalized URL, with no credentials or options.
    pub normalized: String,
    pub(crate) host: String,
    pub(crate) port: u16,
    /// The path, still percent-encoded and with its leading slash.
    pub path: String,
    /// The user name, and the password if the URL has one.
    pub(crate) credentials: Option<(String, Option<String>)>,
    /// The heartbeat interval to request from the broker.
    pub(crate) heartbeat_interval: Duration,
    /// `None` if the scheme does not use TLS.
    pub(crate) tls: Option<TlsOptions>,
    /// The adapter-specific query options.
    options: HashMap<String, String>,
}

impl fmt::Debug for BrokerUrl {
    /// Omits the credentials and the options.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BrokerUrl").field("normalized", &self.normalized).finish_non_exhaustive()
    }
}

/// The TLS options of a URL. The PEM files are read for each connection, so that renewed
/// certificates take effect without a restart.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct TlsOptions {
    /// The file of CA certificates to trust instead of the system's.
    pub(crate) ca_path: Option<PathBuf>,
    /// The file of the client certificate.
    pub(crate) certificate_path: Option<PathBuf>,
    /// The file of the client's private key. The default is the file of the client certificate.
    pub(crate) key_path: Option<PathBuf>,
    /// The name that the server's certificate must have. The default is the host.
    pub(crate) server_name: Option<String>,
}

/// The URL syntax that one adapter accepts.
#[derive(Debug)]
pub struct UrlSpec {
    /// The scheme without TLS, and its default port.
    pub tcp: (&'static str, u16),
    /// The scheme with TLS, and its default port.
    pub tls: (&'static str, u16),
    /// Whether the URL may have a path.
    pub has_path: bool,
    /// The names of the adapter-specific query options.
    pub options: &'static [&'static str],
}

/// Creates the error for an invalid URL.
pub fn create_invalid_url_error(cause: impl Display) -> Error {
    Error::invalid(format_args!("the broker URL is invalid: {cause}"))
}

/// Percent-decodes one `component` of a URL.
pub fn decode_url_component(component: &str) -> Result<String> {
    match percent_decode_str(component).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(create_invalid_url_error("percent-encoded bytes must be valid UTF-8")),
    }
}

/// The parsed query of a broker URL.
struct QueryOptions {
    tls: TlsOptions,
    heartbeat_seconds: u16,
    adapter_options: HashMap<String, String>,
}

impl QueryOptions {
    fn parse(url: &Url, spec: &UrlSpec) -> Result<Self> {
        let mut tls = TlsOptions::default();
        let mut heartbeat_seconds = DEFAULT_HEARTBEAT_SECONDS;
        let mut adapter_options = HashMap::new();

        for (name, value) in url.query_pairs().into_owned() {
            match name.as_str() {
                "cacertfile" => tls.ca_path = Some(value.into()),
                "certfile" => tls.certificate_path = Some(value.into()),
                "keyfile" => tls.key_path = Some(value.into()),
                "server_name_indication" => tls.server_name = Some(value),
                "heartbeat" => heartbeat_seconds = parse_positive_integer("heartbeat", &value)?,
                other_name if spec.options.contains(&other_name) => {
                    adapter_options.insert(name, value);
                }
                _ => {
                    let adapter_names: String =
                        spec.options.iter().map(|name| format!("{name}, ")).collect();
                    return Err(create_invalid_url_error(format_args!(
                        "unknown option; the options are {adapter_names}{COMMON_OPTIONS}"
                    )));
                }
            }
        }
        Ok(Self { tls, heartbeat_seconds, adapter_options })
    }
}

impl BrokerUrl {
    /// Parses `text` as a URL with the syntax of `spec`.
    pub fn parse(text: &str, spec: &UrlSpec) -> Result<Self> {
        crate::check_credentials(text).map_err(create_invalid_url_error)?;
        let url = Url::parse(text).map_err(create_invalid_url_error)?;

        // Unlike `host`, this keeps the brackets of an IPv6 address.
        let url_host = url.host_str().unwrap_or_default().to_lowercase();
        let host = match url.host() {
            Some(Host::Ipv6(address)) => address.to_string(),
            Some(_) if url_host.contains(',') => {
                return Err(create_invalid_url_error("expected one host, found a host list"));
            }
            Some(_) => url_host.clone(),
            None => return Err(create_invalid_url_error("the host is missing")),
        };
        if !spec.has_path && url.path().len() > 1 {
            return Err(create_invalid_url_error("this scheme does not accept a path"));
        }

        let (tls_scheme, default_tls_port) = spec.tls;
        let (_, default_tcp_port) = spec.tcp;
        let is_tls = url.scheme() == tls_scheme;
        let port = url.port().unwrap_or(if is_tls { default_tls_port } else { default_tcp_port });

        let credentials = match (url.username(), url.password()) {
            ("", None) => None,
            (user, password) => {
                Some((decode_url_component(user)?, password.map(decode_url_component).transpose()?))
            }
        };

        let query = QueryOptions::parse(&url, spec)?;
        if !is_tls && query.tls != TlsOptions::default() {
            return Err(create_invalid_url_error(format_args!(
                "TLS options require the scheme {tls_scheme}://"
            )));
        }
        if query.tls.key_path.is_some() && query.tls.certificate_path.is_none() {
            return Err(create_invalid_url_error("keyfile requires certfile"));
        }

        Ok(Self {
            normalized: format!("{}://{url_host}:{port}", url.scheme()),
            host,
            port,
            path: url.path().to_owned(),
            credentials,
            heartbeat_interval: Duration::from_secs(query.heartbeat_seconds.into()),
            tls: is_tls.then_some(query.tls),
            options: query.adapter_options,
        })
    }

    /// Returns the value of an adapter-specific query option.
    pub(crate) fn get_option(&self, option_name: &str) -> Option<&str> {
        self.options.get(option_name).map(String::as_str)
    }

    /// Returns a copy of this URL in which `option_name` is set to `value`.
    pub(crate) fn with_option(&self, option_name: &str, value: &str) -> Self {
        let mut url = self.clone();
        url.options.insert(option_name.into(), value.into());
        url
    }

    /// Returns the value of an option that must be an integer from 1 to 65535.
    pub(crate) fn parse_count_option(&self, option_name: &str) -> Result<Option<u16>> {
        self.get_option(option_name)
            .map(|value| parse_positive_integer(option_name, value))
            .transpose()
    }

    /// Returns the value of an option that must be valid as part of a destination name.
    pub(crate) fn parse_name_option(&self, option_name: &str) -> Result<Option<&str>> {
        let Some(value) = self.get_option(option_name) else { return Ok(None) };
        if !Destination::Queue(value.into()).has_portable_name() || value.contains(':') {
            return Err(create_invalid_url_error(format_args!(
                "{option_name} must contain only letters, digits, '.', '_' and '-'"
            )));
        }
        Ok(Some(value))
    }

    /// Returns the user name and the password, if the URL has credentials. A missing password is
    /// returned as an empty string.
    pub fn user_and_password(&self) -> Option<(&str, &str)> {
        let (user, password) = self.credentials.as_ref()?;
        Some((user, password.as_deref().unwrap_or_default()))
    }

    /// Creates an error whose message starts with the normalized URL.
    pub fn create_error(&self, kind: ErrorKind, cause: impl Display) -> Error {
        Error::new(kind, format_args!("{}: {cause}", self.normalized))
    }
}

fn parse_positive_integer(option_name: &str, value: &str) -> Result<u16> {
    match value.parse() {
        Ok(number) if number > 0 => Ok(number),
        _ => Err(create_invalid_url_error(format_args!(
            "{option_name} must be an integer from 1 to 65535"
        ))),
    }
}
