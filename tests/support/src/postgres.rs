//! Debian's PostgreSQL in a temporary folder.

use crate::world::until;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

/// It refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    pub address: SocketAddr,
    process: Option<Child>,
    folder: tempfile::TempDir,
    databases: AtomicU32,
}

fn program(name: &str) -> Command {
    let versions = std::fs::read_dir("/usr/lib/postgresql").expect("Debian's postgresql").flatten();
    let mut command =
        Command::new(versions.map(|version| version.path()).max().unwrap().join("bin").join(name));
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.env_clear().env("PGUSER", "jobspace").current_dir("/").stdin(Stdio::null());
    command
}

fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

impl Postgres {
    /// `fill` makes the data folder.
    fn with(fill: impl FnOnce(&Path) -> Command, settings: &str) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let host = [127, 252, (std::process::id() % 256) as u8, NEXT.fetch_add(1, Ordering::Relaxed) as u8];
        let address = TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap();
        let mut postgres =
            Self { address, process: None, folder: tempfile::tempdir().unwrap(), databases: 0.into() };
        std::fs::set_permissions(postgres.folder.path(), PermissionsExt::from_mode(0o777)).unwrap();
        run(&mut fill(&postgres.data())).unwrap();
        postgres.configure(settings);
        postgres.start();
        postgres
    }

    pub fn new() -> Self {
        let fill = |data: &Path| {
            let mut command = program("initdb");
            command.args(["--no-sync", "--auth=trust", "--username=jobspace"]).arg(data);
            command
        };
        Self::with(fill, "")
    }

    /// One for all tests that run at the same time.
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Postgres>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap();
        let postgres = shared.upgrade().unwrap_or_else(|| Self::new().into());
        *shared = Arc::downgrade(&postgres);
        postgres
    }

    /// A copy that every commit waits for from now on.
    pub fn synchronous_standby(&self) -> Self {
        let fill = |data: &Path| {
            let mut command = program("pg_basebackup");
            command
                .args(["--no-sync", "--checkpoint=fast", "-R", "-d", &self.url("postgres"), "-D"])
                .arg(data);
            command
        };
        let standby = Self::with(fill, "");
        self.sql("postgres", "ALTER SYSTEM SET synchronous_standby_names = '*'");
        self.sql("postgres", "SELECT pg_reload_conf()");
        until("the standby is synchronous", || {
            (self.sql("postgres", "SELECT sync_state FROM pg_stat_replication") == "sync").then_some(())
        });
        standby
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// These lines count from the next start.
    pub fn configure(&self, lines: &str) {
        let (path, address) = (self.data().join("postgresql.conf"), self.address);
        let own = format!(
            "listen_addresses = '{}'\nport = {}\nunix_socket_directories = ''",
            address.ip(),
            address.port()
        );
        std::fs::write(&path, format!("{}\n{own}\n{lines}\n", std::fs::read_to_string(&path).unwrap()))
            .unwrap();
        let rules = "host all jobspace 127.0.0.0/8 trust\nhost replication all 127.0.0.0/8 trust\nhost all all 127.0.0.0/8 scram-sha-256";
        std::fs::write(self.data().join("pg_hba.conf"), rules).unwrap();
    }

    pub fn start(&mut self) {
        let log = self.folder.path().join("log");
        let process = program("postgres")
            .arg("-D")
            .arg(self.data())
            .stderr(std::fs::File::create(&log).unwrap())
            .spawn();
        let mut process = process.unwrap();
        until("PostgreSQL is ready", || {
            assert!(process.try_wait().unwrap().is_none(), "{}", std::fs::read_to_string(&log).unwrap());
            run(program("pg_isready").args(["-d", &self.url("postgres")])).ok()
        });
        self.process = Some(process);
    }

    /// Ends it as a crash would.
    pub fn crash(&mut self) {
        if let Some(mut process) = self.process.take() {
            rustix::process::kill_process(
                rustix::process::Pid::from_child(&process),
                rustix::process::Signal::QUIT,
            )
            .ok();
            process.wait().ok();
        }
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://jobspace@{}/{database}", self.address)
    }

    #[track_caller]
    pub fn sql(&self, database: &str, statement: &str) -> String {
        run(program("psql").args(["-XAtq", "-d", &self.url(database), "-c", statement])).unwrap()
    }

    /// Returns its URL.
    pub fn new_database(&self) -> String {
        let name = format!("d{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.sql("postgres", &format!("CREATE DATABASE {name}"));
        self.url(&name)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
