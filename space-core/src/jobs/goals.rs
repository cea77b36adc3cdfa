//! Sets a batch's deadline or budget, and renews its plan.

use super::Jobs;
use crate::error::{Result, refuse};
use crate::store::Tx;
use crate::table::{Batch, Selection, Target};
use space_model::spec::Goal;

const PLANS_PER_ROUND: usize = 8;

impl Jobs {
    /// Sets or clears a batch's goal. Returns the number of its unfinished jobs.
    pub fn set_goal(&mut self, tx: &mut Tx<'_>, selection: &Selection, goal: &Goal) -> Result<u64> {
        let batch = self.table.batch_mut(selection.batch)?;
        if selection.ranks != batch.ranks() {
            refuse!(Invalid, "a deadline or budget holds for a whole batch; name batch {}", batch.id);
        }
        let target =
            batch.header.rare.target.as_deref().unwrap_or(&Target::default()).amended(goal, tx.now.wall)?;
        if target.probability.is_some() && target.deadline.is_none() {
            refuse!(Invalid, "a probability is that of meeting a deadline; give one too");
        }
        batch.header.rare.target = (*goal != Goal::default()).then_some(target);
        tx.put(Batch::key(batch.id), &batch.header)?;
        let unfinished = batch.unfinished;
        self.plan(selection.batch, tx);
        self.table.ready.changed = true;
        Ok(unfinished)
    }

    pub(super) fn review_plans(&mut self, tx: &Tx<'_>) {
        for _ in 0..PLANS_PER_ROUND {
            let Some((_, id)) = self.plans.next_due().filter(|(due, _)| *due <= tx.now.monotonic) else {
                break;
            };
            self.plan(id, tx);
        }
    }

    pub fn plan(&mut self, id: u64, tx: &Tx<'_>) {
        let plan = self.scheduler().plan(id, tx);
        if self.plans.replace(id, plan) {
            self.table.ready.changed = true;
            self.takers.tell_slow_sites();
        }
    }
}
