//! Makes secrets that nobody can guess.

use sha2::{Digest, Sha256};

pub fn random_seed() -> [u8; 32] {
    Sha256::new().chain_update(uuid::Uuid::new_v4()).chain_update(uuid::Uuid::new_v4()).finalize().into()
}

pub fn hex(secret: [u8; 32]) -> String {
    secret.iter().map(|byte| format!("{byte:02x}")).collect()
}
