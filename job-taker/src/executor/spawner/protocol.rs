//! The messages between the taker and its spawner, encoded as length-prefixed MessagePack.

use crate::executor::messages::Launch;
use crate::executor::threads::Threads;
use crate::os::host::{self, free_disk};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use space_model::spec::Resources;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The spawner's `argv[0]`.
pub const NAME: &str = "job-taker-spawner";

/// The first message.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub root: PathBuf,
    /// Unless this is set, the spawner removes `root` when it exits.
    pub keeps_root: bool,
    /// Where the jobs get their `TMPDIR`s. Unless it is the root, the spawner always removes it.
    pub scratch: PathBuf,
    pub grace: Duration,
    pub worker_idle: Duration,
    pub max_output: u64,
    /// The most cores that the running jobs may have in total.
    pub cpus: u64,
    /// The memory that they may use together.
    pub memory: u64,
    /// The environment that every job starts from.
    pub env: BTreeMap<OsString, OsString>,
}

impl Settings {
    /// The jobs' `TMPDIR`s go below the taker's `TMPDIR`, or below `usual` if that is not set. This blocks.
    pub fn new(
        site: &crate::Site,
        (root, usual): (PathBuf, &Path),
        Resources { cpus, memory, .. }: Resources,
    ) -> Self {
        let mut env = crate::site::inherited_env(site);
        env.extend(Threads::new(&env).for_one_core());
        let parent = env.get(OsStr::new("TMPDIR")).map_or(usual, Path::new).canonicalize().ok();
        let scratch =
            parent.filter(|parent| *parent != root && Some(&**parent) != root.parent()).and_then(|parent| {
                // Jobs under other accounts must be able to traverse it.
                let scratch = tempfile::Builder::new().prefix("job-tmp-").tempdir_in(parent).ok()?;
                std::fs::set_permissions(&scratch, PermissionsExt::from_mode(0o711))
                    .ok()
                    .map(|()| scratch.keep())
            });
        let scratch = scratch.unwrap_or_else(|| root.clone());
        let max_output = site.max_output.unwrap_or_else(|| (free_disk(&root).unwrap_or(0) / 4).max(1 << 30));
        let worker_idle = site.worker_idle();
        // The kernel must not run out between two polls.
        let memory = memory.min(host::memory() / 10 * 9);
        Self {
            memory,
            root,
            keeps_root: false,
            scratch,
            grace: site.grace(),
            worker_idle,
            max_output,
            cpus,
            env,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum SpawnerCommand {
    Launch(Box<Launch>),
    /// Hand this job back, unless it has started.
    Withdraw(u64),
    Stop(u64),
    /// Write this job's output to its files from now on, however small it is.
    Spill(u64),
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = Vec::with_capacity(1024);
    frame.extend([0; 4]);
    rmp_serde::encode::write_named(&mut frame, message).map_err(io::Error::other)?;
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

/// Takes the first message out of the bytes received so far, if all of it is there.
pub fn decode<T: DeserializeOwned>(received: &mut bytes::BytesMut) -> io::Result<Option<T>> {
    let end = received
        .first_chunk()
        .map(|length| 4 + u32::from_le_bytes(*length) as usize)
        .filter(|end| *end <= received.len());
    end.map(|end| rmp_serde::from_slice(&received.split_to(end)[4..]).map_err(io::Error::other)).transpose()
}
