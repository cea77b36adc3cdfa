//! Sets up TLS as an access file says, and explains why a connection failed.

use crate::access::pem;
use crate::{Error, Result};
use rustls::CertificateError;
use space_model::wire::AccessFile;

/// `relays` has the pins of the relays on the way.
pub fn config(access: &AccessFile, relays: Vec<String>) -> Result<rustls::ClientConfig> {
    let ca = access.ca.as_deref().map(pem).transpose()?;
    let client = match &access.certificate {
        Some(certificate) => Some((pem(certificate)?, pem(access.key.as_ref().unwrap_or(certificate))?)),
        None => None,
    };
    let trust = space_tls::Trust { pin: access.pin.clone(), relays, ca, client };
    space_tls::client_config(trust).map_err(|error| Error::Invalid(error.0))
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
