//! Creates the PostgreSQL tables, and migrates them from every earlier version.

use super::pool::{Connection, column, failure};
use crate::{FORMAT, other_format};
use space_core::error::{Result, refuse};

/// Each migration runs once, in order. Never change one that has been released.
const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE jobspace_records (
        space integer, key bytea, value bytea NOT NULL, PRIMARY KEY (space, key)
    ) WITH (autovacuum_vacuum_scale_factor = 0.02, toast_tuple_target = 8160);
    CREATE TABLE jobspace_spaces (space integer PRIMARY KEY, epoch bigint NOT NULL DEFAULT 0, owner text);
    INSERT INTO jobspace_spaces (space) VALUES (0);
    CREATE TABLE jobspace_servers (
        id text PRIMARY KEY, url text NOT NULL, pin text, term_ms bigint NOT NULL,
        beat bigint NOT NULL, knows bigint NOT NULL, leaving boolean NOT NULL
    ) WITH (fillfactor = 10);
    CREATE TABLE jobspace_settings (name text PRIMARY KEY, value text NOT NULL);",
    // The settings `token` and `key` are moved here at server start, since encrypting them needs the secret file.
    "
    CREATE TABLE jobspace_secrets (name text PRIMARY KEY, hash text NOT NULL, encrypted bytea NOT NULL);
    ALTER TABLE jobspace_servers ADD COLUMN token_hash text;",
];

/// Creates the table with a row for each applied migration and the record format at that time. Every version must keep it.
const VERSIONS: &str = "
    BEGIN;
    SELECT pg_advisory_xact_lock(hashtext(current_schema() || ' jobspace'), 0);
    CREATE TABLE IF NOT EXISTS jobspace_migrations (version integer PRIMARY KEY, format integer NOT NULL);";

/// The number of applied migrations. Fails if the tables or the records are of a later version.
pub async fn version(connection: &mut Connection) -> Result<usize> {
    let sql = "SELECT version, format FROM jobspace_migrations ORDER BY 1 DESC LIMIT 1";
    let Some(latest) = connection.query(sql, &[]).await?.pop() else { return Ok(0) };
    let (version, format) = (column::<i32>(&latest, 0)?, column::<i32>(&latest, 1)?);
    if !(1..=FORMAT as i32).contains(&format) {
        return Err(other_format("the database", &format.to_string(), FORMAT));
    } else if version as usize > MIGRATIONS.len() {
        refuse!(
            Conflict,
            "the database has tables of version {version}, and this server reads version {}; nothing was changed, so use the version that wrote it, or a later one",
            MIGRATIONS.len()
        );
    }
    Ok(version as usize)
}

/// Brings the tables up to date in one transaction.
pub async fn migrate(connection: &mut Connection) -> Result<()> {
    connection.client.batch_execute(VERSIONS).await.map_err(failure)?;
    let (done, format) = (version(connection).await?, FORMAT as i32);
    for (version, step) in (1_i32..).zip(MIGRATIONS).skip(done) {
        connection.client.batch_execute(step).await.map_err(failure)?;
        connection.query("INSERT INTO jobspace_migrations VALUES ($1, $2)", &[&version, &format]).await?;
    }
    connection.client.batch_execute("COMMIT").await.map_err(failure)
}
