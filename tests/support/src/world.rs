//! A folder with a server, takers and the `space` command.

use crate::watchdog::Watchdog;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use space_client::Access;
use space_client::blocking::Client;
use space_model::wire::AccessFile;
use std::fs::{self, File};
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");
pub const REPOSITORY: &str = PACKAGE.split_at(PACKAGE.len() - "/tests/support".len()).0;

/// A command that takes longer fails its test, before the watchdog would end the whole run.
const HUNG: Duration = Duration::from_secs(600);

/// Returns as soon as `probe` finds something. For states that no request can wait for.
#[track_caller]
pub fn until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let probed = Instant::now();
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        // A costly probe, such as one that starts a process, would take the cores from what is waited for.
        std::thread::sleep(
            (5 * probed.elapsed()).clamp(Duration::from_millis(5), Duration::from_millis(100)),
        );
    }
}

/// A loopback address that nothing else uses, so its port stays free across a restart.
pub fn own_address() -> SocketAddr {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let (process, number) = (std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
    let address = std::net::Ipv4Addr::new(
        127,
        1 + (process % 250) as u8,
        (number / 250) as u8,
        1 + (number % 250) as u8,
    );
    TcpListener::bind((address, 0)).unwrap().local_addr().unwrap()
}

/// The folder with our programs. Cargo puts tests and benchmarks into `deps` below it.
pub fn programs() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().into()
}

/// Our programs, the system's, and those that `.ci/run` takes from conda-forge.
pub fn search_path() -> String {
    format!("{}:/usr/bin:/bin:/usr/sbin:{REPOSITORY}/target/conda/bin", programs().display())
}

/// Like [`search_path`], with the `python` that `.ci/run` has given our package.
pub fn path_with_python() -> String {
    format!("{REPOSITORY}/target/tools/bin:{}", search_path())
}

/// The cargo that runs the tests.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // Some build scripts run again if these variables of a test are set.
    let is_ours = |name: &String| {
        ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|start| name.starts_with(start))
    };
    std::env::vars().map(|(name, _)| name).filter(is_ours).for_each(|name| _ = cargo.env_remove(name));
    cargo
}

pub fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A process that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// A taker's only child is its spawner.
    pub fn children(&self) -> Vec<Pid> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0.id())).into_iter().flatten().flatten();
        let lists: String =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
        lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        until("a process exits", || self.0.try_wait().unwrap()).code()
    }

    /// Bytes under a key such as `VmHWM`, while the process lives.
    pub fn memory(&self, key: &str) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).ok()?;
        let kilobytes = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
        Some(kilobytes.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
    }

    /// Waits for its success, and returns the most memory that it was seen to have used.
    pub fn peak_memory(mut self) -> u64 {
        let mut peak = 0;
        let status = until("a process exits", || {
            peak = peak.max(self.memory("VmHWM").unwrap_or(0));
            self.0.try_wait().unwrap()
        });
        assert!(status.success(), "{status}");
        peak
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// What a command that has ended left.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command, stdin: &[u8]) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(stdin).ok();
        // On another thread, since a hung command's children may keep its pipes open whatever we kill.
        let (pid, (done, waiting)) = (Pid::from_child(&child), mpsc::channel());
        std::thread::spawn(move || done.send(child.wait_with_output()));
        let Ok(output) = waiting.recv_timeout(HUNG) else {
            kill_process(pid, Signal::KILL).ok();
            panic!("{command:?} hangs");
        };
        let output = output.unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts the exit status, and that standard error has these words.
    #[track_caller]
    pub fn ends(self, code: i32, words: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(words),
            "expected {code} and {words:?}: {self:?}"
        );
        self
    }

    pub fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

thread_local! {
    /// Makes a database for each of this thread's worlds, if they do not use their data folder.
    pub static STORES: std::cell::RefCell<Option<Box<dyn Fn() -> String>>> = const { std::cell::RefCell::new(None) };
}

pub struct World {
    pub server: Option<Process>,
    pub address: SocketAddr,
    /// Further variables for every command.
    pub env: Vec<(String, String)>,
    /// The option that names its database.
    pub store: Option<String>,
    folder: tempfile::TempDir,
    _watchdog: Watchdog,
}

impl World {
    pub fn without_server() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["here", "tmp"] {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        let store = STORES.with_borrow(|stores| stores.as_ref().map(|new| format!("--store={}", new())));
        let here = folder.path().join("here");
        let _watchdog = Watchdog::new(move || ends_of_logs(&here));
        Self { server: None, address: own_address(), env: Vec::new(), store, folder, _watchdog }
    }

    pub fn new() -> Self {
        Self::with_server(&[])
    }

    pub fn with_server(options: &[&str]) -> Self {
        let mut world = Self::without_server();
        world.start_server(options);
        world
    }

    /// A path in the folder where commands run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("here").join(name)
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("jobspace")
    }

    /// What takers and `--local` have in the temporary folder, apart from spools and what waits for the next taker.
    pub fn temporary(&self) -> Vec<PathBuf> {
        walkdir::WalkDir::new(self.folder.path().join("tmp"))
            .min_depth(1)
            .into_iter()
            .flatten()
            .map(|entry| entry.into_path())
            .filter(|path| {
                ["spool", "files"]
                    .iter()
                    .all(|kind| !path.to_string_lossy().contains(&format!("tmp/job-taker-{kind}")))
            })
            .collect()
    }

    /// The files below a folder of this world, such as `tmp`, `state` or `jobspace/files`.
    pub fn files_in(&self, folder: &str) -> Vec<PathBuf> {
        let entries = walkdir::WalkDir::new(self.folder.path().join(folder)).into_iter().flatten();
        entries.filter(|entry| entry.file_type().is_file()).map(|entry| entry.into_path()).collect()
    }

    /// Where the server keeps the file with this hash.
    pub fn stored(&self, hash: &str) -> PathBuf {
        self.files_in("jobspace/files")
            .into_iter()
            .find(|path| path.file_stem().is_some_and(|stem| stem == hash))
            .unwrap()
    }

    /// Shell code that adds a word to the file `name`.
    pub fn note(&self, name: &str, word: &str) -> String {
        format!("echo {word} >>{}", self.path(name).display())
    }

    /// Returns the file's absolute path.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path.to_str().unwrap().into()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// A command that finds our programs on PATH, and the server by the default data folder.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().env("PATH", search_path()).current_dir(self.path(""));
        command
            .env("XDG_DATA_HOME", self.folder.path())
            .env("XDG_STATE_HOME", self.folder.path().join("state"))
            .env("TMPDIR", self.folder.path().join("tmp"))
            .envs(self.env.iter().cloned())
            .stdin(Stdio::null());
        command
    }

    /// Starts a command whose standard error goes to the file `log`.
    pub fn spawn(&self, command: &mut Command, log: &str) -> Process {
        Process(
            command
                .stderr(File::options().create(true).append(true).open(self.path(log)).unwrap())
                .spawn()
                .unwrap(),
        )
    }

    /// Kills the server, if one runs, and starts one on the same data and address.
    pub fn start_server(&mut self, options: &[&str]) {
        self.start_server_as(self.command("space-server").args(options));
    }

    pub fn start_server_as(&mut self, command: &mut Command) {
        self.server = None;
        command.args(&self.store);
        let starts = self.read("server.log").matches("listening").count();
        let mut server = self.spawn(command.args(["--listen", &self.address.to_string()]), "server.log");
        until("the server listens", || {
            assert!(server.0.try_wait().unwrap().is_none(), "{}", self.read("server.log"));
            (self.read("server.log").matches("listening").count() > starts).then_some(())
        });
        self.server = Some(server);
        if self.store.is_some() {
            // It takes the space over from its predecessor only after it listens.
            self.client().info().unwrap();
        }
    }

    /// Kills the server, and has all that it has stored checked.
    pub fn check(&mut self) {
        self.server = None;
        let check = || Ran::of(self.command("space-server").arg("check").args(&self.store), b"");
        until("the database has noticed", || Some(check()).filter(|ran| !ran.stderr.contains("is using")))
            .ok();
    }

    pub fn access(&self) -> AccessFile {
        toml::from_str(&fs::read_to_string(self.data().join("access.toml")).unwrap()).unwrap()
    }

    pub fn client(&self) -> Client {
        Client::new(Access::from_file(self.data().join("access.toml")).unwrap()).unwrap()
    }

    /// Creates a token with these options of `space token create`, and the access file `NAME.toml`.
    pub fn enrol(&self, name: &str, options: &str) -> String {
        self.sh(&format!("space token create {name} {options} --access-file {name}.toml")).ok().trim().into()
    }

    /// Runs a line of shell with the access file `NAME.toml`.
    pub fn sh_as(&self, name: &str, line: &str) -> Ran {
        self.sh(&format!("export SPACE_ACCESS={name}.toml; {line}"))
    }

    /// Starts a taker, and returns once it has joined. Its log is `NAME.log`.
    pub fn taker(&self, name: &str, options: &[&str]) -> Process {
        self.taker_as(name, self.command("job-taker").args(options))
    }

    /// The same with a site file, which is kept as `NAME.site`.
    pub fn site(&self, name: &str, text: &str) -> Process {
        self.taker(name, &["--config", &self.write(&format!("{name}.site"), text)])
    }

    /// Returns once the output of a line of shell has these words.
    #[track_caller]
    pub fn shows(&self, line: &str, words: &str) -> String {
        until(&format!("`{line}` shows {words:?}"), || {
            Some(self.sh(line).stdout).filter(|output| output.contains(words))
        })
    }

    pub fn taker_as(&self, name: &str, command: &mut Command) -> Process {
        let log = format!("{name}.log");
        let joins = self.read(&log).matches("connected").count();
        let mut taker = self.spawn(command.args(["--name", name]), &log);
        until("a taker joins", || {
            assert!(taker.0.try_wait().unwrap().is_none(), "{}", self.read(&log));
            (self.read(&log).matches("connected").count() > joins).then_some(())
        });
        taker
    }

    pub fn space(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.command("space").args(arguments), b"")
    }

    /// Runs a line of shell, which keeps the quoting of long command lines readable.
    pub fn sh(&self, line: &str) -> Ran {
        Ran::of(self.command("sh").args(["-c", line]), b"")
    }

    /// The words of a file, once it has this many.
    pub fn words(&self, name: &str, count: usize) -> Vec<String> {
        let words = || self.read(name).split_whitespace().map(String::from).collect::<Vec<_>>();
        until(&format!("{name} has {count} words"), || Some(words()).filter(|words| words.len() >= count))
    }

    /// Shell code that waits until the test has written the file `name`.
    pub fn gate(&self, name: &str) -> String {
        format!("until [ -e {} ]; do sleep 0.05; done", self.path(name).display())
    }

    /// Serves the folder `web` with GET and PUT, and returns its URL.
    pub fn nginx(&self) -> (Process, String) {
        let address = own_address();
        let nginx = self.nginx_with(
            address,
            "",
            "root web; dav_methods PUT; create_full_put_path on; location /away { return 302 http://localhost:1/; }",
        );
        (nginx, format!("http://{address}"))
    }

    /// Starts nginx with these options for `listen`, and these further lines for its server.
    pub fn nginx_with(&self, address: SocketAddr, listen: &str, lines: &str) -> Process {
        let here = self.path("");
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path nginx;"))
            .concat();
        let server = format!("listen {address} {listen}; client_max_body_size 0; {lines}");
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}} http {{ access_log off; sendfile on; {temporary} server {{ {server} }} }}"
        );
        let nginx = self.spawn(
            self.command("nginx").arg("-p").arg(here).args([
                "-e",
                "stderr",
                "-c",
                &self.write("nginx.conf", settings),
            ]),
            "nginx.log",
        );
        until("nginx listens", || std::net::TcpStream::connect(address).ok());
        nginx
    }
}

fn ends_of_logs(folder: &Path) -> String {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let end = |log: PathBuf| {
        let text = fs::read_to_string(&log).unwrap_or_default();
        format!(
            "--- {}\n{}\n",
            log.display(),
            &text[text.floor_char_boundary(text.len().saturating_sub(2000))..]
        )
    };
    files.filter(|path| path.extension().is_some_and(|ending| ending == "log")).map(end).collect()
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            print!("{}", ends_of_logs(&self.path("")));
        }
    }
}

/// Bytes that neither compress nor repeat.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
