//! Handles a job's timer, which ends its pause between tries or checks whether it straggles.

use super::Attempts;
use crate::error::{Result, damaged};
use crate::table::STRAGGLING;
use crate::tuples::Rank;
use space_model::units;

impl Attempts<'_, '_> {
    /// Handles a timer that is due: rechecks a held failure, ends a pause, or checks whether the job straggles.
    pub fn wake(&mut self, rank: Rank) -> Result<()> {
        if self.table.live.get(&rank).is_some_and(|live| live.doubted.is_some()) {
            return self.review_doubt(rank);
        } else if self.table.live.get(&rank).is_some_and(|live| live.pause.is_some()) {
            let mut live = self.take_record(rank, None)?;
            (live.pause, live.timing.due) = (None, None);
            return self.place(rank, live);
        }
        let mut live = self.detach_record(rank).ok_or_else(|| damaged("a timer has no job"))?;
        let (now, began) = (self.tx.now.monotonic, live.timing.began);
        // While there is no mean, check again after a quarter of the run time so far. That keeps the checks few.
        let late = self.table.mean_seconds(rank).map(|mean| began + units::seconds(2.0 * mean));
        let again = now + STRAGGLING.max(now.saturating_sub(began) / 4);
        live.timing.straggles = live.runs.len() == 1 && late.is_some_and(|late| late <= now);
        live.timing.due = (live.runs.len() == 1 && !live.timing.straggles)
            .then(|| late.map_or(again, |late| late.min(again)));
        self.attach_record(rank, live).map(drop)
    }
}
