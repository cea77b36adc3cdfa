//! The rows of the secrets that all servers share. None is in clear.

use super::Postgres;
use super::pool::column;
use crate::error::Result;

#[derive(Clone, PartialEq)]
pub struct StoredSecret {
    /// Tells, without the secret file, whether a server's own copy is the current one.
    pub hash: String,
    pub encrypted: Vec<u8>,
}

impl Postgres {
    pub fn secret(&self, name: &str) -> Result<Option<StoredSecret>> {
        let rows =
            self.link.query("SELECT hash, encrypted FROM jobspace_secrets WHERE name = $1", &[&name])?;
        rows.first()
            .map(|row| Ok(StoredSecret { hash: column(row, 0)?, encrypted: column(row, 1)? }))
            .transpose()
    }

    /// Does nothing if there is one of this name.
    pub fn add_secret(&self, name: &str, new: &StoredSecret) -> Result<()> {
        let sql = "INSERT INTO jobspace_secrets VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        self.link.query(sql, &[&name, &new.hash, &new.encrypted]).map(drop)
    }

    /// Tells whether it was still as it had been seen, and so was replaced.
    pub fn replace_secret(&self, name: &str, seen: &StoredSecret, new: &StoredSecret) -> Result<bool> {
        let sql = "UPDATE jobspace_secrets SET hash = $3, encrypted = $4 WHERE name = $1 AND encrypted = $2 RETURNING name";
        Ok(!self.link.query(sql, &[&name, &seen.encrypted, &new.hash, &new.encrypted])?.is_empty())
    }

    /// Writes them all in one step, and removes the settings in which tables of version 1 had them in clear.
    pub fn set_secrets(&self, all: &[(&str, StoredSecret)]) -> Result<()> {
        let sql = "WITH gone AS (DELETE FROM jobspace_settings WHERE name = ANY ($1))
            INSERT INTO jobspace_secrets SELECT * FROM unnest($1::text[], $2::text[], $3::bytea[])
            ON CONFLICT (name) DO UPDATE SET hash = excluded.hash, encrypted = excluded.encrypted";
        let names = Vec::from_iter(all.iter().map(|(name, _)| *name));
        let (hashes, encrypted): (Vec<_>, Vec<_>) =
            all.iter().map(|(_, secret)| (&secret.hash, &secret.encrypted)).unzip();
        self.link.query(sql, &[&names, &hashes, &encrypted]).map(drop)
    }
}
