//! Runs one of the site's commands, within a time limit.

use crate::error::Context;
use rustix::process::{Pid, Signal, kill_process_group};
use space_client::Access;
use space_model::slurm;
use space_model::units::format_duration;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::watch;

#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    /// The command cannot be started or waited for.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It was killed, and may have done its work all the same.
    #[error("{name} timed out after {}", format_duration(*.limit))]
    TimedOut { name: String, limit: Duration },
    /// It has exited with an error. The text is the end of what it printed.
    #[error("{0}")]
    Failed(String),
}

/// Looks on `PATH`, but not among the commands of our own Slurm front.
pub fn find(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .filter(|folder| !slurm::COMMANDS.contains(&program) || !folder.join(slurm::MARKER).exists())
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

pub fn command(words: &[String]) -> Command {
    let mut command = Command::new(words.first().map_or("", String::as_str));
    command.args(words.iter().skip(1)).process_group(0).stdout(Stdio::piped()).kill_on_drop(true);
    Access::VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    command.env(slurm::USE_REAL, "1");
    command
}

/// Kills a command's process group when it is dropped, unless the command has exited by itself.
struct Group {
    name: String,
    id: Option<Pid>,
}

impl Group {
    fn start(mut command: Command, stdin: Stdio) -> io::Result<(Child, Self)> {
        let name = command.as_std().get_program().to_string_lossy().into_owned();
        let child = command.stdin(stdin).stderr(Stdio::piped()).spawn();
        let child = child.context(|error| format!("{name} cannot be started: {error}"))?;
        let id = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok((child, Self { name, id }))
    }

    /// Waits for the command's `exit`, but no longer than `limit`.
    async fn wait<T>(
        &mut self,
        exit: impl Future<Output = io::Result<T>>,
        limit: Duration,
    ) -> Result<T, ToolError> {
        let Ok(exited) = tokio::time::timeout(limit, exit).await else {
            return Err(ToolError::TimedOut { name: self.name.clone(), limit });
        };
        let exited = exited.context(|error| format!("{}: {error}", self.name))?;
        self.id = None;
        Ok(exited)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.id.map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// Runs a command and returns its standard output.
pub async fn run(command: Command, input: &[u8], limit: Duration) -> Result<String, ToolError> {
    let (mut child, mut group) = Group::start(command, Stdio::piped())?;
    let stdin = child.stdin.take();
    let feeding = async move { stdin?.write_all(input).await.ok() };
    let output = group.wait(async { tokio::join!(feeding, child.wait_with_output()).1 }, limit).await?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let said = space_model::job::end_of(&output.stderr).or_else(|| space_model::job::end_of(&output.stdout));
    Err(ToolError::Failed(said.map_or_else(
        || format!("{} failed ({})", group.name, output.status),
        |said| said.replace('\n', "; "),
    )))
}

/// Keeps the end of what comes through a pipe, for as long as any process has it open.
fn follow(pipe: Option<impl AsyncRead + Unpin + Send + 'static>) -> watch::Receiver<Vec<u8>> {
    const KEPT: usize = 4096;
    let (sender, receiver) = watch::channel(Vec::new());
    tokio::spawn(async move {
        let (Some(mut pipe), mut piece) = (pipe, vec![0; KEPT]) else { return };
        while let Ok(length @ 1..) = pipe.read(&mut piece).await {
            sender.send_modify(|end| {
                end.extend(&piece[..length]);
                end.drain(..end.len().saturating_sub(KEPT));
            });
        }
    });
    receiver
}

/// Like [`run`], for a command that may print without end or start a daemon. It returns the end of the standard output.
pub async fn run_unattended(command: Command, limit: Duration) -> Result<String, ToolError> {
    /// How long the output is waited for after the exit, since a daemon keeps the pipes open.
    const LAST_OUTPUT: Duration = Duration::from_secs(1);
    let (mut child, mut group) = Group::start(command, Stdio::null())?;
    let mut streams = [follow(child.stdout.take()), follow(child.stderr.take())];
    let status = group.wait(child.wait(), limit).await?;
    let closed = futures_util::future::join_all(
        streams.iter_mut().map(|stream| async { stream.wait_for(|_| false).await.is_err() }),
    );
    tokio::time::timeout(LAST_OUTPUT, closed).await.ok();
    let [stdout, stderr] = streams.map(|stream| stream.borrow().clone());
    if status.success() {
        return Ok(String::from_utf8_lossy(&stdout).into());
    }
    let said = space_model::job::end_of(&stderr).map(|said| format!(": {}", said.replace('\n', "; ")));
    Err(ToolError::Failed(format!("{} failed ({status}){}", group.name, said.unwrap_or_default())))
}
