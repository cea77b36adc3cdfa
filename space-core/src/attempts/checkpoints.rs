//! Stores checkpoints: the restart files that one attempt saves for the next.

use super::Attempts;
use crate::effect::{BackgroundTask, Effect};
use crate::error::{Result, refuse};
use crate::store::Tx;
use crate::table::{Checkpoint, JobTable, Live, checkpoint_key};
use crate::tuples::{Rank, Token};
use space_model::spec::JobSpec;
use space_model::wire;

pub fn checkpoint_for(
    table: &JobTable,
    tx: &Tx<'_>,
    rank: Rank,
    spec: &JobSpec,
    live: &Live,
) -> Result<Option<Checkpoint>> {
    if spec.recovery.checkpoint.is_empty() { Ok(None) } else { current_checkpoint(table, tx, rank, live) }
}

fn current_checkpoint(table: &JobTable, tx: &Tx<'_>, rank: Rank, live: &Live) -> Result<Option<Checkpoint>> {
    let batch = table.batch_of(rank)?;
    let counts = |checkpoint: &Checkpoint| {
        checkpoint.alternative == live.course.alternative
            && !batch.reopenings_of(rank, checkpoint.reopenings).any(|later| later.fresh)
    };
    Ok(tx.get(&checkpoint_key(rank))?.filter(counts))
}

impl Attempts<'_, '_> {
    /// Replaces a running job's restart files, unless another replica has saved a more advanced checkpoint.
    pub fn keep_checkpoint(
        &mut self,
        token: Token,
        wire::Checkpoint { files, writes, seconds }: wire::Checkpoint,
    ) -> Result<()> {
        let Some(run) = self.table.run_of(token) else {
            refuse!(Invalid, "this lease is not on a running job, so it takes no checkpoint");
        };
        let checkpoint = Checkpoint {
            attempt: run.attempt.number,
            alternative: run.attempt.alternative.clone(),
            reopenings: self.table.batch_of(token.rank)?.details.reopenings.len(),
            writes: run.earlier_writes.saturating_add(writes),
            files,
        };
        if let Some(live) = self.table.live.get(&token.rank)
            && let Some(kept) = current_checkpoint(self.table, self.tx, token.rank, live)?
            && kept.attempt != checkpoint.attempt
            && kept.writes > checkpoint.writes
        {
            self.effects.push(Effect::Run(BackgroundTask::FileCollection));
            return Ok(());
        }
        if let Some(seconds) = seconds {
            let stats = self.table.batch_of_mut(token.rank)?.runtime_stats_mut(token.rank);
            stats.save_times.note(space_model::units::seconds(seconds).as_secs_f64(), 1.0);
        }
        self.tx.put(checkpoint_key(token.rank), &checkpoint)?;
        self.table.grant(self.tx, token.rank, checkpoint.files.values())?;
        self.table.live.entry(token.rank).and_modify(|live| live.has_checkpoint = true);
        self.effects.push(Effect::Run(BackgroundTask::FileCollection));
        let now = self.tx.now.wall;
        self.table.amend(self.tx, token, |run| {
            run.attempt.checkpointed = Some(now);
            Ok(())
        })
    }
}
