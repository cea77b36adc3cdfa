//! Verifies a server's TLS certificate, against the system's and the site's authorities or against a pinned key.

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, SignatureScheme};
use sha2::{Digest, Sha256};
use space_model::wire::pin;
use space_model::{Invalid, invalid};
use std::sync::Arc;

/// Whom an outgoing connection trusts, and as whom it presents itself.
#[derive(Default)]
pub struct Trust {
    /// The server's key. With it, no authority is asked.
    pub pin: Option<String>,
    /// The pins of relays on the way.
    pub relays: Vec<String>,
    /// The site's authorities in PEM form, which are trusted beside the system's.
    pub ca: Option<String>,
    /// The client's certificate and key in PEM form.
    pub client: Option<(String, String)>,
}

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

fn certificates(what: &str, text: &str) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().ok();
    all.filter(|all| !all.is_empty())
        .ok_or_else(|| Invalid(format!("the {what} holds no certificates in PEM form")))
}

pub fn client_config(Trust { pin, relays, ca, client }: Trust) -> Result<rustls::ClientConfig, Invalid> {
    #[allow(deprecated, reason = "the other provider is a large C library, and reqwest uses this one")]
    let provider = Arc::new(crypto::ring::default_provider());
    let site = ca.as_deref().map(|ca| certificates("CA", ca)).transpose()?.unwrap_or_default();
    let mut roots = rustls::RootCertStore::empty();
    match &pin {
        Some(pin) if !pin.starts_with("sha256//") => {
            invalid!("a pin starts with sha256//; copy it from the server's access.toml")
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
    let verifier =
        Verifier { pin, relays, authorities, site, algorithms: provider.signature_verification_algorithms };
    let unusable = |error: &dyn std::fmt::Display| {
        Invalid(format!("the client's certificate and key cannot be used: {error}"))
    };
    let builder = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Invalid(error.to_string()))?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some((certificate, key)) = &client else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
    let key =
        key.map_err(|_| unusable(&"no unencrypted key in PEM form was found; name its file with key"))?;
    builder
        .with_client_auth_cert(certificates("client's certificate", certificate)?, key)
        .map_err(|error| unusable(&error))
}
