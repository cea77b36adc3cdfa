//! The PostgreSQL store, which several servers can share. A commit is a single statement, so a frozen server never holds
//! a row lock.

mod bundled;
mod cache;
mod membership;
mod pool;
mod schema;
mod secrets;

pub use membership::{HeartbeatConnection, Member, Membership};
pub use secrets::StoredSecret;

use super::{Changes, Key, Store};
use bundled::Bundled;
use bytes::Bytes;
use pool::{Connection, ConnectionPool, STATEMENT_TIMEOUT, column, failure, within};
use space_core::error::{Kind, Result};
use std::ops::Range;
use std::sync::Arc;

/// Commits if the epoch is current. The lock on the space's row orders this against a concurrent claim: either the claim
/// waits for the commit, or the commit sees the new epoch.
const COMMIT: &str = "
    WITH fence AS (SELECT FROM jobspace_spaces WHERE space = $1 AND epoch = $2 FOR SHARE),
    put AS (
        INSERT INTO jobspace_records SELECT $1, * FROM unnest($3::bytea[], $4::bytea[]) WHERE EXISTS (SELECT FROM fence)
        ON CONFLICT (space, key) DO UPDATE SET value = excluded.value
    ),
    gone AS (DELETE FROM jobspace_records WHERE space = $1 AND key = ANY ($5) AND EXISTS (SELECT FROM fence))
    SELECT FROM fence";

/// Starts a new epoch for the space's owner. The system space has no owner, so any server may claim it.
const CLAIM: &str = "UPDATE jobspace_spaces SET epoch = epoch + 1 WHERE space = $1 AND (space = 0 OR owner = $2) RETURNING epoch";

#[derive(Clone)]
pub struct Postgres {
    connection_pool: Arc<ConnectionPool>,
    /// The id of this process among the servers.
    pub id: Arc<str>,
}

/// What an advisory lock is taken for. `Serving` and `RemovingFiles` are shared: many servers can hold them at once.
#[derive(Clone, Copy)]
pub enum Purpose {
    Serving,
    /// Excludes serving.
    Maintenance,
    RemovingFiles,
    /// Excludes removing files.
    Backup,
}

/// An advisory lock, which is held until its connection closes.
pub struct Lock(Connection);

impl Lock {
    pub fn confirm(&self) -> Result<()> {
        within(STATEMENT_TIMEOUT, async { self.0.client.batch_execute("").await.map_err(failure) })
    }
}

async fn try_lock(connection: &mut Connection, purpose: Purpose) -> Result<bool> {
    let (number, is_shared) = match purpose {
        Purpose::Serving => (1, true),
        Purpose::Maintenance => (1, false),
        Purpose::RemovingFiles => (2, true),
        Purpose::Backup => (2, false),
    };
    let sql = "SELECT FROM hashtext(current_schema() || ' jobspace') AS ours
        WHERE CASE WHEN $2 THEN pg_try_advisory_lock_shared(ours, $1) ELSE pg_try_advisory_lock(ours, $1) END";
    Ok(!connection.query(sql, &[&number, &is_shared]).await?.is_empty())
}

impl Postgres {
    pub fn open(url: &str) -> Result<Self> {
        let connection_pool = ConnectionPool::new(url)?;
        within(STATEMENT_TIMEOUT, async { schema::migrate(&mut connection_pool.connect().await?).await })
            .map_err(|error| error.kind.because(format!("{}: {error}", connection_pool.name)))?;
        Ok(Self { connection_pool: connection_pool.into(), id: uuid::Uuid::new_v4().to_string().into() })
    }

    /// Whether the database has our tables. Unlike `open`, this does not create them.
    pub fn is_used(url: &str) -> Result<bool> {
        let (connection_pool, sql) =
            (ConnectionPool::new(url)?, "SELECT WHERE to_regclass('jobspace_migrations') IS NOT NULL");
        within(STATEMENT_TIMEOUT, async {
            Ok(!connection_pool.connect().await?.query(sql, &[]).await?.is_empty())
        })
    }

    pub fn name(&self) -> &str {
        &self.connection_pool.name
    }

    pub fn space(&self, number: u32) -> impl Store + use<> {
        Bundled(SpaceStore { database: self.clone(), space: number as i32 })
    }

    pub fn owned_space(&self, number: u32) -> impl Store + use<> {
        Bundled(cache::Cached::new(SpaceStore { database: self.clone(), space: number as i32 }))
    }

    /// Sets the statement timeout. When a statement exceeds it, all connections of the pool are closed.
    pub fn set_statement_timeout(&self, patience: std::time::Duration) {
        self.connection_pool.patience.set(patience).ok();
    }

    pub fn close_connections(&self) {
        self.connection_pool.close_connections();
    }

    pub fn lock(&self, purpose: Purpose) -> Result<Option<Lock>> {
        within(STATEMENT_TIMEOUT, async {
            let mut connection = self.connection_pool.own_connection().await?;
            Ok(try_lock(&mut connection, purpose).await?.then_some(Lock(connection)))
        })
    }

    /// Reads a setting that all servers share. Database dumps show settings, so they never hold secrets.
    pub fn setting(&self, name: &str) -> Result<Option<String>> {
        let rows =
            self.connection_pool.query("SELECT value FROM jobspace_settings WHERE name = $1", &[&name])?;
        rows.first().map(|row| column(row, 0)).transpose()
    }

    /// Sets the setting to `proposal` unless it exists, and returns its value.
    pub fn get_or_insert(&self, name: &str, proposal: &str) -> Result<String> {
        self.connection_pool.query(
            "INSERT INTO jobspace_settings VALUES ($1, $2) ON CONFLICT DO NOTHING",
            &[&name, &proposal],
        )?;
        Ok(self.setting(name)?.unwrap_or_else(|| proposal.into()))
    }

    pub fn forget_setting(&self, name: &str) -> Result<()> {
        self.connection_pool.query("DELETE FROM jobspace_settings WHERE name = $1", &[&name]).map(drop)
    }

    /// Whether PostgreSQL has `fsync` on. A session cannot turn it on for itself.
    pub fn has_fsync(&self) -> Result<bool> {
        Ok(!self.connection_pool.query("SELECT WHERE current_setting('fsync') = 'on'", &[])?.is_empty())
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.connection_pool.query("SELECT FROM jobspace_records LIMIT 1", &[])?.is_empty())
    }

    /// Deletes all records, so that an interrupted restore can start over.
    pub fn clear(&self) -> Result<()> {
        self.connection_pool.query("TRUNCATE jobspace_records", &[]).map(drop)
    }

    /// Visits all records in one consistent snapshot.
    pub fn copy(&self, mut visit: impl FnMut(u32, Changes) -> Result<()>) -> Result<()> {
        let begin =
            "SET idle_in_transaction_session_timeout = 0; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
        // A cursor can limit only the number of rows, so this query pages by hand to limit their bytes too.
        let next = "SELECT space, key, value FROM (
                SELECT space, key, value, sum(length(value)) OVER (ORDER BY space, key ROWS UNBOUNDED PRECEDING) - length(value) AS before
                FROM jobspace_records WHERE (space, key) > ($1, $2) ORDER BY space, key LIMIT 256
            ) AS first WHERE before < 1048576 ORDER BY space, key";
        let mut after = (-1, Vec::new());
        let mut connection = within(STATEMENT_TIMEOUT, async {
            let connection = self.connection_pool.own_connection().await?;
            connection.client.batch_execute(begin).await.map(|()| connection).map_err(failure)
        })?;
        while let rows @ [.., last] =
            &within(STATEMENT_TIMEOUT, connection.query(next, &[&after.0, &after.1]))?[..]
        {
            after = (column::<i32>(last, 0)?, column::<Vec<u8>>(last, 1)?);
            let mut spaces = std::collections::BTreeMap::<i32, Changes>::new();
            for row in rows {
                let (key, value) = record(row, 1)?;
                spaces.entry(column(row, 0)?).or_default().extend(bundled::records_in(key, value)?);
            }
            spaces.into_iter().try_for_each(|(space, changes)| visit(space as u32, changes))?;
        }
        Ok(())
    }

    pub fn apply(&self, space: u32, changes: Changes) -> Result<()> {
        let sql = "INSERT INTO jobspace_spaces (space) VALUES ($1)
            ON CONFLICT (space) DO UPDATE SET epoch = jobspace_spaces.epoch RETURNING epoch";
        let part = SpaceStore { database: self.clone(), space: space as i32 };
        let epoch = part.epoch(self.connection_pool.query(sql, &[&part.space])?)?;
        Bundled(part).commit(epoch, changes)
    }
}

fn record(row: &tokio_postgres::Row, first: usize) -> Result<(Key, Bytes)> {
    Ok((Key::from_bytes(column(row, first)?), Bytes::copy_from_slice(column(row, first + 1)?)))
}

struct SpaceStore {
    database: Postgres,
    space: i32,
}

impl SpaceStore {
    /// The first row of a fenced statement. No row means that another server has taken the space over.
    fn first(&self, rows: Vec<tokio_postgres::Row>) -> Result<tokio_postgres::Row> {
        rows.into_iter()
            .next()
            .ok_or_else(|| Kind::Fenced.because("another server has taken the space over; try again"))
    }

    fn epoch(&self, rows: Vec<tokio_postgres::Row>) -> Result<u64> {
        Ok(column::<i64>(&self.first(rows)?, 0)? as u64)
    }
}

impl Store for SpaceStore {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        let sql = "SELECT value FROM jobspace_records WHERE space = $1 AND key = $2";
        let rows = self.database.connection_pool.query(sql, &[&self.space, &key.as_bytes()])?;
        rows.first().map(|row| column(row, 0).map(Bytes::copy_from_slice)).transpose()
    }

    fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let sql = "SELECT key, value FROM jobspace_records WHERE space = $1 AND key = ANY ($2)";
        let rows = self
            .database
            .connection_pool
            .query(sql, &[&self.space, &Vec::from_iter(keys.iter().map(Key::as_bytes))])?;
        let mut found =
            rows.iter().map(|row| record(row, 0)).collect::<Result<std::collections::HashMap<_, _>>>()?;
        Ok(keys.iter().map(|key| found.remove(key)).collect())
    }

    fn scan_up_to(&self, keys: &Range<Key>, limit: crate::Limit) -> Result<Vec<(Key, Bytes)>> {
        let sql = "SELECT key, value FROM (
                SELECT key, value, sum(length(value)) OVER (ORDER BY key ROWS UNBOUNDED PRECEDING) - length(value) AS before
                FROM jobspace_records WHERE space = $1 AND key >= $2 AND key < $3 ORDER BY key LIMIT $4
            ) AS first WHERE before < $5 ORDER BY key";
        let (start, end) = (keys.start.as_bytes(), keys.end.as_bytes());
        let [records, bytes] =
            [limit.records, limit.bytes].map(|most| i64::try_from(most).unwrap_or(i64::MAX));
        self.database
            .connection_pool
            .query(sql, &[&self.space, &start, &end, &records, &bytes])?
            .iter()
            .map(|row| record(row, 0))
            .collect()
    }

    fn is_busy(&self) -> bool {
        true
    }

    fn claim(&self) -> Result<u64> {
        self.epoch(self.database.connection_pool.query(CLAIM, &[&self.space, &&*self.database.id])?)
    }

    fn confirm(&self, epoch: u64) -> Result<()> {
        let sql = "SELECT FROM jobspace_spaces WHERE space = $1 AND epoch = $2";
        self.first(self.database.connection_pool.query(sql, &[&self.space, &(epoch as i64)])?).map(drop)
    }

    fn commit(&self, epoch: u64, changes: Changes) -> Result<()> {
        let (mut keys, mut values, mut gone) = (Vec::new(), Vec::new(), Vec::new());
        for (key, value) in &changes {
            if value.is_some() { &mut keys } else { &mut gone }.push(key.as_bytes());
            values.extend(value.as_deref());
        }
        self.first(
            self.database
                .connection_pool
                .query(COMMIT, &[&self.space, &(epoch as i64), &keys, &values, &gone])?,
        )
        .map(drop)
    }
}
