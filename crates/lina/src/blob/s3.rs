//! Configures the S3 client from an `s3://` URL, and interprets its errors.

use std::borrow::Cow;
use std::error::Error as StdError;
use std::sync::Arc;

use lina_core::Result;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as ConfigKey};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig, RetryError};
use url::Url;

use super::backend::invalid_setting_error;

const REQUEST_TIMEOUT: &str = "5m";

/// A prefix in a bucket.
pub(super) struct Bucket {
    /// The URL, without credentials or options.
    pub(super) name: String,
    pub(super) store: Arc<dyn ObjectStore>,
}

/// Parses an `s3://` URL. Settings that it omits are read from the `AWS_*` environment variables.
pub(super) fn parse_bucket(url: &str) -> Result<Bucket> {
    lina_brokers::check_credentials(url).map_err(invalid_setting_error)?;
    let url = Url::parse(url).map_err(invalid_setting_error)?;
    let Some(bucket_name) = url.host_str() else {
        return Err(invalid_setting_error("missing bucket name: expected s3://BUCKET/PREFIX"));
    };

    // The client must not retry, because Lina retries and logs the cause.
    let no_retries = RetryConfig { max_retries: 0, ..RetryConfig::default() };
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(bucket_name)
        .with_retry(no_retries)
        .with_config(ConfigKey::Client(ClientConfigKey::Timeout), REQUEST_TIMEOUT);
    builder = apply_url_settings(builder, &url)?;
    validate_signing_settings(&builder)?;

    let endpoint = builder
        .get_config_value(&ConfigKey::S3Endpoint)
        .or(builder.get_config_value(&ConfigKey::Endpoint));
    if let Some(endpoint) = endpoint {
        builder = builder.with_allow_http(parse_endpoint(&endpoint)?.scheme() == "http");
    }

    let prefix = Path::from_url_path(url.path()).map_err(invalid_setting_error)?;
    let name = format!("s3://{bucket_name}/{prefix}");
    let client = builder.build().map_err(invalid_setting_error)?;
    Ok(Bucket { name, store: Arc::new(PrefixStore::new(client, prefix)) })
}

/// Applies the credentials and the query options of `url`.
fn apply_url_settings(mut builder: AmazonS3Builder, url: &Url) -> Result<AmazonS3Builder> {
    if let Some(secret_key) = url.password() {
        builder = builder
            .with_access_key_id(decode_percent_escapes(url.username()))
            .with_secret_access_key(decode_percent_escapes(secret_key));
    }
    for (name, value) in url.query_pairs() {
        builder = match &*name {
            "endpoint" => builder.with_config(ConfigKey::S3Endpoint, value),
            "region" => builder.with_region(value),
            // The name is not quoted, since it may be part of an unescaped secret.
            _ => return Err(invalid_setting_error("unknown option: expected endpoint or region")),
        };
    }
    Ok(builder)
}

fn decode_percent_escapes(text: &str) -> Cow<'_, str> {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy()
}

/// Rejects values that are invalid in an HTTP header. The client would panic on them when it signs
/// a request.
fn validate_signing_settings(builder: &AmazonS3Builder) -> Result<()> {
    for key in [ConfigKey::AccessKeyId, ConfigKey::Region, ConfigKey::Token] {
        let value = builder.get_config_value(&key).unwrap_or_default();
        if !value.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(invalid_setting_error(
                "the access key, region and session token must be printable ASCII without spaces",
            ));
        }
    }
    Ok(())
}

fn parse_endpoint(endpoint: &str) -> Result<Url> {
    if let Ok(url) = Url::parse(endpoint)
        && matches!(url.scheme(), "http" | "https")
        && url.password().is_none()
        && lina_brokers::check_credentials(endpoint).is_ok()
        && !endpoint.contains(' ')
    {
        return Ok(url);
    }
    Err(invalid_setting_error("malformed endpoint: expected http[s]://HOST:PORT"))
}

/// Returns true if `error` reports that the bucket does not exist. S3 uses status 404 for both a
/// missing bucket and a missing object, so only the error code in the response distinguishes them.
pub(super) fn is_missing_bucket(error: &object_store::Error) -> bool {
    std::iter::successors(error.source(), |&cause| cause.source())
        .find_map(|cause| cause.downcast_ref::<RetryError>()?.body())
        .and_then(parse_error_code)
        .is_some_and(|code| code == "NoSuchBucket")
}

/// Returns the content of the `Code` element in the XML body of an error response.
fn parse_error_code(response_body: &str) -> Option<&str> {
    let (_, after_start_tag) = response_body.split_once("<Code>")?;
    let (code, _) = after_start_tag.split_once("</Code>")?;
    Some(code.trim())
}

/// Formats `error` without the XML body of the response, which may quote the request.
pub(super) fn format_without_xml(error: &object_store::Error) -> String {
    let mut text = error.to_string();
    if let Some(xml_start) = text.find("<?xml") {
        text.truncate(xml_start);
    }
    text
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use lina_core::{ErrorKind, Message};

    use crate::blob::{BlobStore, create_reference};

    /// Fetches a blob from a server that responds with status 404 and the S3 `error_code`.
    async fn fetch_missing_blob(error_code: &'static str) -> lina_core::Error {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            let (mut connection, _) = listener.accept().unwrap();
            for line in BufReader::new(&connection).lines() {
                if line.unwrap().is_empty() {
                    break;
                }
            }
            let body = format!("<?xml version=\"1.0\"?><Error><Code>{error_code}</Code></Error>");
            let length = body.len();
            write!(connection, "HTTP/1.1 404 Not Found\r\nContent-Length: {length}\r\n\r\n{body}")
                .unwrap();
        });

        let url = format!("s3://key:secret@bucket/prefix?endpoint=http://{address}");
        let reference = create_reference(Message::new(""), &[0; 32]);
        BlobStore::new(&url, 0).unwrap().fetch_body(&reference).await.unwrap_err()
    }

    #[tokio::test]
    async fn missing_object_is_an_error_of_the_reference() {
        let error = fetch_missing_blob("NoSuchKey").await;
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    }

    #[tokio::test]
    async fn missing_bucket_is_an_error_of_the_store() {
        let error = fetch_missing_blob("NoSuchBucket").await;
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    }
}
