//! A folder in which programs run on what a crash has left, with or without a record of their calls.

use super::disk::{Crash, Disk};
use super::model::{self, State, Step};
use super::points::{Outcome, Run};
use super::trace::{self, Call};
use rustix::process::Signal;
use space_client::Access;
use space_client::blocking::Client;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use test_support::world::{Process, Ran};

/// Every few commits are merged, and sled is reopened after every few merges.
const THRESHOLDS: &str = "6000,12000";

pub struct Rig {
    folder: tempfile::TempDir,
    pub thresholds: &'static str,
}

pub struct Server {
    process: Process,
    is_traced: bool,
    pub client: Client,
    /// The lines of its log.
    pub log: mpsc::Receiver<String>,
}

impl Server {
    fn end(&mut self, signal: Signal) {
        if self.is_traced {
            trace::end(&mut self.process, signal);
        } else {
            self.process.0.kill().and_then(|()| self.process.0.wait()).unwrap();
        }
    }

    pub fn kill(&mut self) {
        self.end(Signal::KILL);
    }

    pub fn observe(&self) -> Outcome<State> {
        model::observe(&self.client)
            .map_err(|error| format!("{error}\n{}", self.log.try_iter().collect::<Vec<_>>().join("\n")))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Rig {
    /// Its own syncs decide nothing, so it lies in memory where it can.
    pub fn new() -> Self {
        Self::within(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap())
    }

    /// Real syncs take time, in which kills can land.
    pub fn on_disk() -> Self {
        Self::within(tempfile::tempdir().unwrap())
    }

    fn within(folder: tempfile::TempDir) -> Self {
        let rig = Self { folder, thresholds: THRESHOLDS };
        std::fs::create_dir(rig.root()).unwrap();
        rig
    }

    /// The folder that crashes.
    pub fn root(&self) -> PathBuf {
        self.folder.path().join("root")
    }

    fn trace(&self) -> PathBuf {
        self.folder.path().join("trace")
    }

    fn command(&self, is_traced: bool) -> Command {
        let program = Path::new(env!("CARGO_BIN_EXE_space-server"));
        let mut command = Command::new(if is_traced { Path::new("/usr/bin/strace") } else { program });
        if is_traced {
            command.args(trace::arguments(&self.trace())).arg(program);
        }
        // With this search path the server need not start anew to keep sled from running `sync`.
        command.env_clear().envs([
            ("SPACE_TEST_THRESHOLDS", self.thresholds),
            ("SPACE_LOG", "debug"),
            ("PATH", "/nonexistent"),
        ]);
        command.arg("--data").arg(self.root().join("data")).current_dir(self.root());
        command
    }

    /// Returns once its log has these words.
    fn spawn(&self, is_traced: bool, words: &str) -> Outcome<(Process, mpsc::Receiver<String>)> {
        let mut command = self.command(is_traced);
        let mut process =
            Process(command.args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap());
        let ((sender, log), stderr) = (mpsc::channel(), BufReader::new(process.0.stderr.take().unwrap()));
        std::thread::spawn(move || {
            stderr.lines().map_while(Result::ok).for_each(|line| _ = sender.send(line))
        });
        let mut lines = String::new();
        while !lines.contains(words) {
            lines += &log
                .recv_timeout(Duration::from_secs(60))
                .map_err(|_| format!("the server does not start:\n{lines}"))?;
            lines.push('\n');
            // It would try again for ever.
            (!lines.contains("trying again")).then_some(()).ok_or_else(|| lines.clone())?;
        }
        Ok((process, log))
    }

    /// With the usual thresholds, a start does not go on to merge.
    pub fn without_merges() -> Self {
        Self { thresholds: "8388608,16777216", ..Self::new() }
    }

    pub fn kill_while_starting(&self, delay: Duration) {
        let _process = self.spawn(false, "opening sled").unwrap();
        std::thread::sleep(delay);
    }

    pub fn start(&self, is_traced: bool) -> Outcome<Server> {
        let (process, log) = self.spawn(is_traced, "listening")?;
        let access = Access::from_file(self.root().join("data/access.toml")).unwrap();
        let client = Client::new(access).unwrap().with_patience(Duration::ZERO);
        Ok(Server { process, is_traced, client, log })
    }

    /// Starts a server twice, since a start can work from memory and spoil the next.
    pub fn restart_twice(&self, allowed: &[State]) -> Outcome<State> {
        let state = self.start(false)?.observe()?;
        model::expect(&state, allowed)?;
        model::expect(&self.start(false)?.observe()?, std::slice::from_ref(&state)).map(|()| state)
    }

    /// Records a server that starts on this disk and takes these steps. Returns also what it held before them.
    pub fn record_server(&self, disk: Disk, steps: &[Step]) -> Outcome<(Run, State)> {
        disk.image(Crash::Kill).write(&self.root());
        let (mut server, mut lease) = (self.start(true)?, String::new());
        let state = server.observe()?;
        // The reply to this marks the one before it as an acknowledgement.
        let mark = || server.client.ready(None).map_err(|error| error.to_string());
        mark()?;
        for step in steps {
            step.send(&server.client, &mut lease).map_err(|error| format!("{step:?}: {error}"))?;
            mark()?;
        }
        server.end(Signal::TERM);
        let (calls, mut acknowledgements, mut last_reply) =
            (trace::read(&self.trace(), &self.root()), Vec::new(), 0);
        for (count, call) in (1..).zip(&calls) {
            match call {
                Call::Output(bytes) if bytes.ends_with(b"\r\n\r\nok\n") => acknowledgements.push(last_reply),
                Call::Output(bytes) if bytes.starts_with(b"HTTP/1.1") => last_reply = count,
                _ => {}
            }
        }
        assert_eq!(acknowledgements.len(), steps.len() + 1);
        Ok((Run::new(disk, calls, acknowledgements, &self.root()), state))
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.command(false).args(arguments), b"")
    }

    /// Records a task on this disk. Its last message is its acknowledgement.
    pub fn record_task(&self, disk: Disk, arguments: &[&str]) -> Outcome<Run> {
        disk.image(Crash::Kill).write(&self.root());
        let ran = Ran::of(self.command(true).args(arguments), b"");
        (ran.code == Some(0)).then_some(()).ok_or(ran.stderr)?;
        let calls = trace::read(&self.trace(), &self.root());
        let last = calls.iter().rposition(|call| matches!(call, Call::Output(_))).unwrap();
        Ok(Run::new(disk, calls, vec![last + 1], &self.root()))
    }
}
