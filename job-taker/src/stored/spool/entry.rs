//! One lease's folder in the spool: `result.json`, and the outputs that have yet to be uploaded.

use crate::machine::disk::{sync_ancestors, sync_folder};
use crate::stored::Stamp;
use serde::{Deserialize, Serialize};
use space_model::wire::Finished;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

const FORMAT: u32 = 1;
pub const RESULT: &str = "result.json";
/// A copy can be given up after each so many bytes.
const COPY_STEP: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Record<T> {
    format: u32,
    /// Until the record is synced, it counts only during this boot of the machine.
    boot: Option<String>,
    has_files: bool,
    #[serde(flatten)]
    finished: T,
}

#[derive(Clone)]
pub struct Entry {
    pub finished: Finished,
    /// Its large outputs lie beside it, and the result names them in place of their hashes.
    pub has_files: bool,
}

fn boot() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into())
}

/// Treats a file that is gone as nothing to do. Its upload then fails the job by name.
fn unless_gone(done: io::Result<()>) -> io::Result<()> {
    done.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl Entry {
    /// None if this folder has no result, or one that did not reach the disk whole.
    pub fn read(folder: &Path) -> io::Result<Option<Self>> {
        let bytes = match fs::read(folder.join(RESULT)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            read => read?,
        };
        let Ok(stamp) = serde_json::from_slice::<Stamp>(&bytes) else { return Ok(None) };
        stamp.check("a result", FORMAT)?;
        let Record { boot: written_in, has_files, finished, .. } = serde_json::from_slice(&bytes)?;
        Ok((written_in.is_none() || written_in == boot()).then_some(Self { finished, has_files }))
    }

    fn outputs(&self, folder: &Path) -> impl Iterator<Item = PathBuf> {
        let contents = self.finished.result.contents().filter(|_| self.has_files);
        contents.filter_map(move |content| Some(folder.join(content.hash.as_ref()?)))
    }

    pub fn is_whole_in(&self, folder: &Path) -> bool {
        self.outputs(folder).all(|output| output.exists())
    }

    fn replace_record(&self, folder: &Path, boot: Option<String>) -> io::Result<()> {
        let (unfinished, is_synced) = (folder.join("unfinished"), boot.is_none());
        let record = Record { format: FORMAT, boot, has_files: self.has_files, finished: &self.finished };
        fs::create_dir_all(folder)?;
        let mut file = File::create(&unfinished)?;
        io::Write::write_all(&mut file, &serde_json::to_vec(&record)?)?;
        if is_synced {
            file.sync_all()?;
        }
        fs::rename(unfinished, folder.join(RESULT))
    }

    /// It then outlives the taker, but not the machine's boot.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        self.replace_record(folder, boot())
    }

    /// Syncs all up to the folder's own name. The record comes last, so that it never names an output
    /// that is not on the disk.
    pub fn write_synced(&self, folder: &Path) -> io::Result<()> {
        for output in self.outputs(folder) {
            unless_gone(File::open(&output).and_then(|file| file.sync_all()))?;
            if let Ok(target) = output.read_link() {
                unless_gone(sync_ancestors(&target))?;
            }
        }
        if self.has_files {
            unless_gone(sync_folder(folder))?;
        }
        self.replace_record(folder, None)?;
        folder.ancestors().take(2).try_for_each(sync_folder)
    }

    /// Gives the folder `to` the outputs that are in `from`, which keeps them too.
    pub fn copy_outputs(&self, from: &Path, to: &Path, is_unwanted: &AtomicBool) -> io::Result<()> {
        fs::create_dir_all(to)?;
        for (from, copy) in self.outputs(from).zip(self.outputs(to)) {
            match from.read_link() {
                Ok(target) => std::os::unix::fs::symlink(target, copy)?,
                Err(_) if !from.exists() || fs::hard_link(&from, &copy).is_ok() => {}
                Err(_) => {
                    let source = File::open(&from)?;
                    // The disk may hold the user's home, which a server's outage must not fill.
                    let size = source.metadata()?.len();
                    if crate::machine::detect::free_disk(to).is_some_and(|free| size > free / 2) {
                        return Err(io::Error::other("an output would take over half of the free disk"));
                    }
                    let mut copy = File::create(copy)?;
                    while io::copy(&mut (&source).take(COPY_STEP), &mut copy)? > 0 {
                        if is_unwanted.load(Ordering::Relaxed) {
                            return Err(io::ErrorKind::Interrupted.into());
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
