//! Computes the key of a job from all that it is given.

use super::siblings::Siblings;
use crate::error::Result;
use crate::store::{Tx, encode};
use crate::table::{Batch, Condition, Description, Finished, JobTable, ReuseKey, result_key};
use crate::tuples::{Rank, digest};
use crate::workflow;
use jiff::Timestamp;
use space_model::spec::GivenPart;
use space_model::workflow::When;
use std::collections::HashSet;

/// Work is counted in units of one small job, or of this many bytes.
pub const BYTES_PER_UNIT: u64 = 2 << 10;

/// Visits a job's values, and then the parts of its description.
pub fn each_part(description: &Description, mut visit: impl FnMut(GivenPart<'_>, &[u8])) -> Result<()> {
    let values: Vec<_> = description.bindings.visible().collect();
    visit(GivenPart::Setting("values"), &encode(&values)?);
    description.spec.each_given(visit);
    Ok(())
}

/// Hashes a description's parts. Each is one JSON or MessagePack value, so their boundaries are unambiguous.
pub fn digest_of(description: &Description) -> Result<[u64; 2]> {
    let mut all = Vec::with_capacity(512);
    each_part(description, |_, bytes| all.extend(bytes.iter().chain(b"\n")))?;
    Ok(digest(&[&all]))
}

/// A job as a taker would get it.
pub struct Given {
    rank: Rank,
    pub description: Description,
    /// The hashes of its description without the inputs from other steps, and with them.
    digests: [[u64; 2]; 2],
    pub reuses: bool,
    pub may_read_index: bool,
}

impl Given {
    /// The inner error is why the job has no key.
    pub fn of(table: &JobTable, tx: &Tx<'_>, rank: Rank) -> Result<Result<Self, String>> {
        let (batch, mut description) = (table.batch_of(rank)?, table.describe(tx, rank, None)?);
        let own = digest_of(&description)?;
        let reuses = description.spec.caching.reuse;
        let own_inputs: HashSet<String> =
            description.spec.files.inputs.iter().map(|input| input.name.clone()).collect();
        let has_sources = batch.step_at(rank).is_some_and(|step| !step.sources.is_empty());
        if let Some(why) = description.spec.why_not_reusable() {
            return Ok(Err(why));
        } else if has_sources && !batch.details.purged.ranks.is_empty() {
            return Ok(Err("jobs of its workflow were purged".into()));
        } else if let Err(why) = workflow::add_step_inputs(table, tx, rank, &mut description)? {
            return Ok(Err(why));
        }
        let may_read_index = description.spec.may_read_index(|input| own_inputs.contains(&input.name));
        let digests = [own, if has_sources { digest_of(&description)? } else { own }];
        Ok(Ok(Self { rank, description, digests, reuses, may_read_index }))
    }

    pub fn cost(&self) -> u64 {
        1 + self.description.spec.weight() as u64 / BYTES_PER_UNIT
    }

    /// A job that equals a sibling is told from it by its step and its position there.
    pub fn key(&self, batch: &Batch, siblings: &Siblings) -> ReuseKey {
        let (step, index) = match siblings.may_have_twin(batch, self.rank) {
            true => (batch.step_name(self.rank).unwrap_or_default(), self.description.bindings.index()),
            false => ("", 0),
        };
        let numbers: Vec<u8> =
            self.digests.iter().flatten().chain([&index]).flat_map(|word| word.to_be_bytes()).collect();
        digest(&[batch.header.owner.as_bytes(), step.as_bytes(), &numbers])
    }
}

/// When a succeeded job got its result, if that was certainly made from what [`Given::of`] finds now.
pub fn ran_as_described(table: &JobTable, tx: &Tx<'_>, rank: Rank) -> Result<Option<Timestamp>> {
    let (batch, (_, position)) = (table.batch_of(rank)?, table.position(tx, rank)?);
    let finished: Finished = tx.require(&result_key(batch.id, position))?;
    let ran_itself = match &finished.last {
        // A checkpoint may be from before the job was changed.
        Some((attempt, _)) => {
            attempt.alternative.is_none()
                && (attempt.resumed_from.is_none()
                    || batch.reopenings_of(rank, 0).all(|again| again.changes.is_none()))
        }
        None => finished.reused_from.is_some(),
    };
    let ended =
        finished.last.and_then(|(attempt, _)| attempt.ended).or(finished.ended).filter(|_| ran_itself);
    let Some((graph, step)) =
        batch.workflow().zip(batch.step_at(rank)).filter(|_| !batch.details.reopenings.is_empty())
    else {
        return Ok(ended);
    };
    // A retry of a succeeded job reopens all that depends on it. A retry of a failed one does not, so the outputs that this job
    // got from that one may have been replaced since.
    let needs_success = |condition: &Condition| {
        matches!(
            condition,
            Condition::Whole(When::Success | When::Without(_))
                | Condition::Each(When::Success | When::Without(_))
                | Condition::Listed
                | Condition::Unbeaten
        )
    };
    let has_jobs = |(source, _): &(u32, bool)| !graph.steps[*source as usize].vertex.jobs.is_empty();
    let latest = batch.details.reopenings.last().map(|last| last.position);
    let is_certain = step.sources.is_empty()
        || batch.reopenings_of(rank, 0).any(|again| Some(again.position) == latest)
        || step.sources.iter().all(has_jobs)
            && step.vertex.dependencies.iter().all(|dependency| needs_success(&dependency.condition));
    Ok(ended.filter(|_| is_certain))
}
