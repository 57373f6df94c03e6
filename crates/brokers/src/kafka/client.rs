//! Configures and connects librdkafka clients, and converts their errors.

use std::time::Duration;

use lina_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::{ClientConfig, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as ErrorCode};

use super::topic::KafkaTopic;
use crate::common::create_task_exited_error;
use crate::net::url::BrokerUrl;

/// The timeout of a blocking librdkafka call.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const INITIAL_METADATA_TIMEOUT: Duration = Duration::from_millis(100);
const ERROR_POLL_TIMEOUT: Duration = Duration::from_millis(2);

/// Returns the settings that all clients share.
pub(super) fn build_config(address: &BrokerUrl) -> ClientConfig {
    // This prevents OpenSSL from freeing its state at exit, while librdkafka's threads still use
    // it.
    openssl_sys::init();

    let server = address.normalized.split_once("://").map_or("", |(_, server)| server);
    let sasl_prefix = if address.credentials.is_some() { "sasl_" } else { "" };
    let protocol = if address.tls.is_some() { "ssl" } else { "plaintext" };
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", server)
        .set("client.id", "lina")
        .set("security.protocol", format!("{sasl_prefix}{protocol}"))
        .set("allow.auto.create.topics", "false")
        .set("enable.metrics.push", "false")
        .set("socket.nagle.disable", "true")
        .set("socket.keepalive.enable", "true")
        .set("reconnect.backoff.max.ms", "1000")
        .set("topic.metadata.propagation.max.ms", "3000")
        .set_log_level(RDKafkaLogLevel::Error);

    if let Some((user, password)) = address.user_and_password() {
        let mechanism = address.get_option("mechanism").unwrap_or("plain").to_uppercase();
        config
            .set("sasl.mechanism", mechanism)
            .set("sasl.username", user)
            .set("sasl.password", password);
    }
    if let Some(tls) = &address.tls {
        let key_path = tls.key_path.as_ref().or(tls.certificate_path.as_ref());
        for (setting, path) in [
            ("ssl.ca.location", tls.ca_path.as_ref()),
            ("ssl.certificate.location", tls.certificate_path.as_ref()),
            ("ssl.key.location", key_path),
        ] {
            if let Some(path) = path {
                config.set(setting, path.to_string_lossy());
            }
        }
    }
    config
}

/// Returns the settings for a consumer in the group that reads `topic`.
pub(super) fn build_consumer_config(topic: &KafkaTopic) -> ClientConfig {
    let session_timeout_millis = topic.address.heartbeat_interval.as_millis();
    let mut config = build_config(&topic.address);
    config
        .set("group.id", topic.get_group_id())
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false")
        .set("auto.offset.reset", "earliest")
        .set("partition.assignment.strategy", "cooperative-sticky")
        .set("session.timeout.ms", session_timeout_millis.to_string())
        .set("heartbeat.interval.ms", (session_timeout_millis / 10).to_string())
        .set("queued.max.messages.kbytes", "16384")
        .set("fetch.queue.backoff.ms", "2");
    config
}

pub(super) fn classify_error(code: ErrorCode) -> ErrorKind {
    match code {
        ErrorCode::MessageSizeTooLarge
        | ErrorCode::InvalidMessageSize
        | ErrorCode::InvalidRecord => ErrorKind::Undeliverable,
        ErrorCode::Authentication
        | ErrorCode::SSL
        | ErrorCode::SaslAuthenticationFailed
        | ErrorCode::TopicAuthorizationFailed
        | ErrorCode::GroupAuthorizationFailed
        | ErrorCode::ClusterAuthorizationFailed
        | ErrorCode::InvalidTopic
        | ErrorCode::InvalidReplicationFactor
        | ErrorCode::InvalidPartitions
        | ErrorCode::InvalidSessionTimeout
        | ErrorCode::InconsistentGroupProtocol
        | ErrorCode::PolicyViolation => ErrorKind::Refused,
        _ => ErrorKind::Unreachable,
    }
}

pub(super) fn convert_error(address: &BrokerUrl, error: &KafkaError) -> Error {
    match error {
        // Omit the last two fields: they are a setting's name and value, which may be the password.
        KafkaError::ClientConfig(_, cause, ..) | KafkaError::ClientCreation(cause) => {
            address.create_error(ErrorKind::Refused, cause)
        }
        _ => {
            let kind = error.rdkafka_error_code().map_or(ErrorKind::Unreachable, classify_error);
            address.create_error(kind, error).with_source(error.clone())
        }
    }
}

/// Records librdkafka's last error message. Unlike the error code, it says why a connection failed.
#[derive(Default)]
pub(super) struct ErrorContext {
    last_error: Mutex<Option<(ErrorKind, String)>>,
}

impl ClientContext for ErrorContext {
    fn log(&self, _: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!("librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        let last_error = &mut *self.last_error.lock();
        // `AllBrokersDown` must not replace the more specific error that precedes it.
        if code != Some(ErrorCode::AllBrokersDown) || last_error.is_none() {
            *last_error =
                Some((code.map_or(ErrorKind::Unreachable, classify_error), reason.into()));
        }
    }
}

impl ConsumerContext for ErrorContext {}

impl ErrorContext {
    /// Removes and returns the recorded error. If there is none, it converts `fallback`.
    pub(super) fn take_error(&self, address: &BrokerUrl, fallback: &KafkaError) -> Error {
        match self.last_error.lock().take() {
            Some((kind, reason)) => address.create_error(kind, reason),
            None => convert_error(address, fallback),
        }
    }
}

/// The metadata of the cluster and of one topic.
pub(super) struct TopicMetadata {
    pub(super) broker_count: usize,
    /// Empty if the topic does not exist.
    pub(super) partitions: Vec<i32>,
}

impl TopicMetadata {
    pub(super) fn has_topic(&self) -> bool {
        !self.partitions.is_empty()
    }
}

/// Creates a consumer that is not subscribed, and fetches the metadata of `topic`. It blocks.
pub(super) fn connect_consumer(
    topic: &KafkaTopic,
    config: &ClientConfig,
) -> Result<(BaseConsumer<ErrorContext>, TopicMetadata)> {
    let consumer: BaseConsumer<ErrorContext> = config
        .create_with_context(ErrorContext::default())
        .map_err(|error| convert_error(&topic.address, &error))?;
    let metadata = fetch_metadata(&consumer, consumer.context(), topic)?;
    Ok((consumer, metadata))
}

/// Fetches the metadata of `topic`. It blocks.
///
/// librdkafka would reconnect indefinitely. This function therefore uses short, doubling timeouts,
/// and fails as soon as librdkafka reports that all brokers are down or that one rejects the
/// client.
pub(super) fn fetch_metadata<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    error_context: &ErrorContext,
    topic: &KafkaTopic,
) -> Result<TopicMetadata> {
    let mut timeout = INITIAL_METADATA_TIMEOUT;
    let metadata = loop {
        let error = match consumer.fetch_metadata(Some(&topic.name), timeout) {
            Ok(metadata) => break metadata,
            Err(error) => error,
        };
        if poll_for_connection_failure(consumer) || timeout > REQUEST_TIMEOUT / 2 {
            let error = error_context.take_error(&topic.address, &error);
            if error.kind() != ErrorKind::Unreachable {
                return Err(error);
            }
            let message =
                format!("{error}; the Kafka handshake or metadata request did not complete");
            return Err(Error::new(ErrorKind::Unreachable, message).with_source(error));
        }
        timeout *= 2;
    };

    let mut partitions = Vec::new();
    if let Some(entry) = metadata.topics().first() {
        if let Some(code) = entry.error().map(ErrorCode::from)
            && code != ErrorCode::UnknownTopicOrPartition
        {
            let cause = format_args!("cannot read the metadata of {}: {code}", topic.name);
            return Err(topic.address.create_error(classify_error(code), cause));
        }
        partitions.extend(entry.partitions().iter().map(|partition| partition.id()));
    }
    Ok(TopicMetadata { broker_count: metadata.brokers().len(), partitions })
}

/// Polls the queued errors. Returns true if all brokers are down, or if one rejects the client.
fn poll_for_connection_failure<C: ConsumerContext>(consumer: &BaseConsumer<C>) -> bool {
    while let Some(Err(error)) = consumer.poll(ERROR_POLL_TIMEOUT)
        && let Some(code) = error.rdkafka_error_code()
    {
        if code == ErrorCode::AllBrokersDown || classify_error(code) == ErrorKind::Refused {
            return true;
        }
    }
    false
}

/// Drops `client` on a new thread, because destroying a client blocks for 100 ms or more.
pub(super) fn drop_in_background(client: impl Send + 'static) {
    let _ = std::thread::Builder::new().name("lina-kafka".into()).spawn(|| drop(client));
}

/// Runs `operation` on the runtime's thread pool for blocking calls.
pub(super) async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(operation).await.map_err(create_task_exited_error)?
}
