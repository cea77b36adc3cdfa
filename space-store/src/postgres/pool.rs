//! Pools connections to PostgreSQL, and converts its errors to ours.

use crate::background::wait;
use futures_util::stream::{FuturesUnordered, StreamExt};
use percent_encoding::percent_decode_str;
use space_core::error::{Error, Kind, Result, refuse};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Config, Row, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// The number of connections that a server's spaces share. The heartbeat has one more of its own.
const POOL: usize = 16;
const CONNECTING: Duration = Duration::from_secs(2);
/// The default timeout of a statement. None of ours should take this long.
pub const STATEMENT_TIMEOUT: Duration = Duration::from_secs(60);

/// The settings of every session. A commit must be durable however the database is reconfigured later, and must wait for
/// a synchronous standby without a timeout. Warnings are on, since only a warning reports that it did not wait. Timeouts
/// are off because a lock or a backup keeps its connection for hours; older PostgreSQL versions lack some of them.
/// Fencing needs `read committed`, so that each statement sees the latest epoch. Keepalives release the locks of a dead
/// server. Tables grow faster than their statistics are updated, so every statement is forced to use the index.
const SESSION: &str = "
    SELECT set_config('synchronous_commit', CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false);
    SET client_min_messages = warning;
    SELECT set_config(name, '0', false) FROM pg_settings
        WHERE name IN ('statement_timeout', 'lock_timeout', 'idle_session_timeout', 'transaction_timeout');
    SELECT set_config(name, 'lz4', false) FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals);
    SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4;";

pub type Values<'a> = &'a [&'a (dyn ToSql + Sync)];

pub struct Connection {
    pub client: Client,
    statements: HashMap<&'static str, Statement>,
    _driver: AbortOnDropHandle<()>,
}

pub struct ConnectionPool {
    config: Config,
    hosts: Vec<String>,
    tls: MakeRustlsConnect,
    /// The hosts and the database, without the password.
    pub name: String,
    pub patience: std::sync::OnceLock<Duration>,
    crowded: std::sync::Once,
    permits: Semaphore,
    /// The idle connections, and a token that cancels the statements on those in use.
    idle: Mutex<(Vec<Connection>, CancellationToken)>,
}

pub fn failure(error: tokio_postgres::Error) -> Error {
    let Some(refusal) = error.as_db_error() else {
        let cause = space_model::text::root_cause(&error).to_string();
        return match &*cause {
            "server does not support TLS" => Kind::Invalid
                .because("PostgreSQL does not speak TLS; turn that on, or on a network that you trust add sslmode=disable to --store"),
            "password missing" => Kind::Invalid.because("PostgreSQL wants a password; give it in PGPASSWORD"),
            _ if cause.contains("invalid peer certificate") => Kind::Invalid
                .because(format!("PostgreSQL has an {cause}; name its authority with sslrootcert=FILE in --store")),
            _ => Kind::Lost.because(format!("the database cannot be reached: {cause}")),
        };
    };
    let kind = match refusal.code() {
        &SqlState::DISK_FULL => Kind::Storage,
        &SqlState::TOO_MANY_CONNECTIONS => Kind::Unavailable,
        &SqlState::DATA_CORRUPTED | &SqlState::INDEX_CORRUPTED => Kind::Damaged,
        // These classes mean wrong credentials, an unknown database or schema, or a missing privilege.
        code if ["28", "3D", "3F", "42"].contains(&code.code().get(..2).unwrap_or_default()) => Kind::Invalid,
        _ => Kind::Lost,
    };
    kind.because(format!("PostgreSQL says: {}", refusal.message()))
}

fn is_local_host(host: &Host) -> bool {
    let Host::Tcp(name) = host else { return true };
    name == "localhost" || name.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Connection {
    pub async fn query(&mut self, sql: &'static str, values: Values<'_>) -> Result<Vec<Row>> {
        let statement = match self.statements.get(sql) {
            Some(statement) => statement.clone(),
            None => self.client.prepare(sql).await.map_err(failure)?,
        };
        self.statements.insert(sql, statement.clone());
        self.client.query(&statement, values).await.map_err(failure)
    }
}

impl ConnectionPool {
    /// Parses the URL without connecting. Error messages never quote it, as it may hold a password.
    pub fn new(url: &str) -> Result<Self> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            refuse!(
                Invalid,
                "--store takes a URL like postgres://user@host/database; leave it out to use the data folder"
            );
        }
        let (start, query) = url.split_once('?').unwrap_or((url, ""));
        // tokio-postgres understands only some of libpq's TLS settings, so we handle them ourselves.
        let (tls, others): (Vec<_>, Vec<_>) = query
            .split('&')
            .partition(|pair| pair.starts_with("sslmode=") || pair.starts_with("sslrootcert="));
        let setting = |name| tls.iter().rev().find_map(|pair| pair.strip_prefix(name));
        let config = format!("{start}?{}", others.join("&")).trim_end_matches('?').parse::<Config>();
        let mut config = config.map_err(|error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string).unwrap_or_default();
            Kind::Invalid.because(format!("the URL in --store cannot be read: {cause}"))
        })?;
        if config.get_hosts().is_empty() {
            refuse!(Invalid, "the URL in --store needs a host, or for a socket ?host=/var/run/postgresql");
        } else if config.get_ports().len() > config.get_hosts().len() {
            refuse!(Invalid, "the URL in --store has more ports than hosts; write each as HOST:PORT");
        } else if !config.get_hostaddrs().is_empty() {
            refuse!(Invalid, "the URL in --store cannot have hostaddr; give the address as its host");
        }
        let is_secure = match setting("sslmode=") {
            Some("disable") => false,
            Some("require" | "verify-ca" | "verify-full") => true,
            None => setting("sslrootcert=").is_some() || !config.get_hosts().iter().all(is_local_host),
            Some(_) => refuse!(
                Invalid,
                "sslmode is verify-full, which checks the database's certificate, or disable"
            ),
        };
        config.ssl_mode(if is_secure { SslMode::Require } else { SslMode::Disable });
        config.target_session_attrs(TargetSessionAttrs::ReadWrite).application_name("jobspace");
        if let Some(password) = std::env::var_os("PGPASSWORD").filter(|_| config.get_password().is_none()) {
            config.password(password.as_encoded_bytes());
        }
        let mut trust = space_tls::Trust::default();
        let authorities = setting("sslrootcert=").filter(|file| *file != "system");
        let read =
            |file| space_listener::read_authorities((*percent_decode_str(file).decode_utf8_lossy()).as_ref());
        trust.ca = authorities.map(read).transpose().map_err(|error| Kind::Invalid.because(error))?;
        let tls = space_tls::client_config(trust)?;
        let host = |(number, host): (usize, &Host)| {
            let port = config.get_ports().get(number).map_or(String::new(), |port| format!(":{port}"));
            match host {
                Host::Tcp(name) => format!("{name}{port}"),
                Host::Unix(folder) => format!("{}{port}", folder.display()),
            }
        };
        let hosts: Vec<String> = config.get_hosts().iter().enumerate().map(host).collect();
        Ok(Self {
            name: format!("postgres://{}/{}", hosts.join(","), config.get_dbname().unwrap_or_default()),
            hosts,
            config,
            tls: MakeRustlsConnect::new(tls),
            patience: Default::default(),
            crowded: std::sync::Once::new(),
            permits: Semaphore::new(POOL),
            idle: Mutex::default(),
        })
    }

    /// The configuration for a single host. Given all, tokio-postgres would hang on one that accepts and never answers.
    fn for_host(&self, number: usize, host: &Host) -> Config {
        let (all, mut one) = (&self.config, Config::new());
        match host {
            Host::Tcp(name) => one.host(name),
            Host::Unix(folder) => one.host_path(folder),
        };
        all.get_ports().get(number).or(all.get_ports().first()).map(|port| one.port(*port));
        all.get_user().map(|user| one.user(user));
        all.get_password().map(|password| one.password(password));
        all.get_dbname().map(|name| one.dbname(name));
        all.get_options().map(|options| one.options(options));
        all.get_application_name().map(|name| one.application_name(name));
        all.get_tcp_user_timeout().map(|limit| one.tcp_user_timeout(*limit));
        all.get_keepalives_interval().map(|pause| one.keepalives_interval(pause));
        all.get_keepalives_retries().map(|count| one.keepalives_retries(count));
        one.keepalives(all.get_keepalives()).keepalives_idle(all.get_keepalives_idle());
        one.ssl_mode(all.get_ssl_mode()).channel_binding(all.get_channel_binding());
        one.target_session_attrs(all.get_target_session_attrs());
        one
    }

    async fn connect_to(&self, config: Config) -> Result<Connection> {
        let (client, mut connection) = config.connect(self.tls.clone()).await.map_err(failure)?;
        let driver = tokio::spawn(async move {
            while let Some(Ok(message)) =
                std::future::poll_fn(|context| connection.poll_message(context)).await
            {
                // If a commit's wait for the standby is cancelled, PostgreSQL sends this warning and then reports
                // success, so we drop the connection. The warning has no code of its own, and its text may be translated.
                if matches!(message, AsyncMessage::Notice(notice) if notice.routine() == Some("SyncRepWaitForLSN") || notice.message().contains("synchronous replication"))
                {
                    break;
                }
            }
        });
        let _driver = AbortOnDropHandle::new(driver);
        client.batch_execute(SESSION).await.map_err(failure)?;
        Ok(Connection { client, statements: HashMap::new(), _driver })
    }

    /// Connects to the first host that accepts writes. The hosts are tried in parallel, each a moment after the one before.
    pub async fn connect(&self) -> Result<Connection> {
        let tries = self.config.get_hosts().iter().enumerate().map(|(number, host)| {
            Box::pin(async move {
                tokio::time::sleep(CONNECTING / 8 * number as u32).await;
                let limit = self.config.get_connect_timeout().copied().unwrap_or(5 * CONNECTING);
                let connecting = tokio::time::timeout(limit, self.connect_to(self.for_host(number, host)));
                connecting.await.unwrap_or_else(|_| Err(timeout_error())).map_err(|error| (number, error))
            })
        });
        let (mut tries, mut failures) = (FuturesUnordered::from_iter(tries), Vec::new());
        while let Some(tried) = tries.next().await {
            match tried {
                Ok(connection) => return Ok(connection),
                Err(failure) => failures.push(failure),
            }
        }
        // Put the primary's error first, so that a standby's refusal or an unreachable host does not hide it.
        failures.sort_by_key(|(number, error)| {
            (error.kind == Kind::Lost, error.kind != Kind::Unavailable, *number)
        });
        let kind = failures.first().map_or(Kind::Lost, |(_, error)| error.kind);
        let told = failures.iter().map(|(number, error)| match &self.hosts[..] {
            [_] => error.detail.to_string(),
            hosts => format!("at {}, {}", hosts[*number], error.detail),
        });
        Err(kind.because(told.collect::<Vec<_>>().join("; ")))
    }

    fn idle(&self) -> MutexGuard<'_, (Vec<Connection>, CancellationToken)> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes an idle connection or opens one. If the database allows no more connections, waits for one to become idle.
    async fn connection(&self) -> Result<Connection> {
        let mut next_try = Instant::now();
        loop {
            if let Some(unused) =
                std::iter::from_fn(|| self.idle().0.pop()).find(|unused| !unused.client.is_closed())
            {
                return Ok(unused);
            } else if next_try > Instant::now() {
                tokio::time::sleep(Duration::from_millis(2)).await;
                continue;
            }
            match self.connect().await {
                Err(error) if error.kind == Kind::Unavailable => {
                    self.crowded.call_once(|| tracing::warn!("{error}; making do with fewer connections"));
                    next_try = Instant::now() + CONNECTING;
                }
                connected => return connected,
            }
        }
    }

    /// A dedicated connection that never returns to the pool. It is taken from the pool only if the database allows no more.
    pub async fn own_connection(&self) -> Result<Connection> {
        match self.connect().await {
            Err(error) if error.kind == Kind::Unavailable => self.connection().await,
            connected => connected,
        }
    }

    /// Runs one statement in a transaction of its own. Every error is of a kind that makes the engine reload its space.
    pub fn query(&self, sql: &'static str, values: Values<'_>) -> Result<Vec<Row>> {
        let severed = self.idle().1.clone();
        let work = async {
            let _permit = self.permits.acquire().await;
            let mut connection = self.connection().await?;
            let rows = connection.query(sql, values).await?;
            self.idle().0.push(connection);
            Ok(rows)
        };
        let rows = wait(async {
            let patience = self.patience.get().copied().unwrap_or(STATEMENT_TIMEOUT);
            let rows = tokio::time::timeout(patience, severed.run_until_cancelled(work)).await;
            rows.inspect_err(|_| self.close_connections())
                .ok()
                .flatten()
                .unwrap_or_else(|| Err(timeout_error()))
        });
        rows.map_err(|error| if error.invalidates_state() { error } else { Kind::Lost.because(error.detail) })
    }

    /// Closes all connections of the pool, which fails the statements that are waiting on them.
    pub fn close_connections(&self) {
        std::mem::take(&mut *self.idle()).1.cancel();
    }
}

fn timeout_error() -> Error {
    Kind::Lost.because("the database does not answer")
}

pub fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    wait(async { tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(timeout_error())) })
}

pub fn column<'a, T: tokio_postgres::types::FromSql<'a>>(row: &'a Row, number: usize) -> Result<T> {
    row.try_get(number).map_err(|error| {
        space_core::error::damaged(format_args!("a table of the database was changed ({error})"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use test_support::postgres::Postgres;

    #[test]
    fn a_url_leads_where_it_says_or_is_refused() {
        for (query, words) in [("port=5433", "more ports than hosts"), ("hostaddr=127.0.0.2", "hostaddr")] {
            let refusal =
                ConnectionPool::new(&format!("postgres://ann@localhost/jobs?{query}")).err().unwrap();
            assert!(refusal.detail.contains(words), "{refusal}");
        }
        let connection_pool =
            ConnectionPool::new("postgres://ann@localhost:1,localhost:2/jobs?keepalives_idle=7").unwrap();
        let second = connection_pool.for_host(1, &connection_pool.config.get_hosts()[1]);
        assert_eq!((second.get_ports(), second.get_keepalives_idle().as_secs()), (&[2][..], 7));
    }

    #[test]
    #[ignore = "needs PostgreSQL"]
    fn neither_a_standby_nor_a_dead_host_hides_what_the_primary_says() {
        let primary = Postgres::new();
        primary.sql("postgres", "CREATE ROLE crowded LOGIN PASSWORD 'x' CONNECTION LIMIT 1");
        let standby = primary.synchronous_standby();
        let connection_pool = |user, other: &dyn std::fmt::Display, name| {
            ConnectionPool::new(&format!("postgres://{user}@{},{other}/{name}", primary.address)).unwrap()
        };
        let dead = std::net::SocketAddr::new(primary.address.ip(), 1);
        let misnamed = wait(connection_pool("jobspace", &dead, "jbos").connect()).err().unwrap();
        assert!(misnamed.kind == Kind::Invalid && misnamed.detail.contains("jbos"), "{misnamed}");
        let crowded = connection_pool("crowded:x", &standby.address, "postgres");
        let _only = wait(crowded.connect()).unwrap();
        let refusal = wait(crowded.connect()).err().unwrap();
        assert!(refusal.kind == Kind::Unavailable && refusal.detail.contains("writes"), "{refusal}");
    }

    #[test]
    #[ignore = "needs PostgreSQL"]
    fn no_setting_of_the_database_weakens_a_commit_or_ends_a_lock() {
        let mut server = Postgres::new();
        server.sql("postgres", "CREATE TABLE commits ()");
        server.crash();
        server.configure(
            "synchronous_standby_names = 'absent'\nsynchronous_commit = remote_write\nclient_min_messages = error\n\
            idle_session_timeout = '1h'\nlock_timeout = '1h'",
        );
        server.start();
        let connection_pool = ConnectionPool::new(&server.url("postgres")).unwrap();
        let sql = "SELECT setting FROM pg_settings
            WHERE name IN ('idle_session_timeout', 'lock_timeout', 'synchronous_commit') ORDER BY name";
        let rows = connection_pool.query(sql, &[]).unwrap();
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row.get::<_, &str>(0))), ["0", "0", "on"]);

        // Right after PostgreSQL starts, a commit may not wait for the standby yet.
        let commit = || connection_pool.query("INSERT INTO commits DEFAULT VALUES", &[]).err();
        let failure = std::thread::scope(|scope| {
            let committing = scope.spawn(|| std::iter::repeat_with(commit).flatten().next());
            let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
            while server.sql("postgres", cancel).is_empty() && !committing.is_finished() {}
            committing.join().unwrap().unwrap()
        });
        assert!(failure.detail.contains("cannot be reached"), "{failure}");
    }
}
