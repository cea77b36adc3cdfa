//! Reads how much of the work folder's disk is free. Tells the server which job is about to fill it, so that the job can be
//! moved in time.
//!
//! The folder may be on a file server that hangs, so even its free bytes are read on another thread.

use super::{Taker, TaskResult};
use crate::executor::Backend;
use crate::os::disk::{off_thread, size_of_tree};
use crate::os::host;
use space_model::wire::DiskHog;
use std::path::PathBuf;
use std::time::Duration;

const PERIOD: Duration = Duration::from_millis(250);
/// The period while there is no job that could be moved. The readings then serve only the offer.
const SLOW_PERIOD: Duration = Duration::from_secs(5);
/// A disk is about to be full if it would be so after this many seconds, or if less than this many bytes are left.
const SECONDS_LEFT: f64 = 3.0;
const BYTES_LEFT: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct DiskWatch {
    /// When the free bytes were last read, and how many there were.
    latest: (Duration, Option<u64>),
    /// The free bytes on which the last offer was based.
    offered: Option<u64>,
    is_measuring: bool,
    /// Jobs were watched at the last reading. The next then follows soon, to see what they have freed.
    was_watching: bool,
}

impl DiskWatch {
    /// Makes the reading for the first offer.
    pub(super) async fn start(root: PathBuf) -> Self {
        let free = off_thread(move || Ok(host::free_disk(&root))).await.unwrap_or_default();
        Self { latest: (Duration::ZERO, free), ..Self::default() }
    }
}

impl Taker {
    /// Whether jobs are running that another taker could take over.
    fn watches_jobs(&self) -> bool {
        self.cluster.is_none() && !self.context.site.has_no_successor && self.core.running() > 0
    }

    /// A head node cannot know the free disk space of its pilots' nodes.
    fn offers_own_disk(&self) -> bool {
        !self.context.policy.offer.has_pilots()
    }

    pub(super) fn disk_to_offer(&mut self) -> Option<u64> {
        self.disk.offered = self.disk.latest.1.filter(|_| self.offers_own_disk());
        self.disk.offered.map(|free| self.core.bookable_disk(free))
    }

    pub(super) fn next_disk_check(&self) -> Option<Duration> {
        let period = if self.watches_jobs() || self.disk.was_watching { PERIOD } else { SLOW_PERIOD };
        (self.offers_own_disk() && !self.disk.is_measuring).then_some(self.disk.latest.0 + period)
    }

    pub(super) fn check_disk(&mut self) {
        let (now, root, (then, earlier)) = (self.now(), self.context.root.clone(), self.disk.latest);
        let is_watching = self.watches_jobs();
        let folders =
            self.controls.iter().filter(|(lease, _)| is_watching && !self.uploading.contains(*lease)).map(
                |(lease, control)| {
                    let folder = self.context.spawner.folder(control.borrow().run);
                    (lease.clone(), [self.context.staging.temporary(&folder), folder])
                },
            );
        let folders: Vec<_> = folders.collect();
        let measure = move || {
            let free = host::free_disk(&root);
            let hog = free.zip(earlier).and_then(|(free, earlier)| {
                let taken = earlier.saturating_sub(free);
                let rate = taken as f64 / (now - then).as_secs_f64();
                if taken == 0 || free > BYTES_LEFT.max((rate * SECONDS_LEFT) as u64) {
                    return None;
                }
                let sizes = folders
                    .into_iter()
                    .map(|(lease, own)| (own.iter().map(|folder| size_of_tree(folder)).sum::<u64>(), lease));
                // A job that is small beside what is left is not what fills the disk.
                let (bytes, lease) = sizes.max().filter(|(bytes, _)| *bytes >= free.max(taken / 2))?;
                Some(DiskHog { lease, bytes, free })
            });
            Ok((free, hog))
        };
        (self.disk.is_measuring, self.disk.was_watching, self.disk.latest.0) = (true, is_watching, now);
        self.tasks.push(Box::pin(async { TaskResult::Disk(off_thread(measure).await.unwrap_or_default()) }));
    }

    pub(super) fn note_disk(&mut self, (free, hog): (Option<u64>, Option<DiskHog>)) {
        (self.disk.is_measuring, self.disk.latest.1) = (false, free);
        // A job that waits for this room should not have to wait for the next poll too.
        if free
            .zip(self.disk.offered)
            .is_some_and(|(free, offered)| free.saturating_sub(offered) > offered / 16)
        {
            self.core.note_offer_changed();
        }
        if let Some(hog) = hog {
            self.core.note_disk_hog(hog);
        }
    }
}
