//! Parses `amqp://` and `amqps://` URLs.

use std::sync::Arc;

use lina_core::Result;

use super::table::MAX_SHORT_STRING_BYTES;
use crate::net::url::{BrokerUrl, UrlSpec, create_invalid_url_error, decode_url_component};

const URL_SPEC: UrlSpec = UrlSpec {
    tcp: ("amqp", 5672),
    tls: ("amqps", 5671),
    has_path: true,
    options: &["auth_mechanism"],
};

pub(super) struct Endpoint {
    pub(super) address: Arc<BrokerUrl>,
    pub(super) virtual_host: String,
    uses_certificate_auth: bool,
}

impl Endpoint {
    pub(super) fn parse(url: &str) -> Result<Self> {
        let mut address = BrokerUrl::parse(url, &URL_SPEC)?;
        let virtual_host =
            match decode_url_component(address.path.strip_prefix('/').unwrap_or_default())? {
                name if name.is_empty() => "/".to_owned(),
                name if name.len() <= MAX_SHORT_STRING_BYTES => name,
                name => {
                    return Err(create_invalid_url_error(format_args!(
                        "the virtual host has {} bytes: expected at most {MAX_SHORT_STRING_BYTES}",
                        name.len()
                    )));
                }
            };
        if virtual_host != "/" {
            address.normalized += &address.path;
        }

        let uses_certificate_auth = match address.get_option("auth_mechanism") {
            None | Some("plain") => false,
            Some("external") if address.tls.is_some() => true,
            Some("external") => {
                return Err(create_invalid_url_error("auth_mechanism=external requires amqps://"));
            }
            Some(_) => {
                return Err(create_invalid_url_error(
                    "unknown auth_mechanism: expected plain or external",
                ));
            }
        };
        Ok(Self { address: Arc::new(address), virtual_host, uses_certificate_auth })
    }

    /// Returns the user and the password, or `None` if the client certificate authenticates.
    pub(super) fn credentials(&self) -> Option<(&str, &str)> {
        let credentials = self.address.user_and_password().unwrap_or(("guest", "guest"));
        (!self.uses_certificate_auth).then_some(credentials)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_is_equal_for_equivalent_urls() {
        for url in ["amqp://mq", "amqp://MQ:5672/", "amqp://ann:secret@mq/%2f?heartbeat=5"] {
            assert_eq!(Endpoint::parse(url).unwrap().address.normalized, "amqp://mq:5672");
        }
        assert_eq!(
            Endpoint::parse("amqps://[::1]/shop").unwrap().address.normalized,
            "amqps://[::1]:5671/shop"
        );
    }

    #[test]
    fn parse_error_omits_password_for_invalid_url() {
        for url in [
            "amqp://ann:12/secret@mq",
            "amqp://ann:secret@mq:x",
            "amqp://ann:se#secret@mq",
            "amqp://mq?secret",
            "amqp://ann:secret",
        ] {
            let error = Endpoint::parse(url).err().unwrap();
            assert!(!error.to_string().contains("secret"), "{error}");
        }
    }
}
