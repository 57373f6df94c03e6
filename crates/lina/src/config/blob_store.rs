//! Parses the setting `blob_store`.

/// Returns the directory in `url` if it is a `file:` URL or a plain path.
pub(crate) fn parse_blob_directory(url: &str) -> Option<&str> {
    if let Some(directory) = url.strip_prefix("file://").or(url.strip_prefix("file:")) {
        return Some(directory);
    }
    let is_plain_path = !url.contains("://") && !has_s3_scheme(url);
    is_plain_path.then_some(url)
}

/// A mistyped S3 URL can contain a secret key, which must not become a directory name.
fn has_s3_scheme(url: &str) -> bool {
    url.split_once(':').is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("s3"))
}
