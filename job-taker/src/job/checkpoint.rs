//! Saves a running job's restart files as a set that belongs together.
//!
//! The program does not say when a set is whole. So one is copied while none of its files is open
//! for writing, during the longest kind of pause that the program makes between changes, and it
//! counts only if nothing changed while it was copied.

use super::backend::Backend;
use super::workshop::Workshop;
use crate::machine::account::acting_as;
use crate::machine::disk::{off_thread, private_folder};
use crate::staging::{self, Found, Places, outlast};
use space_model::job::Content;
use space_model::spec::Output;
use space_model::wire::Assignment;
use space_model::{limits, units};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;
use tempfile::TempDir;
use tokio::time::{Instant, sleep, sleep_until};

const DEFAULT_PERIOD: Duration = Duration::from_secs(600);
/// Files that have rested this long are taken to be whole. It is also how long a busier program is watched.
const REST: Duration = Duration::from_secs(1);
/// Far above the coarseness of file times, so that a later write always shows.
const LOOK: Duration = Duration::from_millis(10);
/// A file that stays open this long is taken to be one that the program never closes.
const ALWAYS_OPEN: Duration = Duration::from_secs(60);
/// Small files travel with the list, up to this much in all.
const INLINE_TOTAL: u64 = 256 << 10;

/// How long before a limit of this length the last checkpoint is begun.
pub fn lead(limit: Duration) -> Duration {
    (limit / 10).clamp(2 * REST, Duration::from_secs(60)).min(limit / 2)
}

/// Each file's name, identity, size and time.
type State = Vec<(String, u64, u64, i64, i64)>;

fn state(found: &Found) -> State {
    found
        .iter()
        .map(|(name, (_, file))| (name.clone(), file.ino(), file.size(), file.mtime(), file.mtime_nsec()))
        .collect()
}

/// Whether the files that have just changed did so in the order in which they were created. If not,
/// the program is likely to be in the middle of a set.
fn is_in_order(found: &Found) -> bool {
    let mut times: Vec<_> =
        found.values().filter_map(|(_, file)| file.created().ok().zip(file.modified().ok())).collect();
    let latest = times.iter().map(|(_, modified)| *modified).max();
    times.retain(|(_, modified)| Some(*modified + 5 * REST) > latest);
    times.sort();
    times.is_sorted_by_key(|(_, modified)| modified)
}

pub struct Checkpoints<'a> {
    workshop: &'a Workshop,
    backend: Arc<dyn Backend>,
    places: &'a Places<'a>,
    job: &'a Assignment,
    /// Of the set that was last copied, or that the job started with.
    copied: State,
    /// Copies, numbered in the order of their names, that the server does not have yet.
    unsent: Option<(TempDir, Found)>,
    /// The longest pause between changes that was seen, once the program has been watched.
    longest_pause: Option<Duration>,
    stays_open: bool,
}

impl<'a> Checkpoints<'a> {
    pub async fn new(workshop: &'a Workshop, backend: Arc<dyn Backend>, places: &'a Places<'a>) -> Self {
        let mut checkpoints = Self {
            workshop,
            backend,
            places,
            job: places.job,
            copied: Vec::new(),
            unsent: None,
            longest_pause: None,
            stays_open: false,
        };
        checkpoints.copied = state(&checkpoints.list().await.unwrap_or_default());
        checkpoints
    }

    async fn list(&self) -> Result<Found, String> {
        let mut found = Found::new();
        for pattern in &self.places.spec.checkpoint {
            found.extend(staging::resolve(self.places, &Output::matching(pattern)).await?);
        }
        found.retain(|name, _| !name.ends_with('/'));
        Ok(found)
    }

    /// The files, and whether the job with this process has any of them open for writing.
    async fn look(&self, process: Option<u32>) -> Result<(Found, bool), String> {
        let backend = self.backend.clone();
        let open =
            off_thread(move || Ok(process.map(|process| backend.being_written(process)).unwrap_or_default()))
                .await?;
        let found = self.list().await?;
        let is_open = found.values().any(|(_, file)| open.contains(&file.ino()));
        Ok((found, is_open && !self.stays_open))
    }

    /// Tells whether the copy is of one moment.
    async fn copy(&mut self, found: Found, process: Option<u32>) -> Result<bool, String> {
        let (root, rights, before) = (self.workshop.root.clone(), self.places.rights.clone(), state(&found));
        let copy = move || {
            let folder = private_folder(&root)?;
            for (number, (path, _)) in found.values().enumerate() {
                let mut file = acting_as(rights.account.as_ref(), || rights.open(path))??;
                std::io::copy(
                    &mut file,
                    &mut std::fs::File::create(folder.path().join(number.to_string()))?,
                )?;
            }
            Ok((folder, found))
        };
        let copies = off_thread(|| copy().map_err(|error: std::io::Error| error.to_string())).await;
        let (after, is_open) = self.look(process).await?;
        if is_open || state(&after) != before {
            return Ok(false);
        }
        (self.unsent, self.copied) = (Some(copies?), before);
        Ok(true)
    }

    /// Copies the next whole set, unless nothing has changed.
    async fn take(&mut self, process: u32) -> Result<(), String> {
        let (began, mut seen, mut longest) = (Instant::now(), None, self.longest_pause.unwrap_or_default());
        let (mut changed, mut closed, mut wanted) = (began, began, 0.8);
        loop {
            let ((found, is_open), now) = (self.look(Some(process)).await?, Instant::now());
            let (state, rested) = (Some(state(&found)), now - changed);
            if state.as_ref().is_some_and(|state| state.is_empty() || *state == self.copied) {
                return Ok(());
            } else if is_open || state != seen {
                (seen, changed) = (state, now);
                self.stays_open |= now - closed > ALWAYS_OPEN;
                // A pause that never comes again must not be waited for.
                wanted *= if now - began > 5 * REST { 0.95 } else { 1.0 };
            } else if rested >= REST || now - began > 5 * REST || is_in_order(&found) {
                longest = longest.max(rested);
                let knows_pauses = self.longest_pause.is_some() || changed - began >= REST;
                if (rested >= REST || knows_pauses && rested >= longest.mul_f64(wanted))
                    && self.copy(found, Some(process)).await?
                {
                    self.longest_pause =
                        Some(longest.mul_f64(wanted / 0.8).min(REST)).filter(|_| rested < REST);
                    return Ok(());
                }
            }
            closed = if is_open { closed } else { now };
            sleep(LOOK.max((now - began) / 500)).await;
        }
    }

    fn warn(&self, error: &str) {
        tracing::warn!(job = self.job.id, "a checkpoint is not saved: {error}");
    }

    /// Takes a set, but none that may have been copied after `deadline`.
    pub async fn take_by(&mut self, process: u32, deadline: Instant) {
        let late = |_| Err("its files were open or changing until the time was up".into());
        if let Err(error) = tokio::time::timeout_at(deadline, self.take(process)).await.unwrap_or_else(late) {
            self.warn(&error);
        }
    }

    pub fn has_set(&self) -> bool {
        !self.copied.is_empty()
    }

    /// Takes what a program has left that ended in order.
    pub async fn take_last(&mut self) {
        let taking = async {
            let found = self.list().await?;
            Ok(!found.is_empty() && state(&found) != self.copied && self.copy(found, None).await?)
        };
        let taken: Result<bool, String> = taking.await;
        taken.inspect_err(|error| self.warn(error)).ok();
    }

    /// Returns once the server has the latest set, or has refused it.
    pub async fn send(&mut self) {
        let Some((folder, found)) = &self.unsent else { return };
        let (client, mut files, mut room) =
            (&self.workshop.client.for_lease(&self.job.lease), BTreeMap::new(), INLINE_TOTAL);
        let sending = async {
            for (number, (name, (_, metadata))) in found.iter().enumerate() {
                let path = folder.path().join(number.to_string());
                let mut content = if metadata.len() <= room.min(limits::INLINE_BYTES as u64) {
                    room -= metadata.len();
                    Content::inline(tokio::fs::read(&path).await.map_err(|error| error.to_string())?)
                } else {
                    outlast(|| client.put_file(&path))
                        .await
                        .map(|file| Content::stored(file.hash, file.size))?
                };
                content.mode = Some(metadata.mode() & 0o777);
                files.insert(name.clone(), content);
            }
            outlast(|| client.save_checkpoint(&self.job.lease, files.clone())).await
        };
        if let Err(error) = sending.await {
            self.warn(&error);
            self.copied.clear();
        }
        self.unsent = None;
    }

    /// Saves a set in each period, and one shortly before the job's time is up. Never returns.
    pub async fn keep_saving(&mut self, process: u32, time_up: Instant) {
        let spec = self.places.spec;
        let period = spec.checkpoint_seconds.map_or(DEFAULT_PERIOD, units::seconds);
        let last =
            time_up - spec.time_seconds.map_or(Duration::ZERO, |seconds| lead(units::seconds(seconds)));
        while Instant::now() < time_up {
            let now = Instant::now();
            sleep_until(if now < last { last.min(now + period) } else { now + period }).await;
            self.take_by(process, time_up).await;
            self.send().await;
        }
        std::future::pending().await
    }
}
