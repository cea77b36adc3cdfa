//! The folder through which a taker and one of its batch jobs communicate. It needs no network, and survives a crash of either.
//!
//! The folder belongs to the batch job's account. So the taker accesses it only with that account's rights, and trusts its
//! contents no more than the job's owner. All methods block.
//!
//! A batch job may run a different version than its taker, since either can be upgraded while the job waits or runs. So later
//! versions must keep writing to each mailbox in the format of its [`Instructions`] file.

use crate::executor::messages::{Ended, Launch};
use crate::os::disk::store;
use crate::site::ProtectedPaths;
use crate::stored::Stamp;
use rustix::fs::OFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use space_model::spec::Resources;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

/// The format version of the records in the mailbox and in its parent folder.
const FORMAT: u32 = 1;
/// The most bytes to read from a file that a job's account can write.
const MOST_BYTES: u64 = 64 << 20;

/// Files that the taker writes: the [`Instructions`], a pilot's access file, and a [`space_client::Stop`].
pub const INSTRUCTIONS_FILE: &str = "brief";
pub const ACCESS: &str = "access.toml";
pub const ORDER: &str = "order";
/// Files that a job's node writes: its output streams, the inodes that it has open for writing, and its [`Outcome`].
pub const STREAMS: &str = "streams";
pub const WRITING: &str = "writing";
pub const OUTCOME: &str = "outcome";
/// Files that a pilot writes: `joined` once it has reached the server, `worked` once it has got a job, and `busy`, which keeps
/// changing while any of its nodes has a job. On exit, each node writes a file named `left.*`, which holds its error, if any.
pub const JOINED: &str = "joined";
pub const WORKED: &str = "worked";
pub const BUSY: &str = "busy";
pub const LEFT: &str = "left";
/// A pilot's node writes a [`crate::site::TimeWanted`] to a file named `wants.*`. The taker answers with the pilot's new time.
pub const WANTS: &str = "wants.";
pub const EXTENDED: &str = "extended";

/// A symbolic link that both sides race to create. The batch job links to its id, and the taker to `withdrawn` to stop the start.
const CLAIM: &str = "claim";
pub const WITHDRAWN: &str = "withdrawn";

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    content: T,
}

#[derive(Serialize, Deserialize)]
pub struct Instructions {
    /// The site file, adapted for a compute node.
    pub site: String,
    pub task: NodeTask,
}

#[derive(Serialize, Deserialize)]
pub enum NodeTask {
    Job {
        launch: Box<Launch>,
        has_checkpoints: bool,
        #[serde(default)]
        shared_folders: space_model::spec::SharedFolders,
        /// The number of GPUs on each node.
        #[serde(default)]
        gpus: u64,
        #[serde(default)]
        per_node: Option<u64>,
    },
    Pilot {
        of: String,
        share: Resources,
        #[serde(rename = "guarded")]
        protected_paths: ProtectedPaths,
        #[serde(default)]
        is_shortened: bool,
        #[serde(default)]
        may_extend: bool,
    },
    /// Only tests whether a pilot could reach the server.
    Reach,
    /// Only tests whether a batch job starts and gets these resources on each node.
    Trial(Resources),
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub ended: Ended,
    /// The batch system has signalled the batch job.
    pub was_interrupted: bool,
}

/// A snapshot of the file names and the claim in a mailbox.
#[derive(Default)]
pub struct MailboxListing {
    pub claim: Option<String>,
    names: HashSet<String>,
}

impl MailboxListing {
    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// The rest of each name that starts with this.
    pub fn ending_after<'a>(&'a self, start: &'a str) -> impl Iterator<Item = String> + use<'a> {
        self.names.iter().filter_map(move |name| name.strip_prefix(start)).map(String::from)
    }

    pub fn exit_files(&self) -> Vec<String> {
        self.names.iter().filter(|name| name.starts_with(LEFT)).cloned().collect()
    }
}

#[derive(Clone)]
pub struct Mailbox(pub PathBuf);

impl Mailbox {
    /// Lists the mailbox. Reading the folder refreshes the NFS cache, which looking up a single file would not.
    pub fn look(&self) -> io::Result<MailboxListing> {
        let mut names = HashSet::new();
        for entry in fs::read_dir(&self.0)?.take(100_000) {
            names.extend(entry?.file_name().into_string());
        }
        // A file server's listing may skip a name while other entries change.
        if !names.contains(INSTRUCTIONS_FILE)
            && !self.0.join(INSTRUCTIONS_FILE).try_exists().is_ok_and(|exists| !exists)
        {
            names.insert(INSTRUCTIONS_FILE.into());
        }
        Ok(MailboxListing { names, claim: self.claimant() })
    }

    /// Reads the claim. It is sanitized because the id goes into commands, where it must be one word and not an option.
    fn claimant(&self) -> Option<String> {
        let id = fs::read_link(self.0.join(CLAIM)).ok()?.to_string_lossy().into_owned();
        Some(
            id.chars()
                .filter(|c| c.is_ascii_alphanumeric() || "._-[]".contains(*c))
                .skip_while(|c| *c == '-')
                .take(100)
                .collect(),
        )
    }

    /// Tries to create the claim. Returns the existing claim if somebody else was first.
    pub fn claim(&self, id: &str) -> io::Result<Option<String>> {
        let before = self.look()?.claim;
        match std::os::unix::fs::symlink(id, self.0.join(CLAIM)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                // NFS also reports this for our own link if it had to resend the request.
                let first = self.look()?.claim.unwrap_or_default();
                Ok((before.is_some() || first != id).then_some(first))
            }
            made => made.map(|()| None),
        }
    }

    pub fn open(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::NOCTTY;
        let file = File::options().read(true).custom_flags(flags.bits() as i32).open(self.0.join(name))?;
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other(format!("{name} is not a plain file")))
        }
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        store(&self.0.join(name), bytes.as_ref())
    }

    pub fn put(&self, name: &str, content: &impl Serialize) -> io::Result<()> {
        self.write(
            name,
            rmp_serde::to_vec_named(&Envelope { format: FORMAT, content }).map_err(io::Error::other)?,
        )
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> io::Result<T> {
        self.get_up_to(name, MOST_BYTES)
    }

    pub fn get_up_to<T: DeserializeOwned>(&self, name: &str, most_bytes: u64) -> io::Result<T> {
        let mut bytes = Vec::new();
        self.open(name)?.take(most_bytes).read_to_end(&mut bytes)?;
        let stamp: Stamp = rmp_serde::from_slice(&bytes).map_err(io::Error::other)?;
        stamp.check(format_args!("its {name}"), FORMAT)?;
        rmp_serde::from_slice(&bytes).map(|Envelope { content, .. }| content).map_err(io::Error::other)
    }

    fn tail(&self, name: &str, length: u16) -> Option<Vec<u8>> {
        let (mut file, mut bytes) = (self.open(name).ok()?, Vec::new());
        file.seek(SeekFrom::End(-i64::from(length))).ok();
        file.take(length.into()).read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    /// The last lines of a text file, joined into one.
    pub fn end_of(&self, name: &str) -> Option<String> {
        Some(space_model::job::end_of(&self.tail(name, 500)?)?.replace('\n', "; "))
    }

    /// The last warnings and errors in a job-taker log.
    pub fn warnings(&self, name: &str) -> Vec<String> {
        let bytes = self.tail(name, 8 << 10).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        text.lines()
            .filter_map(|line| Some(line.split_once(" WARN ").or(line.split_once(" ERROR "))?.1.into()))
            .collect()
    }
}

/// The start of the error message of a pilot that got fewer resources than it asked for.
pub const LACKING: &str = "its node has only";

#[cfg(test)]
mod tests {
    use super::super::folder::Purpose;
    use super::*;
    use serde_json::{Value, json};
    use space_client::Stop;

    fn received<T: DeserializeOwned>(format: u32, content: Value) -> io::Result<T> {
        let folder = tempfile::tempdir()?;
        let (mailbox, letter) =
            (Mailbox(folder.path().into()), json!({ "format": format, "content": content }));
        mailbox.write("letter", rmp_serde::to_vec_named(&letter).unwrap())?;
        mailbox.get("letter")
    }

    /// The records are written out by hand, so that an incompatible change to any type in them fails this test.
    #[test]
    fn the_first_format_is_read() {
        let instructions =
            |task| received::<Instructions>(1, json!({ "site": "", "task": task })).unwrap().task;
        let (text, time) = (json!({ "Unix": [120] }), json!({ "secs": 60, "nanos": 0 }));
        let launch = json!({
            "run": 1, "cpus": 2, "patience": null, "command": [text], "account": null, "env": {},
            "epilogue": null, "folder": text, "cwd": text, "keep_folder": true,
            "streams": [null, text, null], "limits": {}, "time": time,
        });
        let job = instructions(json!({ "Job": { "launch": launch, "has_checkpoints": false } }));
        assert!(
            matches!(job, NodeTask::Job { launch, .. } if launch.command == ["x"] && launch.time.is_some())
        );
        let (share, protected_paths) =
            (json!({ "cpus": 2 }), json!({ "protected": ["/a"], "workplaces": [] }));
        let pilot =
            instructions(json!({ "Pilot": { "of": "north", "share": share, "guarded": protected_paths } }));
        assert!(matches!(pilot, NodeTask::Pilot { share, .. } if share.cpus == 2));

        assert_eq!(received::<Stop>(1, json!("drain")).unwrap(), Stop::Drain);
        let stream = json!({ "bytes": null, "dropped": 0 });
        let ended =
            json!({ "result": { "exit_code": 3 }, "stdout": stream, "stderr": stream, "folder_left": true });
        let outcome: Outcome = received(1, json!({ "ended": ended, "was_interrupted": false })).unwrap();
        assert_eq!(outcome.ended.result.exit_code, Some(3));

        let size = json!({ "owner": null, "tags": ["ssd"], "nodes": 2, "share": share });
        let record = received(1, json!({ "Pilot": size })).unwrap();
        assert!(matches!(record, Purpose::Pilot(size) if size.nodes == 2));
        let job = json!({ "lease": "a", "id": "1.1", "index": 1, "attempt": 1, "owner": "ann", "spec": { "executable": "x" } });
        let record = received(1, json!({ "Job": [job, { "before": {}, "doomed": [] }] })).unwrap();
        assert!(matches!(record, Purpose::Job(job, _, None) if job.lease == "a"));
    }

    #[test]
    fn a_newer_format_is_refused_whatever_its_shape() {
        for content in [json!("drain"), json!({ "Pause": [1] })] {
            let error = received::<Stop>(99, content).unwrap_err().to_string();
            assert!(error.contains("has format 99"), "{error}");
        }
    }
}
