//! Reads and writes the table of secrets that all servers share. No secret is stored in plain text.

use super::Postgres;
use super::pool::column;
use space_core::error::Result;

#[derive(Clone, PartialEq)]
pub struct StoredSecret {
    /// Lets a server check whether its own copy is current, without needing the secret file.
    pub hash: String,
    pub encrypted: Vec<u8>,
}

impl Postgres {
    pub fn secret(&self, name: &str) -> Result<Option<StoredSecret>> {
        let rows = self
            .connection_pool
            .query("SELECT hash, encrypted FROM jobspace_secrets WHERE name = $1", &[&name])?;
        rows.first()
            .map(|row| Ok(StoredSecret { hash: column(row, 0)?, encrypted: column(row, 1)? }))
            .transpose()
    }

    /// Does nothing if a secret with this name exists.
    pub fn add_secret(&self, name: &str, new: &StoredSecret) -> Result<()> {
        let sql = "INSERT INTO jobspace_secrets VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        self.connection_pool.query(sql, &[&name, &new.hash, &new.encrypted]).map(drop)
    }

    /// Replaces the secret if it still equals `seen`, and returns whether it did.
    pub fn replace_secret(&self, name: &str, seen: &StoredSecret, new: &StoredSecret) -> Result<bool> {
        let sql = "UPDATE jobspace_secrets SET hash = $3, encrypted = $4 WHERE name = $1 AND encrypted = $2 RETURNING name";
        Ok(!self.connection_pool.query(sql, &[&name, &seen.encrypted, &new.hash, &new.encrypted])?.is_empty())
    }

    /// Writes all secrets atomically, and deletes the settings in which schema version 1 kept them in plain text.
    pub fn set_secrets(&self, all: &[(&str, StoredSecret)]) -> Result<()> {
        let sql = "WITH gone AS (DELETE FROM jobspace_settings WHERE name = ANY ($1))
            INSERT INTO jobspace_secrets SELECT * FROM unnest($1::text[], $2::text[], $3::bytea[])
            ON CONFLICT (name) DO UPDATE SET hash = excluded.hash, encrypted = excluded.encrypted";
        let names = Vec::from_iter(all.iter().map(|(name, _)| *name));
        let (hashes, encrypted): (Vec<_>, Vec<_>) =
            all.iter().map(|(_, secret)| (&secret.hash, &secret.encrypted)).unzip();
        self.connection_pool.query(sql, &[&names, &hashes, &encrypted]).map(drop)
    }
}
