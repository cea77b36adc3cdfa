//! Tells the server which job is about to fill the work folder's disk, so that it can be moved in time.

use super::{Taker, TaskResult};
use crate::executor::Backend;
use crate::os::disk::{off_thread, size_of_tree};
use crate::os::host;
use space_model::wire::DiskHog;
use std::time::Duration;

const PERIOD: Duration = Duration::from_millis(250);
/// A disk is about to be full if it would be so after this many seconds, or if less than this many bytes are left.
const SECONDS_LEFT: f64 = 3.0;
const BYTES_LEFT: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct DiskWatch {
    /// When the free bytes were last read, and how many there were.
    latest: (Duration, Option<u64>),
    is_measuring: bool,
}

impl Taker {
    pub(super) fn next_disk_check(&self) -> Option<Duration> {
        let has_peers = self.cluster.is_none() && !self.context.site.has_no_successor;
        (has_peers && self.core.running() > 0 && !self.disk.is_measuring)
            .then_some(self.disk.latest.0 + PERIOD)
    }

    pub(super) fn check_disk(&mut self) {
        let (now, root, (then, earlier)) = (self.now(), self.context.root.clone(), self.disk.latest);
        let folders = self.controls.iter().filter(|(lease, _)| !self.uploading.contains(*lease)).map(
            |(lease, control)| {
                let folder = self.context.spawner.folder(control.borrow().run);
                (lease.clone(), [self.context.staging.temporary(&folder), folder])
            },
        );
        let folders: Vec<_> = folders.collect();
        // The folder may be on a file server that hangs, so even its free bytes are read on another thread.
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
        (self.disk.is_measuring, self.disk.latest.0) = (true, now);
        self.tasks.push(Box::pin(async { TaskResult::Disk(off_thread(measure).await.unwrap_or_default()) }));
    }

    pub(super) fn note_disk(&mut self, (free, hog): (Option<u64>, Option<DiskHog>)) {
        (self.disk.is_measuring, self.disk.latest.1) = (false, free);
        if let Some(hog) = hog {
            self.core.note_disk_hog(hog);
        }
    }
}
