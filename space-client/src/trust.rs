//! Verifies a server's TLS certificate, against the system's and the site's authorities or against a pinned key.

use crate::access::pem;
use crate::{Error, Result};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, SignatureScheme};
use sha2::{Digest, Sha256};
use space_model::wire::{AccessFile, pin};
use std::sync::Arc;

#[derive(Debug)]
struct Verifier {
    pin: Option<String>,
    /// The pins of relays on the way.
    relays: Vec<String>,
    /// None if there is no authority at all.
    authorities: Option<Arc<WebPkiServerVerifier>>,
    /// The site's CA certificates. A server may present one as its own, as happens with `openssl req -x509`.
    site: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        let key = pin(&Sha256::digest(parsed.subject_public_key_info()));
        let verified = match (&self.pin, &self.authorities) {
            _ if self.pin.iter().chain(&self.relays).any(|pinned| *pinned == key) => {
                Ok(ServerCertVerified::assertion())
            }
            (Some(_), _) => Err(CertificateError::ApplicationVerificationFailure.into()),
            (None, Some(authorities)) => authorities.verify_server_cert(certificate, chain, name, ocsp, now),
            (None, None) => Err(CertificateError::UnknownIssuer.into()),
        };
        match verified {
            // The verifier rejects a CA certificate only after checking its dates, so only the name is left to check.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.site.contains(certificate) =>
            {
                rustls::client::verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
            }
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn certificates(what: &str, text: &str) -> Result<Vec<CertificateDer<'static>>> {
    let all: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(pem(text)?.as_bytes()).collect::<Result<_, _>>().ok();
    all.filter(|all| !all.is_empty())
        .ok_or_else(|| Error::Invalid(format!("the {what} holds no certificates in PEM form")))
}

/// The TLS settings for a server's outgoing connections, to its database and to other servers.
pub fn tls_config(access: &AccessFile) -> Result<rustls::ClientConfig> {
    config(access, Vec::new())
}

pub fn config(access: &AccessFile, relays: Vec<String>) -> Result<rustls::ClientConfig> {
    #[allow(deprecated, reason = "the other provider is a large C library, and reqwest uses this one")]
    let provider = Arc::new(crypto::ring::default_provider());
    let site = access.ca.as_deref().map(|ca| certificates("CA", ca)).transpose()?.unwrap_or_default();
    let mut roots = rustls::RootCertStore::empty();
    match &access.pin {
        Some(pin) if !pin.starts_with("sha256//") => {
            return Err(Error::Invalid(
                "a pin starts with sha256//; copy it from the server's access.toml".into(),
            ));
        }
        Some(_) => {}
        None => {
            _ = roots.add_parsable_certificates(
                rustls_native_certs::load_native_certs().certs.into_iter().chain(site.clone()),
            )
        }
    }
    let authorities =
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build().ok();
    let verifier = Verifier {
        pin: access.pin.clone(),
        relays,
        authorities,
        site,
        algorithms: provider.signature_verification_algorithms,
    };
    let unusable = |error: &dyn std::fmt::Display| {
        Error::Invalid(format!("the client's certificate and key cannot be used: {error}"))
    };
    let builder = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Local(error.to_string()))?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some(certificate) = &access.certificate else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(pem(access.key.as_ref().unwrap_or(certificate))?.as_bytes());
    let key =
        key.map_err(|_| unusable(&"no unencrypted key in PEM form was found; name its file with key"))?;
    builder
        .with_client_auth_cert(certificates("client's certificate", certificate)?, key)
        .map_err(|error| unusable(&error))
}

/// The chain of an error's causes. I/O errors are unwrapped by hand, because their `source` skips the wrapped error.
fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |cause| match cause.downcast_ref::<std::io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => cause.source(),
    })
}

/// Whether the peer accepted the connection and then closed it, as a load balancer does when it has no backend.
pub fn was_hung_up(error: &(dyn std::error::Error + 'static)) -> bool {
    use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
    let mut failures = causes(error).filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    failures.any(|failure| matches!(failure.kind(), ConnectionReset | UnexpectedEof))
}

/// If a connection failed because of TLS, a message with the cause and the fix.
pub fn complaint(error: &(dyn std::error::Error + 'static)) -> Option<String> {
    Some(match causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>())? {
        rustls::Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure) => {
            "its certificate does not have the pinned key; if the server has a new one, get a new access file".into()
        }
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature | CertificateError::Other(_)) => {
            "its certificate comes from no authority that is trusted here; name the site's with --ca FILE or SPACE_CA, or use an access file".into()
        }
        rustls::Error::InvalidCertificate(error) => format!("its certificate is not valid: {error}"),
        rustls::Error::InvalidMessage(_) => "it does not speak TLS; write its URL with http://, or start it with --tls".into(),
        rustls::Error::AlertReceived(alert) if format!("{alert:?}").contains("Certificate") || *alert == rustls::AlertDescription::UnknownCA => {
            format!("it refuses this client's certificate ({alert:?}); get one from the authority that it trusts")
        }
        _ => return None,
    })
}
