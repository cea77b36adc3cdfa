//! Reads and writes the tables that list the servers and the owner of each space.

use super::pool::{Connection, column, within};
use super::{Postgres, Purpose, schema, try_lock};
use space_core::error::{Result, refuse};
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Member {
    pub id: String,
    /// The URL at which other servers reach it, and the pin of its TLS key if it uses TLS.
    pub url: String,
    pub pin: Option<String>,
    /// How long after a heartbeat it may still serve requests.
    pub term: Duration,
    pub beat: i64,
    /// The version of the system space that it has loaded.
    pub knows: u64,
    /// It is shutting down, and takes no more spaces.
    pub leaving: bool,
    /// The hash of the admin token that it accepts. Servers of version 0.1.0 do not report one.
    pub token_hash: Option<String>,
}

#[derive(Debug, Default)]
pub struct Membership {
    /// Sorted by id.
    pub members: Vec<Member>,
    /// The id of each space's owner, which may no longer be a member.
    pub owners: BTreeMap<u32, Option<String>>,
    /// The hash of the admin's current token.
    pub token_hash: Option<String>,
}

impl Membership {
    pub fn member(&self, id: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn owner(&self, space: u32) -> Option<&Member> {
        self.member(self.owners.get(&space)?.as_ref()?)
    }
}

/// A dedicated connection for heartbeats, so that they never queue behind commits.
pub struct HeartbeatConnection {
    database: Postgres,
    connection: Option<Connection>,
}

const BEAT: &str = "INSERT INTO jobspace_servers VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (id) DO UPDATE SET pin = $3, beat = $5, knows = $6, leaving = $7, token_hash = $8";

async fn membership(connection: &mut Connection) -> Result<Membership> {
    let mut membership = Membership::default();
    // Read the owners before the members, so that an owner that has only just joined is not taken for dead.
    for row in connection.query("SELECT space, owner FROM jobspace_spaces WHERE space > 0", &[]).await? {
        membership.owners.insert(column::<i32>(&row, 0)? as u32, column(&row, 1)?);
    }
    let sql =
        "SELECT id, url, pin, term_ms, beat, knows, leaving, token_hash FROM jobspace_servers ORDER BY id";
    for row in connection.query(sql, &[]).await? {
        membership.members.push(Member {
            id: column(&row, 0)?,
            url: column(&row, 1)?,
            pin: column(&row, 2)?,
            term: Duration::from_millis(column::<i64>(&row, 3)? as u64),
            beat: column(&row, 4)?,
            knows: column::<i64>(&row, 5)? as u64,
            leaving: column(&row, 6)?,
            token_hash: column(&row, 7)?,
        });
    }
    let rows = connection.query("SELECT hash FROM jobspace_secrets WHERE name = 'token'", &[]).await?;
    membership.token_hash = rows.first().map(|row| column(row, 0)).transpose()?;
    Ok(membership)
}

impl HeartbeatConnection {
    pub fn new(database: Postgres) -> Self {
        Self { database, connection: None }
    }

    /// Runs `work` on the connection. It times out after this server's term, when the result would be useless.
    fn run<T>(&mut self, me: &Member, work: impl AsyncFnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        within(me.term, async {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => {
                    let mut connection = self.database.connection_pool.own_connection().await?;
                    if !try_lock(&mut connection, Purpose::Serving).await? {
                        refuse!(Lost, "the database is being restored or checked");
                    }
                    // While we did not hold the lock, a newer server may have migrated the tables.
                    schema::version(&mut connection).await?;
                    connection
                }
            };
            let outcome = work(&mut connection).await?;
            self.connection = Some(connection);
            Ok(outcome)
        })
    }

    /// Writes a heartbeat, and then reads the membership and the system space's record at `key`.
    pub fn beat(&mut self, me: &Member, key: &crate::Key) -> Result<(Membership, Option<Vec<u8>>)> {
        self.run(me, async |connection| {
            let (term, knows) = (me.term.as_millis() as i64, me.knows as i64);
            connection
                .query(
                    BEAT,
                    &[&me.id, &me.url, &me.pin, &term, &me.beat, &knows, &me.leaving, &me.token_hash],
                )
                .await?;
            let membership = membership(connection).await?;
            let sql = "SELECT value FROM jobspace_records WHERE space = 0 AND key = $1";
            let record = connection.query(sql, &[&key.as_bytes()]).await?;
            Ok((membership, record.first().map(|row| column(row, 0)).transpose()?))
        })
    }

    /// Removes `other` from the members, unless it has sent another heartbeat since it was read.
    pub fn remove_member(&mut self, me: &Member, other: &Member) -> Result<()> {
        let sql = "DELETE FROM jobspace_servers WHERE id = $1 AND beat = $2";
        self.run(me, async |connection| connection.query(sql, &[&other.id, &other.beat]).await.map(drop))
    }
}

impl Postgres {
    /// Makes this server the space's owner, if the owner is still `seen`. This ends the previous owner's epoch.
    pub fn take(&self, space: u32, seen: Option<&str>) -> Result<bool> {
        let sql = "INSERT INTO jobspace_spaces AS own (space, owner) VALUES ($1, $2)
            ON CONFLICT (space) DO UPDATE SET owner = $2, epoch = own.epoch + 1 WHERE own.owner IS NOT DISTINCT FROM $3
            RETURNING space";
        Ok(!self.connection_pool.query(sql, &[&(space as i32), &&*self.id, &seen])?.is_empty())
    }

    pub fn give_up(&self, space: u32) -> Result<()> {
        let sql =
            "UPDATE jobspace_spaces SET owner = NULL, epoch = epoch + 1 WHERE space = $1 AND owner = $2";
        self.connection_pool.query(sql, &[&(space as i32), &&*self.id]).map(drop)
    }

    /// Removes the ownership row of a deleted space, once all its data is erased.
    pub fn forget(&self, space: u32) -> Result<()> {
        self.connection_pool
            .query("DELETE FROM jobspace_spaces WHERE space = $1", &[&(space as i32)])
            .map(drop)
    }

    /// The URL of another server that may still accept an old admin token.
    pub fn server_with_old_token(&self) -> Result<Option<String>> {
        let sql = "SELECT url FROM jobspace_servers WHERE id <> $1
            AND token_hash IS DISTINCT FROM (SELECT hash FROM jobspace_secrets WHERE name = 'token')";
        self.connection_pool.query(sql, &[&&*self.id])?.first().map(|row| column(row, 0)).transpose()
    }

    /// The URL and term of a server that reports no token hash, and so would not notice a new admin token.
    pub fn server_without_token_hash(&self) -> Result<Option<(String, Duration)>> {
        let sql = "SELECT url, term_ms FROM jobspace_servers WHERE token_hash IS NULL ORDER BY 2 DESC";
        let read = |row| Ok((column(row, 0)?, Duration::from_millis(column::<i64>(row, 1)? as u64)));
        self.connection_pool.query(sql, &[])?.first().map(read).transpose()
    }

    /// Whether another server has yet to load this version of the system space.
    pub fn has_server_behind(&self, version: u64) -> Result<bool> {
        let sql = "SELECT FROM jobspace_servers WHERE knows < $1 AND id <> $2";
        Ok(!self.connection_pool.query(sql, &[&(version as i64), &&*self.id])?.is_empty())
    }
}
