//! The taker's handle to the spawner process: sends it commands and dispatches its updates.

use super::protocol::{NAME, Settings, SpawnerCommand, decode, encode};
use crate::error::Context;
use crate::executor::Backend;
use crate::executor::messages::{Launch, Update, spill_path};
use crate::os::processes::{self, FileId};
use space_client::{Access, Stream};
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::mpsc;

enum Request {
    Command(SpawnerCommand, Option<(u64, mpsc::UnboundedSender<Update>)>),
    Close,
}

pub struct Spawner {
    requests: mpsc::UnboundedSender<Request>,
    root: std::path::PathBuf,
}

/// For each run number, the channel for its updates, and its process id once it has started.
type Listeners = std::sync::Mutex<HashMap<u64, (mpsc::UnboundedSender<Update>, Option<u32>)>>;

impl Spawner {
    pub async fn start(settings: &Settings) -> io::Result<Self> {
        Self::spawn(settings)
            .await
            .context(|error| format!("cannot start the process that starts jobs: {error}"))
    }

    async fn spawn(settings: &Settings) -> io::Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let theirs = theirs.into_std()?;
        theirs.set_nonblocking(false)?;
        let mut command = tokio::process::Command::new(processes::OWN_PROGRAM);
        command.arg0(NAME).stdin(OwnedFd::from(theirs)).stdout(std::process::Stdio::null()).process_group(0);
        Access::VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        let mut child = command.spawn()?;
        drop(command);
        ours.write_all(&encode(settings)?).await?;
        let (requests, mut inbox) = mpsc::unbounded_channel();
        let root = settings.root.clone();
        tokio::spawn(async move {
            let (reader, mut writer) = ours.into_split();
            let listeners = Listeners::default();
            let writing = async {
                let (mut requests, mut open) = (Vec::new(), true);
                while open && inbox.recv_many(&mut requests, 64).await > 0 {
                    let mut bytes = Vec::new();
                    for request in requests.drain(..) {
                        let Request::Command(message, listener) = request else {
                            open = false;
                            break;
                        };
                        if let (Some((run, listener)), Ok(mut listeners)) = (listener, listeners.lock()) {
                            listeners.insert(run, (listener, None));
                        }
                        bytes.extend(encode(&message)?);
                    }
                    writer.write_all(&bytes).await?;
                }
                writer.shutdown().await?;
                std::future::pending::<io::Result<()>>().await
            };
            tokio::select! {
                _ = writing => {}
                _ = read(reader, &listeners) => {}
            }
            drop(writer);
            if !child.wait().await.is_ok_and(|status| status.success()) {
                let orphaned =
                    listeners.into_inner().unwrap_or_default().into_values().filter_map(|(_, pid)| pid);
                orphaned.for_each(|pid| processes::signal_group(pid as i32, rustix::process::Signal::KILL));
                // The spawner may have died before it reported its latest jobs.
                processes::kill_all_in(&root);
            }
            drop(inbox);
        });
        Ok(Self { requests, root: settings.root.clone() })
    }

    /// Completes when the spawner and all the jobs' processes have ended.
    pub async fn gone(&self) {
        self.requests.closed().await;
    }

    pub fn is_gone(&self) -> bool {
        self.requests.is_closed()
    }

    pub async fn close(&self) {
        self.requests.send(Request::Close).ok();
        self.gone().await;
    }
}

impl Backend for Spawner {
    fn folder(&self, run: u64) -> std::path::PathBuf {
        self.root.join(run.to_string())
    }

    fn launch(&self, launch: Launch) -> mpsc::UnboundedReceiver<Update> {
        let (listener, updates) = mpsc::unbounded_channel();
        let run = launch.run;
        self.requests
            .send(Request::Command(SpawnerCommand::Launch(Box::new(launch)), Some((run, listener))))
            .ok();
        updates
    }

    fn stop(&self, run: u64) {
        self.requests.send(Request::Command(SpawnerCommand::Stop(run), None)).ok();
    }

    fn withdraw(&self, run: u64) {
        self.requests.send(Request::Command(SpawnerCommand::Withdraw(run), None)).ok();
    }

    fn spill(&self, run: u64) {
        self.requests.send(Request::Command(SpawnerCommand::Spill(run), None)).ok();
    }

    fn open_stream(&self, run: u64, stream: Stream) -> io::Result<std::fs::File> {
        std::fs::File::open(spill_path(&self.root, run, stream.name()))
    }

    fn being_written(&self, process: u32) -> Vec<FileId> {
        processes::files_being_written(process)
    }
}

async fn read(mut reader: OwnedReadHalf, listeners: &Listeners) -> io::Result<()> {
    let mut received = bytes::BytesMut::new();
    loop {
        received.reserve(16 << 10);
        if reader.read_buf(&mut received).await? == 0 {
            return Ok(());
        }
        while let (Some((run, update)), Ok(mut listeners)) =
            (decode::<(u64, Update)>(&mut received)?, listeners.lock())
        {
            let Some((listener, _)) = listeners.remove(&run) else { continue };
            if let Update::Started(pid) = update {
                listeners.insert(run, (listener.clone(), Some(pid)));
            }
            listener.send(update).ok();
        }
    }
}
