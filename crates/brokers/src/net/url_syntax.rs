//! Adapter-independent URL syntax: credentials, host lists and the schemes of other clients.
//!
//! Error messages quote only known schemes, because any other part of a URL can be a password.

use lina_core::{Error, ErrorKind, Result};

use crate::registry;

/// The schemes of other clients, each group with a description of the URL to use instead.
const FOREIGN_SCHEMES: [(&[&str], &str); 10] = [
    (
        &["rabbitmq", "rabbit", "pyamqp", "librabbitmq", "amqp091"],
        "amqp://USER:PASSWORD@HOST:5672/VHOST, or amqps:// with TLS",
    ),
    (
        &["rabbitmqs", "pyamqps", "amqp+ssl", "amqp+tls"],
        "amqps://USER:PASSWORD@HOST:5671/VHOST for RabbitMQ, or artemiss://HOST:5671 for Artemis",
    ),
    (
        &["failover", "static", "masterslave"],
        "a host list: activemq://HOST1:61613,HOST2:61613 with the STOMP ports, or \
         artemis://HOST1:5672,HOST2:5672",
    ),
    (
        &["tcp", "nio", "auto", "openwire", "stomp", "stomp+nio", "jnp", "remote", "vm"],
        "activemq://HOST:61613 or hornetq://HOST:61613 with the STOMP port, or artemis://HOST:5672",
    ),
    (
        &["ssl", "nio+ssl", "auto+ssl", "stomps", "stomp+ssl", "stomp+tls", "stomp+nio+ssl"],
        "activemqs://HOST:61612 or hornetqs://HOST:61612 with the STOMP port, or \
         artemiss://HOST:5671; on Kafka, kafkas://HOST:9093",
    ),
    (
        &["plaintext", "sasl_plaintext", "sasl_ssl", "kafka+ssl", "confluentkafka", "redpanda"],
        "kafka://HOST:9092, or kafkas://HOST:9093 with TLS",
    ),
    (
        &["natss", "nats+tls", "jetstream", "ws", "wss"],
        "nats://HOST:4222, or tls://HOST:4222 with TLS",
    ),
    (
        &["http", "https"],
        "the broker's messaging port, as in amqp://HOST:5672, or etcd://HOST:2379/PREFIX for rings",
    ),
    (
        &["jdbc", "postgres", "postgresql", "mysql", "mariadb", "sqlite"],
        "a broker's URL, such as amqp://HOST:5672 or file:DIRECTORY; a database's URL, such as \
         postgres://HOST/DATABASE, is for `lina sink --database`",
    ),
    (&["mem", "embedded", "filesystem"], "file:DIRECTORY or memory:"),
];

/// Fails if `url` may have an unescaped delimiter in its password. A URL parser would treat part of
/// such a password as the host, port, path or query, which can appear in error messages.
pub fn check_credentials(url: &str) -> Result<(), &'static str> {
    let after_scheme = url
        .split_once(':')
        .and_then(|(_, after_colon)| after_colon.strip_prefix("//"))
        .ok_or("expected // after the scheme")?;
    let (_, after_authority) = split_before(after_scheme, &['/', '?', '#']);
    if after_authority.contains('@') {
        return Err(
            "write '/', '?' and '#' in a password as %2F, %3F and %23, and '@' after the host as %40",
        );
    }
    Ok(())
}

/// Returns one URL for each host of `scheme://a,b` or `scheme://a,scheme://b`, and any other URL
/// unchanged. Credentials, a path or a query that occur once apply to all hosts of that scheme.
pub fn split_host_list(list: &str) -> Result<Vec<String>> {
    let is_network_url =
        list.split_once("://").is_some_and(|(scheme, _)| is_network_scheme(scheme));
    if !is_network_url || !list.contains(',') {
        return Ok(vec![list.into()]);
    }

    let entries = split_urls(list).into_iter().map(UrlParts::parse).collect::<Result<Vec<_>>>()?;
    // `nats://ann:12,nats://34@host` could be one URL whose password has an unescaped '/'.
    if entries[0].userinfo.is_empty() && entries.iter().any(|entry| !entry.userinfo.is_empty()) {
        return Err(create_url_error(
            "write the credentials in the first URL of the list, and '/' in a password as %2F",
        ));
    }

    let mut urls = Vec::new();
    for entry in &entries {
        let userinfo = entry.resolve_part(&entries, |entry| entry.userinfo);
        let path = entry.resolve_part(&entries, |entry| entry.path);
        let query = entry.resolve_part(&entries, |entry| entry.query);
        for host in entry.hosts.split(',').map(str::trim) {
            if host.is_empty() {
                return Err(create_url_error("the host list contains an empty host"));
            }
            urls.push(format!("{}://{userinfo}{host}{path}{query}", entry.scheme));
        }
    }
    Ok(urls)
}

/// One URL of a list. Each part includes its delimiter, and is empty if it is absent.
struct UrlParts<'a> {
    scheme: &'a str,
    userinfo: &'a str,
    hosts: &'a str,
    path: &'a str,
    query: &'a str,
}

impl<'a> UrlParts<'a> {
    fn parse(url: &'a str) -> Result<Self> {
        check_credentials(url).map_err(create_url_error)?;
        let (scheme, after_scheme) =
            url.split_once("://").filter(|(scheme, _)| is_network_scheme(scheme)).ok_or_else(
                || create_url_error("all URLs in the list must be for one kind of broker"),
            )?;

        let (authority, after_authority) = split_before(after_scheme, &['/', '?', '#']);
        let hosts_start = authority.rfind('@').map_or(0, |index| index + 1);
        let (userinfo, hosts) = authority.split_at(hosts_start);
        let (path, query) = split_before(after_authority, &['?', '#']);
        Ok(Self { scheme, userinfo, hosts, path, query })
    }

    /// Returns the part that `get_part` selects. If exactly one URL with this scheme has that part,
    /// it is shared. Parts are not shared across schemes, because credentials for a TLS URL must not
    /// be sent without TLS.
    fn resolve_part(&self, entries: &[Self], get_part: fn(&Self) -> &'a str) -> &'a str {
        let same_scheme = entries.iter().filter(|entry| entry.scheme == self.scheme);
        let parts: Vec<_> = same_scheme.map(get_part).filter(|part| !part.is_empty()).collect();
        if let [only_part] = parts[..] { only_part } else { get_part(self) }
    }
}

/// Splits at each comma that is followed by `SCHEME://`.
fn split_urls(list: &str) -> Vec<&str> {
    let mut urls = Vec::new();
    let mut start = 0;
    for (index, _) in list.match_indices(',') {
        let after_comma = list[index + 1..].trim_start();
        if after_comma.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme)) {
            urls.push(list[start..index].trim());
            start = index + 1;
        }
    }
    urls.push(list[start..].trim());
    urls
}

/// Splits `text` before the first of `delimiters`. Without a delimiter, the second part is empty.
fn split_before<'a>(text: &'a str, delimiters: &[char]) -> (&'a str, &'a str) {
    text.split_at(text.find(delimiters).unwrap_or(text.len()))
}

/// Returns true if `text` has only characters that can occur in a scheme.
pub(crate) fn is_scheme(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-_".contains(&byte))
}

fn is_network_scheme(scheme: &str) -> bool {
    registry::find_by_scheme(scheme).is_some_and(|adapter| adapter.has_host)
        || registry::ETCD_SCHEMES.contains(&scheme)
}

fn create_url_error(cause: &str) -> Error {
    Error::invalid(format_args!("the broker URL is invalid: {cause}"))
}

/// Returns an error with the URL form to use, if `url` is in the syntax of another client.
pub(crate) fn explain_foreign_url(url: &str) -> Option<Error> {
    let (prefix, _) = url.split_once(':')?;
    // Artemis writes a list as `(tcp://a,tcp://b)`.
    let scheme = if prefix.starts_with('(') { "failover".into() } else { prefix.to_lowercase() };
    if scheme != prefix && is_network_scheme(&scheme) {
        return Some(create_url_error(&format!("write the scheme in lower case, as {scheme}://")));
    }

    let (_, replacement) =
        FOREIGN_SCHEMES.iter().find(|(schemes, _)| schemes.contains(&scheme.as_str()))?;
    Some(Error::new(
        ErrorKind::Unsupported,
        format_args!("the broker URL scheme {scheme}: is not supported; use {replacement}"),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_list_splits_into_one_url_per_host() {
        let cases: [(&str, &[&str]); 8] = [
            ("nats://a,nats://b", &["nats://a", "nats://b"]),
            ("kafka://a:9092, b:9093", &["kafka://a:9092", "kafka://b:9093"]),
            ("etcd://[::1]:1,[::2]/p", &["etcd://[::1]:1/p", "etcd://[::2]/p"]),
            (
                "amqp://u:p,@q@a,b/v,w?x=1,2",
                &["amqp://u:p,@q@a/v,w?x=1,2", "amqp://u:p,@q@b/v,w?x=1,2"],
            ),
            ("amqp://u:p@a, amqp://b/v?x=1", &["amqp://u:p@a/v?x=1", "amqp://u:p@b/v?x=1"]),
            ("amqp://u:p@a/v,amqp://w:q@b/x", &["amqp://u:p@a/v", "amqp://w:q@b/x"]),
            ("tls://u:p@a?certfile=c,nats://b", &["tls://u:p@a?certfile=c", "nats://b"]),
            ("nats://a,b,nats://c", &["nats://a", "nats://b", "nats://c"]),
        ];
        for (list, expected) in cases {
            assert_eq!(split_host_list(list).unwrap(), expected);
        }
    }

    #[test]
    fn url_is_not_split_at_comma_outside_host() {
        for url in ["amqp://u:p,q@a", "amqp://a/v,w", "file:a,b", "file:///a,nats://b", "toy://a,b"]
        {
            assert_eq!(split_host_list(url).unwrap(), [url]);
        }
    }

    #[test]
    fn host_list_is_rejected_when_malformed() {
        for list in ["nats://a,", "nats://,a", "nats://a,toy://b", "nats://u:12,nats://34@a"] {
            assert!(split_host_list(list).is_err(), "expected an error for {list}");
        }
    }
}
