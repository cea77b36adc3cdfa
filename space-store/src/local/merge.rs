//! Moves the journal's changes into sled, in slices and on a thread of its own.

use super::locking::lock;
use super::tree::{self, Change};
use super::{Local, Shared, Writer, journal};
use bytes::Bytes;
use space_core::error::Result;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

/// The bounds of a slice's size. A read that needs sled waits for at most one slice. Small merges are still cut in three.
const SLICE_BYTES: Range<usize> = 4 << 10..1 << 20;

impl Shared {
    fn merge(&self) -> Result<()> {
        let Some((layer, positions)) = self.layers().merging.clone() else { return Ok(()) };
        tracing::debug!("merging the journal");
        let most = ((positions.end - positions.start) as usize / 3).clamp(SLICE_BYTES.start, SLICE_BYTES.end);
        let (mut slice, mut bytes) = (Vec::<Change<'_>>::new(), 0);
        // If the disk may be too full for the merge, apply the deletions first to free space.
        let is_tight = self.reserve.with_free() < tree::room_to_merge(positions.end - positions.start);
        let passes: &[_] = if is_tight { &[Some(true), Some(false)] } else { &[None] };
        for deletions in passes {
            let changes =
                layer.iter().flat_map(|(space, changes)| changes.iter().map(move |change| (space, change)));
            for (space, (key, value)) in
                changes.filter(|(_, (_, value))| deletions.is_none_or(|wanted| wanted == value.is_none()))
            {
                if bytes >= most {
                    lock(&self.tree).merge(&std::mem::take(&mut slice), None)?;
                    bytes = 0;
                    (0..1000)
                        .take_while(|_| self.waiting.load(SeqCst) > 0)
                        .for_each(|_| std::thread::yield_now());
                }
                slice.push((*space, key, value.as_ref()));
                bytes += 100 + value.as_ref().map_or(0, Bytes::len);
            }
            if *deletions == Some(true) {
                lock(&self.tree).merge(&std::mem::take(&mut slice), None)?;
            }
        }
        lock(&self.tree).merge(&slice, Some(positions.end))?;
        self.layers_mut().merging = None;
        self.unmerged.fetch_sub(positions.end - positions.start, SeqCst);
        self.thresholds.merges.fetch_add(1, SeqCst);
        tracing::debug!("merged the journal");
        self.merged.store(positions.end, SeqCst);
        self.trim()
    }

    /// Removes the journal files that have been merged, unless a running backup still needs them.
    pub(super) fn trim(&self) -> Result<()> {
        let merged = self.merged.load(SeqCst);
        if self.copies.load(SeqCst) == 0 && journal::trim(&self.journal_folder, merged)? > 0 {
            self.thresholds.trims.fetch_add(1, SeqCst);
            tracing::debug!("trimmed the journal");
        }
        Ok(())
    }
}

impl Local {
    pub(super) fn finish_merge(&self, writer: &mut Writer) -> Result<()> {
        // If the background merge failed, it is retried here, where the error reaches a caller.
        writer.merger.take().map(JoinHandle::join);
        self.shared.merge()
    }

    /// Moves a failed merge's changes back into the newest layer, so that the next merge skips records deleted since.
    pub(super) fn take_back_merge(&self, writer: &mut Writer) {
        writer.merger.take().map(JoinHandle::join);
        let mut layers = self.shared.layers_mut();
        let Some((layer, positions)) = layers.merging.take() else { return };
        for (space, older) in Arc::unwrap_or_clone(layer) {
            let newer = std::mem::replace(layers.newest.entry(space).or_default(), older);
            layers.newest.entry(space).or_default().extend(newer);
        }
        writer.newest_from = positions.start;
    }

    /// Starts a background merge. It first waits for the previous one, which slows down writers that are faster than sled.
    pub(super) fn start_merge(&self, writer: &mut Writer) -> Result<()> {
        self.finish_merge(writer)?;
        let positions = writer.newest_from..writer.journal.end();
        if positions.is_empty() {
            return Ok(());
        }
        writer.journal.rotate()?;
        writer.newest_from = positions.end;
        let mut layers = self.shared.layers_mut();
        layers.merging = Some((Arc::new(std::mem::take(&mut layers.newest)), positions));
        let shared = self.shared.clone();
        let merge = move || shared.merge().unwrap_or_else(|error| tracing::error!("{error}"));
        writer.merger = std::thread::Builder::new().name("merge".into()).spawn(merge).ok();
        Ok(())
    }
}
