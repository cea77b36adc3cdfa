//! A throwaway certificate authority.

use rcgen::{BasicConstraints, Certificate, CertificateParams, DnType, IsCa, KeyPair};
use test_support::world::World;

pub struct Authority(Certificate, KeyPair);

fn parameters(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::new([name.into()]).unwrap();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

impl Authority {
    /// Writes its certificate to `FILE.pem`.
    pub fn new(world: &World, file: &str) -> Self {
        let (mut parameters, key) = (parameters(file), KeyPair::generate().unwrap());
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let certificate = parameters.self_signed(&key).unwrap();
        world.write(&format!("{file}.pem"), certificate.pem());
        Self(certificate, key)
    }

    /// Writes a certificate for a host or a user to `FILE.pem`, and its key to `FILE.key`.
    pub fn issue(&self, world: &World, file: &str, name: impl ToString) {
        let key = KeyPair::generate().unwrap();
        let certificate = parameters(&name.to_string()).signed_by(&key, &self.0, &self.1).unwrap();
        world.write(&format!("{file}.pem"), certificate.pem());
        world.write(&format!("{file}.key"), key.serialize_pem());
    }
}
