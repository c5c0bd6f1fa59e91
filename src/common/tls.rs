//! TLS settings for connections to databases and Redis.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

/// Follows an error about a certificate.
pub const TLS_HINT: &str =
    "set `ca_file` to the certificate of the server's authority, or see `tls_verify` in docs/connections.md";

/// What a server's certificate must prove.
#[derive(Debug, Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verification {
    None,
    /// A trusted authority signed it.
    #[serde(rename = "ca")]
    Authority,
    /// A trusted authority signed it for the host's name.
    Full,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ClientIdentity {
    pub certificate_file: PathBuf,
    pub key_file: PathBuf,
}

#[derive(Debug, Clone, PartialEq)]
pub struct TlsSettings {
    /// Whether to use plaintext with a server that cannot negotiate TLS.
    pub is_optional: bool,
    pub verification: Verification,
    /// `None` selects the system's roots.
    pub ca_file: Option<PathBuf>,
    pub identity: Option<ClientIdentity>,
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    let certificates = certificates.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} contains no PEM certificate", path.display());
    Ok(certificates)
}

impl TlsSettings {
    /// A certificate may name one of `alternative_hosts` in place of the host of the connection.
    pub fn build_client_config(&self, alternative_hosts: &[String]) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        if self.verification != Verification::None {
            roots.add_parsable_certificates(match &self.ca_file {
                Some(path) => read_certificates(path)?,
                None => rustls_native_certs::load_native_certs().certs,
            });
        }
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let verifier = CertificateVerifier {
            verification: self.verification,
            roots,
            alternative_names: alternative_hosts.iter().filter_map(|host| host.clone().try_into().ok()).collect(),
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let Some(identity) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        let key = PrivateKeyDer::from_pem_file(&identity.key_file)
            .ok()
            .with_context(|| format!("cannot read an unencrypted PEM key from {}", identity.key_file.display()))?;
        Ok(builder.with_client_auth_cert(read_certificates(&identity.certificate_file)?, key)?)
    }
}

#[derive(Debug)]
struct CertificateVerifier {
    verification: Verification,
    roots: RootCertStore,
    alternative_names: Vec<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        server_name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
        if self.verification == Verification::None {
            return Ok(ServerCertVerified::assertion());
        }
        let certificate = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&certificate, &self.roots, intermediates, now, self.algorithms.all)?;
        let has_alternative_name =
            self.alternative_names.iter().any(|name| verify_server_name(&certificate, name).is_ok());
        if self.verification == Verification::Full && !has_alternative_name {
            verify_server_name(&certificate, server_name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
