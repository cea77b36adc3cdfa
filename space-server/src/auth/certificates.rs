//! Identifies users by their TLS client certificates. The common name is the user's name.

use super::{Identity, Roles};
use serde::Deserialize;
use space_core::error::{Kind, Result};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

/// The table `[client_certificates]` of the server's configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientCertificates {
    /// The file of the certificate authorities that sign users' certificates.
    pub(crate) ca: PathBuf,
    pub(crate) roles: BTreeMap<String, Roles>,
}

impl ClientCertificates {
    /// Identifies the user of a certificate that TLS has already verified.
    pub(crate) fn identify(&self, certificate: &[u8]) -> Result<Arc<Identity>> {
        let nameless = || {
            Kind::Unauthorized.because("the client certificate needs one common name, which is the user's")
        };
        let (_, certificate) = x509_parser::parse_x509_certificate(certificate).map_err(|_| nameless())?;
        let names: Vec<_> = certificate.subject().iter_common_name().map(|name| name.as_str().ok()).collect();
        let [Some(user)] = names[..] else { return Err(nameless()) };
        Ok(Arc::new(Identity {
            user: user.into(),
            via: "certificate".into(),
            roles: Roles::from_table(&self.roles, user, &[])?,
            expires: jiff::Timestamp::from_second(certificate.validity().not_after.timestamp()).ok(),
            ..Identity::default()
        }))
    }
}
