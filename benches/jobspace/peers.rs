//! The other systems, as found on PATH.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use test_support::world::{Process, World, own_address, until};

const ISOLATED: &str = "JOBSPACE_BENCH_ISOLATED";

fn on_path(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

pub fn find(name: &str) -> Option<PathBuf> {
    let found = on_path(name);
    if found.is_none() {
        println!("  {name}: absent");
    }
    found
}

/// HyperQueue listens on every address, and Ray, Parsl and Dask probe the network. So with any of them the whole run moves into a namespace that has only loopback.
pub fn isolate() {
    let unshare = |then: &str| {
        let mut command = Command::new("unshare");
        command.args([
            if rustix::process::geteuid().is_root() { "-n" } else { "-rn" },
            "sh",
            "-c",
            &format!("ip link set lo up && {then}"),
            "sh",
        ]);
        command
    };
    if ["hq", "ray", "parsl-perf", "dask"].into_iter().any(|peer| on_path(peer).is_some())
        && std::env::var_os(ISOLATED).is_none()
        && unshare("true").status().is_ok_and(|status| status.success())
    {
        panic!("{}", unshare("exec \"$@\"").args(std::env::args_os()).env(ISOLATED, "1").exec());
    }
}

/// A server with its journal, which it does not sync for each job.
pub struct HyperQueue {
    pub world: World,
    program: PathBuf,
    pub server: Option<Process>,
    pub worker: Option<Process>,
}

impl HyperQueue {
    /// `worker` is `hq`, or `hq-zero` for a build whose worker starts no process.
    pub fn start(worker: &str, cpus: u32) -> Option<Self> {
        let (program, workers_program) = (find("hq")?, find(worker)?);
        if std::env::var_os(ISOLATED).is_none() {
            println!("  hq: left out, since no network namespace can be made for it");
            return None;
        }
        let mut hq = Self { world: World::without_server(), program, server: None, worker: None };
        hq.start_server();
        let worker = format!(
            "worker start --cpus {cpus} --detect-resources none --overview-interval 0s --hostname localhost"
        );
        hq.worker = Some(hq.world.spawn(&mut hq.command_of(&workers_program, &worker), "worker.log"));
        hq.run("worker wait 1");
        Some(hq)
    }

    fn command(&self, words: &str) -> Command {
        self.command_of(&self.program, words)
    }

    fn command_of(&self, program: &Path, words: &str) -> Command {
        let mut command = self.world.command(program);
        command
            .args(words.split(' '))
            .env("HQ_SERVER_DIR", self.world.path("hq"))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
    }

    pub fn run(&self, words: &str) {
        assert!(self.command(words).status().unwrap().success(), "hq {words}");
    }

    /// The seconds that one job takes. `--wait` can miss the end of a short job and hang; such a run counts for nothing.
    pub fn time_one_job(&self) -> Option<f64> {
        let (mut command, (done, waiting)) =
            (self.command("submit --stderr none --wait date"), std::sync::mpsc::channel::<()>());
        let start = std::time::Instant::now();
        let mut child = command.spawn().unwrap();
        let process = rustix::process::Pid::from_child(&child);
        std::thread::spawn(move || {
            if waiting.recv_timeout(std::time::Duration::from_millis(500))
                == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                rustix::process::kill_process(process, rustix::process::Signal::KILL).ok();
            }
        });
        let seconds = child.wait().unwrap().success().then(|| start.elapsed().as_secs_f64());
        drop(done);
        seconds
    }

    /// Returns once it answers.
    pub fn start_server(&mut self) {
        let open =
            "--disable-client-authentication-and-encryption --disable-worker-authentication-and-encryption";
        self.server = Some(self.world.spawn(
            &mut self.command(&format!("server start --host localhost --journal journal {open}")),
            "server.log",
        ));
        until("hq has started", || self.world.path("hq/hq-current/access.json").exists().then_some(()));
        until("hq answers", || self.command("server info").status().unwrap().success().then_some(()));
    }

    pub fn stop_server(&mut self) {
        self.run("server stop");
        self.server.take().unwrap().exit_code();
        std::fs::remove_dir_all(self.world.path("hq")).unwrap();
    }
}

pub struct Beanstalkd {
    pub address: SocketAddr,
    _process: Process,
    _world: World,
}

impl Beanstalkd {
    /// In memory, or syncing each write.
    pub fn start(syncs: bool) -> Option<Self> {
        let (world, address) = (World::without_server(), own_address());
        let mut command = world.command(find("beanstalkd")?);
        command.args(["-l", &address.ip().to_string(), "-p", &address.port().to_string()]);
        let process = world.spawn(command.args(if syncs { &["-b", ".", "-f", "0"][..] } else { &[] }), "log");
        until("beanstalkd listens", || std::net::TcpStream::connect(address).ok());
        Some(Self { address, _process: process, _world: world })
    }
}
