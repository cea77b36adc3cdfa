//! Works out the effort and the large inputs of the jobs that have become ready, a limited number in each round.

use super::Jobs;
use crate::error::Result;
use crate::estimates::Effort;
use crate::files::{Entry, catalogue};
use crate::store::Tx;
use crate::table::{JobSize, JobTable, LARGE, LargeInput, start_of};
use crate::tuples::{Rank, digest};
use crate::workflow;
use space_model::expression::Expression;
use space_model::spec::{Source, effort_of};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// The work of one round, in jobs and their inputs.
const BUDGET: usize = 4096;
/// The most inputs of a job that are told apart for its placement, the largest first.
const LARGE_INPUTS: usize = 16;

/// What one round has looked up, since neighbouring jobs share most of it.
#[derive(Default)]
pub(super) struct Measurer {
    spent: usize,
    stored: HashMap<String, u64>,
    /// By a gathered folder's hash, the bytes in it that each store keeps.
    gathered: HashMap<String, BTreeMap<Arc<str>, u64>>,
    expression: Option<(String, Option<Expression>)>,
    inputs: Option<Arc<[LargeInput]>>,
}

impl Measurer {
    /// A folder counts with all that is in it.
    fn stored_bytes(&mut self, tx: &Tx<'_>, hash: &str) -> Result<u64> {
        if let Some(bytes) = self.stored.get(hash) {
            return Ok(*bytes);
        }
        let entry: Option<Entry> = tx.get(&catalogue::key(hash))?;
        let bytes = entry.map_or(0, |entry| entry.members.unwrap_or(entry.size));
        self.stored.insert(hash.into(), bytes);
        self.spent += 2;
        Ok(bytes)
    }

    /// The parts of a stored input, by the store that keeps them.
    fn parts(
        &mut self,
        table: &JobTable,
        tx: &Tx<'_>,
        rank: Rank,
        hash: &str,
    ) -> Result<Vec<(Option<Arc<str>>, u64)>> {
        let batch = table.batch_of(rank)?;
        if let Some((store, bytes)) = table.kept.find(hash, batch.ranks()) {
            return Ok(vec![(Some(store.clone()), bytes)]);
        }
        let (mut rest, mut parts) = (self.stored_bytes(tx, hash)?, Vec::new());
        if let Some(jobs) = batch.keeping().and_then(|graph| graph.gathered_from(hash)) {
            let kept = self.gathered.entry(hash.into()).or_insert_with(|| table.kept.bytes_by_store(jobs));
            // The folder may have only some of those jobs' files.
            let share = (rest as f64 / kept.values().map(|bytes| *bytes as f64).sum::<f64>()).min(1.0);
            for (store, bytes) in kept {
                let bytes = (*bytes as f64 * share) as u64;
                parts.extend((bytes >= LARGE).then(|| (Some(store.clone()), bytes)));
                rest = rest.saturating_sub(if bytes >= LARGE { bytes } else { 0 });
            }
        }
        parts.push((None, rest));
        Ok(parts)
    }

    fn measure(&mut self, table: &JobTable, tx: &Tx<'_>, rank: Rank) -> Result<Option<JobSize>> {
        let mut description = table.describe(tx, rank, table.live.get(&rank).map(|live| &live.course))?;
        // A job that lacks an input fails when it is handed out.
        workflow::add_step_inputs(table, tx, rank, &mut description)?.ok();
        let (spec, mut total, mut large) = (&description.spec, 0u64, Vec::new());
        self.spent += 1 + spec.files.inputs.len();
        for source in spec.files.inputs.iter().filter_map(|input| input.source.parse::<Source>().ok()) {
            if let Source::Inline { bytes, .. } = &source {
                total = total.saturating_add(bytes.len() as u64);
            }
            let Some((hash, start)) = source.hash().and_then(|hash| Some((hash, start_of(hash)?))) else {
                continue;
            };
            for (store, bytes) in self.parts(table, tx, rank, hash)? {
                total = total.saturating_add(bytes);
                large.extend((bytes >= LARGE || store.is_some()).then_some(LargeInput {
                    start,
                    bytes,
                    store,
                }));
            }
        }
        large.sort_by_key(|input| std::cmp::Reverse(input.bytes));
        for input in large.split_off(large.len().min(LARGE_INPUTS)) {
            if let Some(same) = large.iter_mut().rfind(|other| other.store == input.store) {
                same.bytes = same.bytes.saturating_add(input.bytes);
            }
        }
        let effort = match &spec.hints.effort {
            Some(text) => {
                self.expression.take_if(|(known, _)| known != text);
                let (_, expression) =
                    self.expression.get_or_insert_with(|| (text.clone(), Expression::parse(text).ok()));
                let amount = expression
                    .as_ref()
                    .and_then(|expression| effort_of(expression, &description.bindings, total));
                amount.map(|amount| Effort { amount, unit: digest(&[text.as_bytes()])[0] | 1 })
            }
            None => (total > 0).then_some(Effort { amount: total as f64, unit: 0 }),
        };
        // Workflow engines submit millions of single jobs, whose only input is a script.
        let similar = table.batch_of(rank)?.similar_jobs(rank);
        if similar.start() == similar.end() && spec.hints.effort.is_none() && large.is_empty() {
            return Ok(None);
        }
        self.inputs.take_if(|inputs| **inputs != *large);
        Ok(Some(JobSize { effort, inputs: self.inputs.get_or_insert_with(|| large.into()).clone() }))
    }
}

impl Jobs {
    /// Measures as many jobs as is left of this round's budget.
    pub fn measure(&mut self, tx: &Tx<'_>) -> Result<()> {
        while self.measurer.spent < BUDGET
            && let Some(rank) = self.table.next_unmeasured()
        {
            let size = self.measurer.measure(&self.table, tx, rank)?;
            self.table.set_size(rank, size, tx.now.monotonic);
            self.table.ready.changed = true;
        }
        Ok(())
    }
}
