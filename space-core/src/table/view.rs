//! Builds the view of a job, as it is now or as it was at an event in the log.

use super::JobTable;
use super::pages::Description;
use super::records::{Done, Finished, Note, attempt_key, job_key, kept_attempts, result_key, tell};
use crate::caller::{Caller, Name};
use crate::error::{Kind, Result, damaged};
use crate::store::{Tx, decode};
use crate::tuples::Rank;
use serde::{Deserialize, Serialize};
use space_model::job::{Attempt, Cause, JobInfo, Status, Written};
use space_model::spec::{HIDDEN, JobSpec};
use space_model::xml::Element;
use std::borrow::Cow;

/// Everything needed to render a job outside the state machine.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobView {
    pub rank: Rank,
    pub info: JobInfo,
    pub spec: JobSpec,
    pub written: Option<Written>,
    /// For a plain take of a NEW job: what its attempt is to run.
    pub to_run: Option<Box<JobSpec>>,
    /// While the job is SUBMITTED, the secret of its first attempt's lease, that attempt's number, and who holds it.
    #[serde(skip)]
    pub current: Option<(u64, u32, Name)>,
}

/// All variables are secret except `SPACE_VALUE_<n>`. Those pass a sweep's values to shell code, and everybody sees those values.
fn is_secret(variable: &str) -> bool {
    variable.strip_prefix("SPACE_VALUE_").is_none_or(|number| number.parse::<u32>().is_err())
}

fn has_secrets(spec: &JobSpec) -> bool {
    spec.command.env.keys().any(|name| is_secret(name))
        || spec.command.call.is_some()
        || spec.recovery.rules.iter().filter_map(|rule| rule.alternative.as_deref()).any(has_secrets)
}

fn hide_secrets(spec: &mut JobSpec) {
    // A pickled function carries the variables of its script, and a hash is enough to download a file.
    if let Some(call) = &mut spec.command.call {
        *call = HIDDEN.into();
        spec.command.arguments.clear();
        spec.files.inputs.retain(|input| input.shared_hash().is_none());
    }
    spec.command
        .env
        .iter_mut()
        .filter(|(name, _)| is_secret(name))
        .for_each(|(_, value)| *value = HIDDEN.into());
    spec.recovery.rules.iter_mut().filter_map(|rule| rule.alternative.as_deref_mut()).for_each(hide_secrets);
}

impl JobView {
    /// Whether some callers are shown less of the job than its owner.
    pub fn has_secrets(&self) -> bool {
        has_secrets(&self.spec)
    }

    /// Hides the values of its variables. A submitted JSDL contains them too, so it is dropped and rebuilt from the description.
    pub fn hide_secrets(&mut self) {
        if self.has_secrets() {
            hide_secrets(&mut self.spec);
            self.written.iter_mut().for_each(|written| written.jsdl.clear());
        }
    }

    /// Hides what `caller` may not read. Match the caller's templates only after this, or they could guess the hidden values.
    pub fn restrict_to(&mut self, caller: &Caller) {
        if !caller.sees_env(&self.info.owner) {
            self.hide_secrets();
        }
    }

    pub fn tuple_for(mut self, caller: &Caller, space_url: &str) -> Result<Element> {
        self.restrict_to(caller);
        self.tuple(space_url)
    }

    pub fn tuple(&self, space_url: &str) -> Result<Element> {
        self.info.to_tuple(&self.spec, self.written.as_ref(), space_url).map_err(damaged)
    }

    /// Roughly the bytes that this job takes in a reply.
    pub fn weight(&self) -> usize {
        let contents = self.info.stdout.iter().chain(&self.info.stderr).chain(self.info.files.values());
        let data = contents.map(|content| 150 + content.data.as_ref().map_or(0, |data| data.len()));
        let written = self.written.iter().flat_map(|written| written.extras.iter().chain([&written.jsdl]));
        let stories =
            self.info.history.iter().flat_map(|attempt| attempt.reason.iter().chain(&attempt.stderr_end));
        512 + self.spec.weight()
            + data
                .chain(written.chain(self.info.values.values()).chain(stories).map(String::len))
                .sum::<usize>()
    }
}

/// The history of a job's latest attempts: those in `history`, plus the others from the store.
fn history(tx: &Tx<'_>, rank: Rank, attempts: u32, mut history: Vec<Attempt>) -> Result<Vec<Attempt>> {
    for number in kept_attempts(attempts) {
        if !history.iter().any(|attempt| attempt.number == number) {
            history.extend(tx.get::<Attempt>(&attempt_key(rank, number))?);
        }
    }
    history.sort_by_key(|attempt| attempt.number);
    Ok(history)
}

impl JobTable {
    pub(super) fn view_untouched(&self, tx: &Tx<'_>, rank: Rank) -> Result<JobView> {
        let Description { spec, bindings, written } = self.describe(tx, rank, None)?;
        let batch = self.batch_of(rank)?;
        let mut info = JobInfo::new(batch.id, batch.index(rank), batch.header.owner.clone());
        if let Some(id) = written.as_ref().and_then(|written| written.id.clone()) {
            info.id = id;
        }
        (info.name, info.step) = (spec.labels.name.clone(), batch.step_name(rank).map(String::from));
        info.values = bindings.visible().map(|(name, value)| (name.into(), value.into())).collect();
        Ok(JobView { rank, info, spec, written, to_run: None, current: None })
    }

    pub fn view(&self, tx: &Tx<'_>, rank: Rank) -> Result<JobView> {
        let status = self.status(rank).ok_or_else(|| Kind::NotFound.because("this job was purged"))?;
        if status == Status::Done {
            let (batch, position) = self.position(tx, rank)?;
            return self
                .view_result(tx, batch, position)?
                .ok_or_else(|| damaged("a job's result is missing"));
        }
        let mut view = self.view_untouched(tx, rank)?;
        self.add_attempts(tx, &mut view)?;
        view.info.status = status;
        Ok(view)
    }

    /// Adds the attempts to the view of a job that has no result record of its own.
    fn add_attempts(&self, tx: &Tx<'_>, view: &mut JobView) -> Result<()> {
        let live = self
            .live
            .get(&view.rank)
            .map_or_else(|| self.untouched(tx, view.rank).map(Cow::Owned), |live| Ok(Cow::Borrowed(live)))?;
        let running = live.runs.iter().map(|run| run.attempt.clone()).collect();
        (view.info.attempts, view.info.taker) = (live.attempts, live.taker().map(String::from));
        view.info.history = history(tx, view.rank, live.attempts, running)?;
        view.current = live.runs.first().map(|run| (run.secret, run.attempt.number, run.by.clone()));
        Ok(())
    }

    /// A DONE job's batch, and the position of the job's latest result in that batch's list.
    pub fn position(&self, tx: &Tx<'_>, rank: Rank) -> Result<(u64, u64)> {
        let batch = self.batch_of(rank)?;
        let own = tx.get(&job_key(Status::Done, rank))?.map(|Done(position, ..)| position);
        let in_bulk = || {
            let (first, bulk) = batch.details.bulks.iter().rfind(|(_, bulk)| bulk.ranks.contains(rank))?;
            Some(first + bulk.ranks.rank(rank) - 1)
        };
        let position = own.filter(|position| !batch.is_outdated(rank, *position)).or_else(in_bulk);
        Ok((batch.id, position.ok_or_else(|| damaged("a job's result is missing"))?))
    }

    /// The job whose result is at this position. None if the job was purged.
    pub(super) fn view_result(&self, tx: &Tx<'_>, batch: u64, position: u64) -> Result<Option<JobView>> {
        let Some(batch) = self.batches.get(&batch) else { return Ok(None) };
        let in_bulk = batch
            .details
            .bulks
            .range(..=position)
            .next_back()
            .and_then(|(first, bulk)| Some((bulk.ranks.select(position - first)?, bulk)));
        if let Some((rank, bulk)) = in_bulk {
            let (outcome, reason) = (bulk.outcome, bulk.reason.clone());
            let Some(mut view) = self.view_unless_purged(tx, rank)? else { return Ok(None) };
            if !self.batch_of(rank)?.is_outdated(rank, position) {
                self.add_attempts(tx, &mut view)?;
            }
            let info = &mut view.info;
            (info.status, info.outcome, info.reason, info.cause) =
                (Status::Done, Some(outcome), Some(reason), Some(Cause::Cancelled));
            return Ok(Some(view));
        }
        let key = result_key(batch.id, position);
        let finished: Option<Finished> =
            if batch.details.purged.ranks.is_empty() && !batch.details.purged.has_gaps {
                Some(tx.require(&key)?)
            } else {
                tx.get(&key)?
            };
        let Some(finished) = finished else { return Ok(None) };
        let Some(mut view) = self.view_unless_purged(tx, batch.rank(finished.index))? else {
            return Ok(None);
        };
        let info = &mut view.info;
        (info.status, info.outcome, info.taker) =
            (Status::Done, Some(finished.outcome), finished.taker().map(String::from));
        (info.reused, info.reused_from) = (finished.reused_from.is_some(), finished.reused_from);
        let (mut last, result) = (Vec::from_iter(finished.last.map(|(attempt, _)| attempt)), finished.result);
        last.iter_mut().for_each(|attempt| tell(attempt, &result));
        (info.attempts, info.history) = (finished.attempts, history(tx, view.rank, finished.attempts, last)?);
        (info.exit_code, info.signal, info.reason) = (result.exit_code, result.signal, result.reason);
        (info.cause, info.exception) = (result.cause, result.exception);
        (info.run_seconds, info.cpu_seconds, info.peak_memory) =
            (result.run_seconds, result.cpu_seconds, result.peak_memory);
        info.processes = result.processes;
        (info.stdout, info.stderr, info.files) = (result.stdout, result.stderr, result.files);
        for file in info.files.values_mut() {
            let hash = file.hash.as_deref().unwrap_or_default();
            file.kept_at.take_if(|_| !self.kept.get(view.rank).is_some_and(|kept| kept.lacks(hash)));
        }
        Ok(Some(view))
    }

    fn view_unless_purged(&self, tx: &Tx<'_>, rank: Rank) -> Result<Option<JobView>> {
        self.status(rank).map(|_| self.view_untouched(tx, rank)).transpose()
    }

    /// Job number `offset`, counted from 0, of an event in the log. None if it was purged since.
    pub fn view_noted(&self, tx: &Tx<'_>, note: &[u8], offset: u64) -> Result<Option<JobView>> {
        let (rank, status, attempts, taker) = match decode(note)? {
            Note::Results(batch, position) => return self.view_result(tx, batch, position + offset),
            Note::New(first) => (first + offset, Status::New, 0, None),
            Note::Many(status, ranks) => (ranks.select(offset).unwrap_or_default(), status, 0, None),
            Note::Live(rank, status, attempts, taker) => (rank, status, attempts, taker),
        };
        let mut view = self.view_unless_purged(tx, rank)?;
        if let Some(JobView { info, .. }) = &mut view {
            (info.status, info.attempts, info.taker) = (status, attempts, taker);
        }
        Ok(view)
    }
}
