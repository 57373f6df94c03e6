//! The table of built-in adapters, and the selection of an adapter by URL scheme.

use std::fmt::Display;

use lina_core::{Error, ErrorKind, Result};

use crate::Broker;
use crate::net::url_syntax;

/// One kind of broker.
pub(crate) struct Adapter {
    pub(crate) schemes: &'static [&'static str],
    /// The Cargo feature that enables the adapter.
    pub(crate) feature: &'static str,
    /// Creates a broker from a URL with one of `schemes`. `None` if `feature` is disabled.
    constructor: Option<fn(&str) -> Result<Broker>>,
    /// The value of the OpenTelemetry attribute `messaging.system`.
    messaging_system: &'static str,
    /// Whether a URL has a host, and can therefore have a host list.
    pub(crate) has_host: bool,
}

/// Builds an [`Adapter`] that refers to its constructor only if its feature is enabled.
macro_rules! adapter {
    (
        schemes: $schemes:expr,
        feature: $feature:literal,
        constructor: $constructor:path,
        messaging_system: $messaging_system:literal,
        has_host: $has_host:literal,
    ) => {
        Adapter {
            schemes: &$schemes,
            feature: $feature,
            #[cfg(feature = $feature)]
            constructor: Some($constructor),
            #[cfg(not(feature = $feature))]
            constructor: None,
            messaging_system: $messaging_system,
            has_host: $has_host,
        }
    };
}

static ADAPTERS: &[Adapter] = &[
    adapter! {
        schemes: ["file", "memory"],
        feature: "embedded",
        constructor: crate::embedded::create_broker,
        messaging_system: "lina",
        has_host: false,
    },
    adapter! {
        schemes: ["amqp", "amqps"],
        feature: "rabbitmq",
        constructor: crate::rabbitmq::create_broker,
        messaging_system: "rabbitmq",
        has_host: true,
    },
    adapter! {
        schemes: ["artemis", "artemiss"],
        feature: "artemis",
        constructor: crate::artemis::create_broker,
        messaging_system: "activemq",
        has_host: true,
    },
    adapter! {
        schemes: ["activemq", "activemqs"],
        feature: "stomp",
        constructor: crate::stomp::create_broker,
        messaging_system: "activemq",
        has_host: true,
    },
    adapter! {
        schemes: ["hornetq", "hornetqs"],
        feature: "stomp",
        constructor: crate::stomp::create_broker,
        messaging_system: "hornetq",
        has_host: true,
    },
    adapter! {
        schemes: ["nats", "tls"],
        feature: "nats",
        constructor: crate::nats::create_broker,
        messaging_system: "nats",
        has_host: true,
    },
    adapter! {
        schemes: ["kafka", "kafkas"],
        feature: "kafka",
        constructor: crate::kafka::create_broker,
        messaging_system: "kafka",
        has_host: true,
    },
];

/// etcd stores rings and is not a broker, so it has no adapter.
pub(crate) const ETCD_SCHEMES: [&str; 2] = ["etcd", "etcds"];

pub(crate) fn find_by_scheme(scheme: &str) -> Option<&'static Adapter> {
    ADAPTERS.iter().find(|adapter| adapter.schemes.contains(&scheme))
}

pub(crate) fn find_by_address(address: &str) -> Option<&'static Adapter> {
    find_by_scheme(address.split(':').next()?)
}

/// Returns the OpenTelemetry `messaging.system` for a [`Broker::address`], or `None` if no built-in
/// adapter has its scheme.
pub fn find_messaging_system(address: &str) -> Option<&'static str> {
    find_by_address(address).map(|adapter| adapter.messaging_system)
}

/// Returns true if `url` refers to the rings stored in etcd, and not to a broker.
pub fn is_etcd_url(url: &str) -> bool {
    url.split_once(':').is_some_and(|(scheme, _)| ETCD_SCHEMES.contains(&scheme))
}

/// Creates the broker for `url` with the built-in adapter for its scheme. It performs no network
/// or disk I/O.
pub fn from_url(url: &str) -> Result<Broker> {
    // A password can be anywhere in `url`, so errors quote only its scheme.
    let Some((scheme, _)) = split_scheme(url) else {
        return Err(create_unrecognized_url_error(url));
    };

    if ETCD_SCHEMES.contains(&scheme) {
        if !cfg!(feature = "etcd") {
            return Err(create_disabled_feature_error(scheme, "etcd"));
        }
        return Err(Error::invalid("expected a broker URL, found an etcd URL, which names rings"));
    }

    match find_by_scheme(scheme) {
        Some(Adapter { constructor: Some(constructor), .. }) => constructor(url),
        Some(adapter) => Err(create_disabled_feature_error(scheme, adapter.feature)),
        None => Err(create_unrecognized_url_error(url)),
    }
}

/// Returns the scheme of `url`, and the text after its colon.
fn split_scheme(url: &str) -> Option<(&str, &str)> {
    url.split_once(':').filter(|(scheme, _)| url_syntax::is_scheme(scheme))
}

/// Creates the error for a URL that has the form of no adapter's URLs.
pub(crate) fn create_unrecognized_url_error(url: &str) -> Error {
    if let Some(error) = url_syntax::explain_foreign_url(url) {
        return error;
    }

    let enabled_adapters = ADAPTERS.iter().filter(|adapter| adapter.constructor.is_some());
    let schemes: Vec<_> = enabled_adapters.flat_map(|adapter| adapter.schemes).copied().collect();
    let schemes = schemes.join(", ");
    match split_scheme(url) {
        Some((scheme, rest)) if rest.starts_with("//") => {
            create_no_adapter_error(format_args!("{scheme}://; expected one of {schemes}"))
        }
        _ => Error::invalid(format_args!("the broker URL must start with a scheme: {schemes}")),
    }
}

fn create_disabled_feature_error(scheme: &str, feature: &str) -> Error {
    create_no_adapter_error(format_args!("{scheme}: build it with the feature {feature}"))
}

fn create_no_adapter_error(detail: impl Display) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format_args!("this build has no adapter for the URL scheme {detail}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_url_accepts_scheme_or_names_disabled_feature() {
        for adapter in ADAPTERS {
            for scheme in adapter.schemes {
                let host = if *scheme == "memory" { "" } else { "host" };
                let result = from_url(&format!("{scheme}://{host}"));
                assert_eq!(result.is_ok(), adapter.constructor.is_some(), "{scheme}: {result:?}");
                if let Err(error) = result {
                    let expected_suffix = format!("the feature {}", adapter.feature);
                    assert!(error.to_string().ends_with(&expected_suffix), "{error}");
                }
            }
        }
    }

    #[test]
    fn messaging_system_depends_on_scheme() {
        assert_eq!(find_messaging_system("artemiss://host:5671"), Some("activemq"));
        assert_eq!(find_messaging_system("hornetq://host:61613"), Some("hornetq"));
        assert_eq!(find_messaging_system("toy://host"), None);
    }
}
