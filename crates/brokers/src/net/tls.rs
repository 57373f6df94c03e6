//! Builds a TLS connector from the PEM files that a broker URL names.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use lina_core::{Error, ErrorKind, Result};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, crypto};

use super::url::TlsOptions;

impl TlsOptions {
    /// Fails if the CA file or the client certificate file cannot be read.
    pub(super) fn validate_certificate_files(&self) -> Result<()> {
        for path in [&self.ca_path, &self.certificate_path].into_iter().flatten() {
            read_certificates(path)?;
        }
        Ok(())
    }

    pub(super) fn build_connector(&self) -> Result<TlsConnector> {
        let ca_certificates = match &self.ca_path {
            Some(path) => read_certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut root_store = RootCertStore::empty();
        root_store.add_parsable_certificates(ca_certificates);

        let builder =
            ClientConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
                .with_safe_default_protocol_versions()
                .map_err(convert_config_error)?
                .with_root_certificates(root_store);

        let config = match &self.certificate_path {
            Some(certificate_path) => {
                let key_path = self.key_path.as_ref().unwrap_or(certificate_path);
                let key = PrivateKeyDer::from_pem_file(key_path)
                    .map_err(|error| convert_pem_error("a private key", key_path, error))?;
                let certificates = read_certificates(certificate_path)?;
                builder.with_client_auth_cert(certificates, key).map_err(convert_config_error)?
            }
            None => builder.with_no_client_auth(),
        };
        Ok(Arc::new(config).into())
    }
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| convert_pem_error("certificates", path, error))?;
    if certificates.is_empty() {
        let cause = "expected at least one PEM certificate, found none";
        return Err(create_read_error("certificates", path, cause));
    }
    Ok(certificates)
}

fn convert_config_error(error: rustls::Error) -> Error {
    Error::new(ErrorKind::Refused, format_args!("cannot configure TLS: {error}")).with_source(error)
}

/// Only an I/O error becomes the source, because a parse error can contain lines of a private key.
fn convert_pem_error(expected_content: &str, path: &Path, pem_error: pem::Error) -> Error {
    let error = create_read_error(expected_content, path, &pem_error);
    match pem_error {
        pem::Error::Io(source) => error.with_source(source),
        _ => error,
    }
}

fn create_read_error(expected_content: &str, path: &Path, cause: impl Display) -> Error {
    Error::new(
        ErrorKind::Refused,
        format_args!("cannot read {expected_content} from {}: {cause}", path.display()),
    )
}
