//! Stores checkpoints: the restart files that one attempt saves for the next.

use crate::error::{Result, refuse};
use crate::jobs::Jobs;
use crate::jobs::records::{Checkpoint, Live, checkpoint_key};
use crate::space::{Rank, Token};
use crate::store::Tx;
use space_model::spec::JobSpec;
use space_model::wire;

impl Jobs {
    pub(super) fn checkpoint_for(
        &self,
        tx: &Tx<'_>,
        rank: Rank,
        spec: &JobSpec,
        live: &Live,
    ) -> Result<Option<Checkpoint>> {
        if spec.checkpoint.is_empty() { Ok(None) } else { self.current_checkpoint(tx, rank, live) }
    }

    fn current_checkpoint(&self, tx: &Tx<'_>, rank: Rank, live: &Live) -> Result<Option<Checkpoint>> {
        let batch = self.batch_of(rank)?;
        let counts = |checkpoint: &Checkpoint| {
            checkpoint.alternative == live.course.alternative
                && !batch.reopenings_of(rank, checkpoint.reopenings).any(|later| later.fresh)
        };
        Ok(tx.get(&checkpoint_key(rank))?.filter(counts))
    }

    /// Replaces a running job's restart files, unless another replica has saved a more advanced checkpoint.
    pub fn keep_checkpoint(
        &mut self,
        tx: &mut Tx<'_>,
        token: Token,
        wire::Checkpoint { files, writes }: wire::Checkpoint,
    ) -> Result<()> {
        let Some(run) = self.run_of(token) else {
            refuse!(Invalid, "this lease is not on a running job, so it takes no checkpoint");
        };
        let checkpoint = Checkpoint {
            attempt: run.attempt.number,
            alternative: run.attempt.alternative.clone(),
            reopenings: self.batch_of(token.rank)?.reopenings.len(),
            writes: run.earlier_writes.saturating_add(writes),
            files,
        };
        if let Some(live) = self.live.get(&token.rank)
            && let Some(kept) = self.current_checkpoint(tx, token.rank, live)?
            && kept.attempt != checkpoint.attempt
            && kept.writes > checkpoint.writes
        {
            self.has_garbage = true;
            return Ok(());
        }
        tx.put(checkpoint_key(token.rank), &checkpoint)?;
        self.grant(tx, token.rank, checkpoint.files.values())?;
        self.live.entry(token.rank).and_modify(|live| live.has_checkpoint = true);
        self.has_garbage = true;
        let now = tx.now.wall;
        self.amend(tx, token, |run| {
            run.attempt.checkpointed = Some(now);
            Ok(())
        })
    }
}
