//! Tells the server which job is about to fill the work folder's disk, so that it can be moved in time.

use super::{Taker, TaskResult};
use crate::executor::Backend;
use crate::os::disk::{off_thread, size_of_tree};
use crate::os::host;
use crate::staging::temporary_name;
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
    pub is_measuring: bool,
}

impl Taker {
    pub(super) fn next_disk_check(&self) -> Option<Duration> {
        let has_peers = self.cluster.is_none() && !self.context.site.has_no_successor;
        (has_peers && self.core.running() > 0 && !self.disk.is_measuring)
            .then_some(self.disk.latest.0 + PERIOD)
    }

    pub(super) fn check_disk(&mut self) {
        let (now, free) = (self.now(), host::free_disk(&self.context.root));
        let (then, earlier) = std::mem::replace(&mut self.disk.latest, (now, free));
        let Some((free, taken)) =
            free.zip(earlier).map(|(free, earlier)| (free, earlier.saturating_sub(free)))
        else {
            return;
        };
        let rate = taken as f64 / (now - then).as_secs_f64();
        if taken == 0 || free > BYTES_LEFT.max((rate * SECONDS_LEFT) as u64) {
            return;
        }
        let folders = self.controls.iter().filter(|(lease, _)| !self.uploading.contains(*lease)).map(
            |(lease, control)| {
                let folder = self.context.spawner.folder(control.borrow().run);
                (lease.clone(), [self.context.staging.scratch.join(temporary_name(&folder)), folder])
            },
        );
        let folders: Vec<_> = folders.collect();
        let measure = move || {
            let sizes = folders
                .into_iter()
                .map(|(lease, own)| (own.iter().map(|folder| size_of_tree(folder)).sum::<u64>(), lease));
            // A job that is small beside what is left is not what fills the disk.
            Ok(sizes.max().filter(|(bytes, _)| *bytes >= free.max(taken / 2)).map(|(bytes, lease)| DiskHog {
                lease,
                bytes,
                free,
            }))
        };
        self.disk.is_measuring = true;
        self.tasks.push(Box::pin(async { TaskResult::Disk(off_thread(measure).await.ok().flatten()) }));
    }
}
