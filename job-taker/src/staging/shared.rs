//! Stages the inputs that calls only read. All calls of one owner share one copy, so a call that finds it there touches no disk.

use super::{Cached, JobPaths, StagingContext};
use crate::error::{Context, JobError};
use crate::os::account::Account;
use crate::os::disk::{make_private, off_thread};
use space_model::spec::{Input, JobSpec, SHARED_INPUTS};
use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use xxhash_rust::xxh3::xxh3_128;

/// A copy is looked at again after this long, since a call or a cleaner of temporary folders may have changed it.
const TRUSTED: Duration = Duration::from_secs(1);
/// The most copies that are kept while no call uses them.
const KEPT: usize = 1024;

/// A file's inode, size and time of last change.
type Stamp = (u64, u64, i64, i64);

/// The state of a copy that has been made, and when that was last checked. A call holds this while it needs the copy.
type Copy = Arc<tokio::sync::Mutex<Option<(Stamp, Instant)>>>;

#[derive(Default)]
pub struct SharedInputs(Mutex<HashMap<PathBuf, Copy>>);

fn stamp(path: &Path) -> io::Result<Stamp> {
    path.symlink_metadata().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

/// The folder stays the taker's, so that no account can put a link in it.
fn copy_to(cached: &Cached, path: &Path, account: Option<&Account>) -> io::Result<Stamp> {
    let folder = path.parent().unwrap_or(path);
    make_private(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    cached.copy(&cached.open()?, file.as_file_mut())?;
    file.as_file().set_permissions(Permissions::from_mode(0o400))?;
    if let Some(account) = account {
        std::os::unix::fs::fchown(file.as_file(), Some(account.uid), Some(account.gid))?;
        fs::set_permissions(folder, Permissions::from_mode(0o711))?;
    }
    file.persist(path)?;
    stamp(path)
}

impl SharedInputs {
    fn copies(&self) -> MutexGuard<'_, HashMap<PathBuf, Copy>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Removes the unused copies that were checked longest ago, until the rest are within `most_bytes`.
    async fn trim(&self, most_bytes: u64) {
        let mut unused: Vec<_> = (self.copies().iter())
            .filter(|(_, copy)| Arc::strong_count(copy) == 1)
            .filter_map(|(path, copy)| Some((path.clone(), copy.clone().try_lock_owned().ok()?)))
            .collect();
        unused.sort_unstable_by_key(|(_, copy)| std::cmp::Reverse(copy.map(|(_, checked)| checked)));
        let mut bytes = 0;
        let fitting = unused.iter().take(KEPT).take_while(|(_, copy)| {
            bytes += copy.map_or(0, |((_, size, ..), _)| size);
            bytes <= most_bytes
        });
        let fitting = fitting.count();
        unused.drain(..fitting);
        // Each stays locked until its file is gone, so a call that wants it meanwhile makes it again.
        for (path, mut copy) in unused {
            *copy = None;
            tokio::fs::remove_file(&path).await.ok();
            drop(copy);
            let mut copies = self.copies();
            if copies.get(&path).is_some_and(|copy| Arc::strong_count(copy) == 1) {
                copies.remove(&path);
            }
        }
    }
}

impl StagingContext {
    /// A wrapper may hide all folders but the job's own, and a container does, so there each call gets its own copies.
    fn shares(&self, spec: &JobSpec) -> bool {
        spec.command.call.is_some() && self.site.wrapper.is_empty() && spec.command.image.is_none()
    }

    /// The inputs that go into the job's folder.
    pub fn own_inputs<'a>(&self, spec: &'a JobSpec) -> impl Iterator<Item = &'a Input> + use<'a> {
        let shares = self.shares(spec);
        spec.files
            .inputs
            .iter()
            .filter(move |input| (!shares || input.shared_hash().is_none()) && !spec.is_software(input))
    }

    /// Where a call finds its shared inputs.
    pub fn shared_folder(&self, paths: &JobPaths<'_>) -> PathBuf {
        match self.shares(paths.spec) {
            true => self.root.join(format!("shared-{:032x}", xxh3_128(paths.job.owner.as_bytes()))),
            false => paths.cwd.join(SHARED_INPUTS),
        }
    }
}

/// Makes sure that a call's shared inputs are in place. They stay until the returned value is dropped.
pub async fn stage_shared(context: &StagingContext, paths: &JobPaths<'_>) -> Result<Vec<Copy>, JobError> {
    let mut in_use = Vec::new();
    if !context.shares(paths.spec) {
        return Ok(in_use);
    }
    let folder = context.shared_folder(paths);
    for hash in paths.spec.files.inputs.iter().filter_map(Input::shared_hash) {
        let path = folder.join(hash);
        let copy = context.shared.copies().entry(path.clone()).or_default().clone();
        in_use.push(copy.clone());
        let mut state = copy.lock().await;
        if state.is_none_or(|(_, checked)| checked.elapsed() > TRUSTED) {
            let renewed = Box::pin(renew(context, paths, (hash, path), state.map(|(stamp, _)| stamp))).await;
            let renewed = renewed.context(|error| format!("the input {hash} cannot be staged: {error}"))?;
            *state = Some((renewed, Instant::now()));
        }
    }
    Ok(in_use)
}

/// Makes a copy, unless the one at `path` still has the stamp `known`.
async fn renew(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    (hash, path): (&str, PathBuf),
    known: Option<Stamp>,
) -> Result<Stamp, JobError> {
    let looked_at = path.clone();
    if let Some(known) = known
        && off_thread(move || stamp(&looked_at)).await.is_ok_and(|found| found == known)
    {
        return Ok(known);
    }
    let copy = |cached: Arc<Cached>| {
        let (path, account) = (path.clone(), paths.rights.account.clone());
        off_thread(move || copy_to(&cached, &path, account.as_ref()))
    };
    let client = context.client.for_lease(&paths.job.lease);
    let copied = context.cache.with(super::Origin::Space(&client), (&paths.job.owner, hash), copy).await;
    context.cache.trim().await;
    context.shared.trim(context.cache.limit / 4).await;
    copied
}
