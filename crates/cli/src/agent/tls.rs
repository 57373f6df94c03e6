//! Loads the agent's TLS certificate chain and private key.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

/// The paths of the PEM files.
pub struct TlsPaths {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

pub fn create_acceptor(paths: &TlsPaths) -> Result<TlsAcceptor> {
    let certificate_path = paths.certificate.display();
    let chain = CertificateDer::pem_file_iter(&paths.certificate)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read a certificate from {certificate_path}"))?;

    let key_path = paths.key.display();
    let key_pem = std::fs::read(&paths.key).with_context(|| format!("cannot read {key_path}"))?;
    // Discard the parser's error, because it can contain a line of the key.
    let key = PrivateKeyDer::from_pem_slice(&key_pem)
        .ok()
        .with_context(|| format!("{key_path} contains no PEM private key"))?;

    let config = ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .with_context(|| {
            format!("the certificate {certificate_path} is unusable with the key {key_path}")
        })?;
    Ok(Arc::new(config).into())
}
