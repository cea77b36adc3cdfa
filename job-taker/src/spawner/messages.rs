//! The messages between the taker and its spawner, encoded as length-prefixed MessagePack.
//!
//! [`Launch`] and [`Ended`] are also stored in the mailboxes of batch jobs, so they are part of a stored format.

use crate::host::account::Account;
use crate::host::detect::free_disk;
use crate::job::threads::Threads;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use space_model::job::JobResult;
use space_model::spec::Limit;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The first message.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub root: PathBuf,
    /// Unless this is set, the spawner removes `root` when it exits.
    pub keeps_root: bool,
    /// Where the jobs get their `TMPDIR`s. Unless it is the root, the spawner always removes it.
    pub scratch: PathBuf,
    pub grace: Duration,
    pub max_output: u64,
    /// The most cores that the running jobs may have in total.
    pub cpus: u64,
    /// The environment that every job starts from.
    pub env: BTreeMap<OsString, OsString>,
}

impl Settings {
    /// The jobs' `TMPDIR`s go below the taker's `TMPDIR`, or below `usual` if that is not set. This blocks.
    pub fn new(site: &crate::Site, (root, usual): (PathBuf, &Path), cpus: u64) -> Self {
        let mut env = crate::job::command::inherited_env(site);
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
        Self { root, keeps_root: false, scratch, grace: site.grace(), max_output, cpus, env }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub run: u64,
    pub cpus: u64,
    /// It is handed back if it has to wait longer than this for its cores.
    pub patience: Option<Duration>,
    pub command: Vec<OsString>,
    /// None runs the job under the taker's account.
    pub account: Option<Account>,
    pub env: BTreeMap<OsString, OsString>,
    /// The site's epilogue, which runs after the job.
    pub epilogue: Option<Box<Launch>>,
    /// The job's own folder, which is created unless staging has done so.
    pub folder: OsString,
    pub cwd: OsString,
    /// Staging has created the folder, so the job must fail if it is missing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_inputs: bool,
    /// Its `TMPDIR`: a name in the spawner's scratch folder, or a whole path.
    #[serde(default)]
    pub temporary: Option<OsString>,
    /// Leave the folder to the taker even if it is empty.
    pub keep_folder: bool,
    /// Files for standard input, output and error.
    pub streams: [Option<OsString>; 3],
    pub limits: BTreeMap<Limit, u64>,
    pub time: Option<Duration>,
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

#[derive(Serialize, Deserialize)]
pub struct Captured {
    /// None if the output is in the stream's file.
    pub bytes: Option<Bytes>,
    pub dropped: u64,
}

/// What was interrupted when a job's leftover background processes were killed.
#[derive(Default, Serialize, Deserialize)]
pub struct Interrupted {
    /// They were still computing or writing.
    pub was_working: bool,
    /// What they had open for writing.
    pub files: Vec<OsString>,
}

impl Interrupted {
    pub fn has(&self, path: &Path) -> bool {
        self.files.iter().any(|file| file == path)
    }

    pub fn reason(file: Option<&str>) -> String {
        let what =
            file.map_or("was still working".into(), |file| format!("still had {file} open for writing"));
        format!(
            "it left a process behind that {what}, and had to be ended; let the job `wait` for its processes, or `kill` those that serve it"
        )
    }
}

/// What a job has left, beside its result.
#[derive(Default, Serialize, Deserialize)]
pub struct Remains {
    pub temporary: bool,
    pub cut: Interrupted,
}

/// Sent once none of the job's processes is left.
#[derive(Serialize, Deserialize)]
pub struct Ended {
    pub result: JobResult,
    pub stdout: Captured,
    pub stderr: Captured,
    pub folder_left: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remains: Option<Box<Remains>>,
}

impl Ended {
    pub fn unstarted(result: JobResult, folder_left: bool) -> Self {
        let empty = || Captured { bytes: Some(Bytes::new()), dropped: 0 };
        Self { result, stdout: empty(), stderr: empty(), folder_left, remains: None }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Update {
    Started(u32),
    /// The job's batch job, with this id, is queued or has started.
    Queued(String),
    Dispatched(String),
    Ended(Box<Ended>),
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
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
