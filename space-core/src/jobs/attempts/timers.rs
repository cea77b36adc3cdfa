//! Handles a job's timer, which ends its pause between tries or checks whether it straggles.

use crate::error::{Result, damaged};
use crate::jobs::Jobs;
use crate::jobs::records::Live;
use crate::space::{Rank, Space};
use crate::store::{Now, Tx};
use space_model::units;
use std::time::Duration;

/// A job straggles once it has run for this long, and for twice the mean of its batch.
const STRAGGLING: Duration = Duration::from_secs(1);

impl Jobs {
    /// Handles a timer that is due: rechecks a held failure, ends a pause, or checks whether the job straggles.
    pub(in crate::jobs) fn wake(&mut self, tx: &mut Tx<'_>, space: &mut Space, rank: Rank) -> Result<()> {
        if self.live.get(&rank).is_some_and(|live| live.doubted.is_some()) {
            return self.review_doubt(tx, space, rank);
        } else if self.live.get(&rank).is_some_and(|live| live.pause.is_some()) {
            let mut live = self.take_record(tx, rank, None)?;
            (live.pause, live.timing.due) = (None, None);
            return self.place(tx, space, rank, live);
        }
        let mut live = self.unindex(rank).ok_or_else(|| damaged("a timer has no job"))?;
        let (now, began) = (tx.now.monotonic, live.timing.began);
        // While there is no mean, check again after a quarter of the run time so far. That keeps the checks few.
        let late = self
            .batch_of(rank)?
            .runtime_stats(rank)
            .run_times
            .mean()
            .map(|mean| began + units::seconds(2.0 * mean));
        let again = now + STRAGGLING.max(now.saturating_sub(began) / 4);
        live.timing.straggles = live.runs.len() == 1 && late.is_some_and(|late| late <= now);
        live.timing.due = (live.runs.len() == 1 && !live.timing.straggles)
            .then(|| late.map_or(again, |late| late.min(again)));
        self.index(rank, live).map(drop)
    }
}

impl Live {
    /// Records the start time, and sets the straggler timer if the job asks for it and has a single attempt.
    pub fn watch(&mut self, now: Now) {
        self.timing.began = now.monotonic;
        if self.pause.is_none() {
            self.timing.due = (self.may_straggle && self.runs.len() == 1).then(|| now.monotonic + STRAGGLING);
        }
    }
}
