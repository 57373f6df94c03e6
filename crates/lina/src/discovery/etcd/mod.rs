//! A minimal client for etcd's JSON gateway, with the operations that discovery needs.

mod gateway;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lina_brokers::net::url::{BrokerUrl, UrlSpec, create_invalid_url_error, decode_url_component};
use lina_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use gateway::Gateway;

const URL_SPEC: UrlSpec =
    UrlSpec { tcp: ("etcd", 2379), tls: ("etcds", 2379), has_path: true, options: &[] };
const DEFAULT_PREFIX: &str = "/lina";

/// The revision that etcd uses in comparisons for a key that does not exist.
pub(super) const ABSENT_REVISION: i64 = 0;

/// A client for one etcd cluster, which fails over between its members.
///
/// All keys are relative to the prefix in the URL. A clone opens separate connections, and has the
/// default request timeout.
pub(crate) struct EtcdClient {
    /// Never empty. Requests go to the first member.
    members: Vec<Gateway>,
    prefix: String,
}

/// The stored value of one key.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Entry {
    pub(super) value: Vec<u8>,
    /// The revision at which the key was last modified.
    pub(super) revision: i64,
}

/// Identifies a lease. etcd deletes the keys of a lease when it expires or is revoked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LeaseId(i64);

/// One operation of [`EtcdClient::write_transaction`].
pub(super) enum WriteOperation<'a> {
    Put { key: &'a str, value: &'a [u8], lease: Option<LeaseId> },
    Delete { key: &'a str },
}

impl Clone for EtcdClient {
    fn clone(&self) -> Self {
        let members = self.members.iter().map(|member| Gateway::new(member.address.clone()));
        Self { members: members.collect(), prefix: self.prefix.clone() }
    }
}

impl EtcdClient {
    /// Parses one `etcd://` or `etcds://` URL for each member. It does no network I/O.
    pub(crate) fn from_urls(urls: &[String]) -> Result<Self> {
        let mut members = Vec::new();
        let mut shared_prefix = None;
        for url in urls {
            if !lina_brokers::is_etcd_url(url) {
                return Err(Error::invalid("the backups of an etcd URL must be etcd URLs"));
            }
            let address = BrokerUrl::parse(url, &URL_SPEC)?;
            let path = decode_url_component(address.path.trim_end_matches('/'))?;
            let prefix = if path.is_empty() { DEFAULT_PREFIX.into() } else { path };
            if *shared_prefix.get_or_insert_with(|| prefix.clone()) != prefix {
                return Err(create_invalid_url_error("all etcd members must have the same prefix"));
            }
            members.push(Gateway::new(Arc::new(address)));
        }

        let prefix = shared_prefix
            .ok_or_else(|| create_invalid_url_error("expected at least one etcd URL"))?;
        Ok(Self { members, prefix })
    }

    /// Sets the timeout for each request to a member.
    pub(super) fn with_request_timeout(mut self, timeout: Duration) -> Self {
        for member in &mut self.members {
            member.request_timeout = timeout;
        }
        self
    }

    /// Returns the address of the active member with the prefix, without credentials or options.
    pub(crate) fn address(&self) -> String {
        format!("{}{}", self.members[0].address.normalized, self.prefix)
    }

    /// Returns the revision of the cluster, which increases with every write to any key.
    pub(super) async fn fetch_revision(&mut self) -> Result<i64> {
        let request = json!({ "key": self.encode_key(""), "count_only": true });
        let response = self.send_request("kv/range", request).await?;
        Ok(parse_integer(&response["header"]["revision"]))
    }

    /// Returns all entries below `directory` at one revision, with keys relative to `directory`.
    pub(super) async fn list_directory(
        &mut self,
        directory: &str,
    ) -> Result<BTreeMap<String, Entry>> {
        let request = json!({
            "key": self.encode_key(&format!("{directory}/")),
            // The end is exclusive, and '0' is the character after '/'.
            "range_end": self.encode_key(&format!("{directory}0")),
        });
        let response = self.send_request("kv/range", request).await?;

        let key_prefix = format!("{}/{directory}/", self.prefix);
        let key_values = response["kvs"].as_array().into_iter().flatten();
        Ok(key_values.filter_map(|key_value| parse_entry(key_value, &key_prefix)).collect())
    }

    /// Applies `operations` atomically, and returns true if they were applied.
    ///
    /// They are applied only if each key in `expected_revisions` has that revision, and if no lease
    /// in `operations` has expired. Use [`ABSENT_REVISION`] to require that a key does not exist.
    pub(super) async fn write_transaction(
        &mut self,
        expected_revisions: &[(&str, i64)],
        operations: &[WriteOperation<'_>],
    ) -> Result<bool> {
        let comparisons: Vec<_> = expected_revisions
            .iter()
            .map(|(key, revision)| self.encode_comparison(key, *revision))
            .collect();
        let operations: Vec<_> =
            operations.iter().map(|operation| self.encode_operation(operation)).collect();

        let request = json!({ "compare": comparisons, "success": operations });
        Ok(self.send_request("kv/txn", request).await?["succeeded"] == true)
    }

    /// Creates a lease that expires if it is not renewed within `ttl`.
    pub(super) async fn grant_lease(&mut self, ttl: Duration) -> Result<LeaseId> {
        let response = self.send_request("lease/grant", json!({ "TTL": ttl.as_secs() })).await?;
        Ok(LeaseId(parse_integer(&response["ID"])))
    }

    /// Returns false if the lease has already expired.
    pub(super) async fn renew_lease(&mut self, lease: LeaseId) -> Result<bool> {
        let request = json!({ "ID": lease.0.to_string() });
        let response = self.send_request("lease/keepalive", request).await?;
        Ok(parse_integer(&response["TTL"]) > 0)
    }

    pub(super) async fn revoke_lease(&mut self, lease: LeaseId) -> Result<()> {
        self.send_request("lease/revoke", json!({ "ID": lease.0.to_string() })).await?;
        Ok(())
    }

    /// Tries each member at most once, until one is reachable.
    async fn send_request(&mut self, path: &str, request: Value) -> Result<Value> {
        let mut untried_count = self.members.len();
        loop {
            untried_count -= 1;
            match self.members[0].send_request(path, &request).await {
                Err(error) if error.kind() == ErrorKind::Unreachable => {
                    self.members.rotate_left(1);
                    if untried_count == 0 {
                        return Err(error);
                    }
                }
                result => return result,
            }
        }
    }

    fn encode_key(&self, key: &str) -> String {
        BASE64_STANDARD.encode(format!("{}/{key}", self.prefix))
    }

    fn encode_comparison(&self, key: &str, revision: i64) -> Value {
        json!({
            "key": self.encode_key(key),
            "target": "MOD",
            "result": "EQUAL",
            "mod_revision": revision.to_string(),
        })
    }

    fn encode_operation(&self, operation: &WriteOperation<'_>) -> Value {
        match *operation {
            WriteOperation::Put { key, value, lease } => json!({
                "request_put": {
                    "key": self.encode_key(key),
                    "value": BASE64_STANDARD.encode(value),
                    "lease": lease.map_or(0, |lease| lease.0).to_string(),
                },
            }),
            WriteOperation::Delete { key } => {
                json!({ "request_delete_range": { "key": self.encode_key(key) } })
            }
        }
    }
}

/// Parses one item of a range response, and removes `key_prefix` from its key.
fn parse_entry(key_value: &Value, key_prefix: &str) -> Option<(String, Entry)> {
    let full_key = decode_base64(&key_value["key"])?;
    let key = String::from_utf8_lossy(&full_key).strip_prefix(key_prefix)?.to_owned();
    let value = decode_base64(&key_value["value"])?;
    Some((key, Entry { value, revision: parse_integer(&key_value["mod_revision"]) }))
}

/// The gateway omits an empty value.
fn decode_base64(value: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).ok()
}

/// The gateway encodes 64-bit integers as strings, and omits the value 0.
fn parse_integer(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}
