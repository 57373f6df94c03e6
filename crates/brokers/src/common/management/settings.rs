//! Reads a broker's address settings, and overrides those that can drop or reorder messages.

use std::time::Duration;

use lina_core::{Destination, ErrorKind, Result};
use serde_json::{Map, Value, json};

use super::ManagementClient;

/// The brokers' default for `max-delivery-attempts`.
pub(crate) const DEFAULT_DELIVERY_LIMIT: u32 = 10;
const DELIVERY_LIMIT_SETTING: &str = "maxDeliveryAttempts";
const DEFAULT_PAGE_BYTES: u64 = 10 << 20;

/// The effective settings of one address, under the names that `getAddressSettingsAsJSON` uses.
pub(crate) struct AddressSettings(pub(crate) Map<String, Value>);

impl AddressSettings {
    pub(crate) async fn read_for_address<M: ManagementClient>(
        management: &mut M,
        address: &str,
    ) -> Result<Self> {
        let json = management
            .invoke_operation(M::BROKER_RESOURCE_NAME, "getAddressSettingsAsJSON", json!([address]))
            .await?;
        Ok(Self(serde_json::from_str(json.as_str().unwrap_or_default()).unwrap_or_default()))
    }

    fn get_number(&self, name: &str) -> Option<u64> {
        self.0.get(name)?.as_u64()
    }

    fn is_drop_policy(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|policy| policy == "DROP")
    }

    /// Returns the number of deliveries after which the broker removes a requeued message, or
    /// `None` if there is no limit.
    pub(crate) fn get_delivery_limit(&self) -> Option<u32> {
        match self.0.get(DELIVERY_LIMIT_SETTING).and_then(Value::as_i64) {
            Some(limit) => u32::try_from(limit).ok().filter(|limit| *limit > 0),
            None => Some(DEFAULT_DELIVERY_LIMIT),
        }
    }

    /// Fails if the broker deletes a message instead of requeuing it after its first delivery. A
    /// consumer would then never receive a redelivery.
    pub(crate) fn validate_delivery_limit(
        &self,
        management: &impl ManagementClient,
        queue: &str,
    ) -> Result<()> {
        let has_dead_letter_address =
            ["DLA", "deadLetterAddress"].iter().any(|name| self.0.contains_key(*name));
        if self.get_delivery_limit() == Some(1) && !has_dead_letter_address {
            return Err(management.create_refused_error(format!(
                "{queue} has max-delivery-attempts 1 and no dead-letter-address, so the broker \
                 deletes prefetched messages when a connection is lost; raise the limit"
            )));
        }
        Ok(())
    }

    /// Returns the maximum delay before the broker redelivers a requeued message, or `None` if
    /// redelivery is immediate.
    pub(crate) fn get_max_redelivery_delay(&self) -> Option<Duration> {
        let delay_ms = self.get_number("redeliveryDelay").filter(|delay_ms| *delay_ms > 0)?;
        let max_delay_ms = self.get_number("maxRedeliveryDelay");
        Some(Duration::from_millis(max_delay_ms.unwrap_or(delay_ms.saturating_mul(10))))
    }

    /// Returns a safe value for the setting `name`, or `None` if that setting cannot drop or
    /// reorder messages.
    fn get_safe_value(&self, name: &str) -> Option<Value> {
        let drops_pages = self.is_drop_policy("pageFullMessagePolicy");
        Some(match name {
            "expiryDelay" | "minExpiryDelay" | "maxExpiryDelay" | "defaultRingSize" => json!(-1),
            // With a delay, later messages are delivered before a requeued message.
            "redeliveryDelay" => json!(0),
            "lastValueQueue"
            | "defaultLastValueQueue"
            | "defaultNonDestructive"
            | "defaultPurgeOnNoConsumers"
            | "autoDeleteCreatedQueues" => json!(false),
            "defaultLastValueKey" => json!(""),
            "configDeleteQueues" | "configDeleteAddresses" => json!("OFF"),
            "slowConsumerPolicy" => json!("NOTIFY"),
            "addressFullMessagePolicy" if self.is_drop_policy(name) => json!("PAGE"),
            "pageFullMessagePolicy" if drops_pages => json!("FAIL"),
            // With -1, Artemis logs a warning whenever any address's settings change.
            "pageLimitBytes" | "pageLimitMessages" if drops_pages => json!(i64::MAX),
            _ => return None,
        })
    }

    /// Returns the safe value of each setting whose current value is unsafe.
    fn list_overrides(&self) -> Map<String, Value> {
        let mut overrides = Map::new();
        for (name, value) in &self.0 {
            if let Some(safe_value) = self.get_safe_value(name)
                && safe_value != *value
            {
                overrides.insert(name.clone(), safe_value);
            }
        }
        if self.get_delivery_limit().is_some() {
            overrides.insert(DELIVERY_LIMIT_SETTING.into(), json!(-1));
        }
        overrides
    }

    /// Writes all of `self` with `overrides` applied, because a write replaces every setting of
    /// `address`.
    async fn write_with_overrides(
        mut self,
        management: &mut impl ManagementClient,
        address: &str,
        overrides: &Map<String, Value>,
    ) -> Result<()> {
        if overrides.is_empty() {
            return Ok(());
        }
        self.0.extend(overrides.clone());

        // `pageSizeBytes` must be less than `maxSizeBytes`. The broker checks this only when it
        // pages or when management writes the settings, so the current settings can violate it.
        let page_bytes = self.get_number("pageSizeBytes").unwrap_or(DEFAULT_PAGE_BYTES);
        if let Some(max_bytes) = self.get_number("maxSizeBytes")
            && (1..=page_bytes).contains(&max_bytes)
        {
            self.0.insert("pageSizeBytes".into(), json!(max_bytes.div_ceil(2)));
        }
        management.write_settings(address, self).await
    }
}

/// Overrides every unsafe setting of an address on which Lina is about to create a queue.
pub(crate) async fn override_unsafe_settings(
    management: &mut impl ManagementClient,
    address: &str,
) -> Result<()> {
    let settings = AddressSettings::read_for_address(management, address).await?;
    let overrides = settings.list_overrides();
    settings.write_with_overrides(management, address, &overrides).await
}

/// Overrides the unsafe settings that an existing queue inherits from a wildcard match, and returns
/// the overrides. A value that an operator set for exactly this address is kept.
///
/// This applies only to a queue that Lina manages: a dead-letter queue, or a queue whose exact
/// address disables the inherited delivery limit.
pub(crate) async fn override_inherited_settings(
    management: &mut impl ManagementClient,
    address: &str,
    queue: &str,
) -> Result<Map<String, Value>> {
    let settings = AddressSettings::read_for_address(management, address).await?;
    let mut overrides = settings.list_overrides();
    let is_dead_letter_queue = Destination::has_dead_letter_suffix(queue);
    if overrides.is_empty() || (!is_dead_letter_queue && settings.get_delivery_limit().is_some()) {
        return Ok(Map::new());
    }

    // This address matches the same wildcards as `address`, but has no settings of its own.
    let inherited =
        AddressSettings::read_for_address(management, &format!("{address}_lina_sibling")).await?;
    if !is_dead_letter_queue && inherited.get_delivery_limit().is_none() {
        return Ok(Map::new());
    }

    overrides.retain(|name, _| {
        name == DELIVERY_LIMIT_SETTING || inherited.0.get(name) == settings.0.get(name)
    });
    match settings.write_with_overrides(management, address, &overrides).await {
        Ok(()) => Ok(overrides),
        Err(error) if error.kind() == ErrorKind::Refused => {
            tracing::warn!(queue, "inherited address settings may drop messages: {error}");
            Ok(Map::new())
        }
        Err(error) => Err(error),
    }
}

/// Disables the delivery limit of a dead-letter queue, and fails if `queue` still has a limit.
///
/// A browse leaves its messages unacknowledged, so a lost connection counts as a delivery attempt.
pub(crate) async fn prepare_browse(
    management: &mut impl ManagementClient,
    address: &str,
    queue: &str,
) -> Result<()> {
    override_inherited_settings(management, address, queue).await?;
    match AddressSettings::read_for_address(management, address).await?.get_delivery_limit() {
        None => Ok(()),
        Some(limit) => Err(management.create_refused_error(format!(
            "cannot browse {queue}: an interrupted browse counts towards its \
             max-delivery-attempts of {limit}; set max-delivery-attempts to -1"
        ))),
    }
}

/// Escapes the regular expression metacharacters in `address`. The brokers compile an address match
/// as a regular expression, and escape only `.` themselves.
pub(crate) fn escape_address_match(address: &str) -> String {
    let mut escaped = String::new();
    for character in address.chars() {
        match character {
            // Artemis escapes `$` itself, so a second backslash would undo that.
            '$' => escaped.push_str("\\x24"),
            '\\' | '^' | '|' | '?' | '+' | '(' | ')' | '[' | ']' | '{' | '}' => {
                escaped.extend(['\\', character]);
            }
            _ => escaped.push(character),
        }
    }
    escaped
}
