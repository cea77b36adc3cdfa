//! Shows a job as it is, or as it was at an event.

use super::Jobs;
use super::batch::Description;
use super::records::{Done, Finished, Note, job_key, result_key};
use crate::error::{Result, damaged};
use crate::space::Rank;
use crate::store::{Tx, decode};
use serde::{Deserialize, Serialize};
use space_model::job::{JobInfo, Status, Written};
use space_model::spec::JobSpec;
use space_model::xml::Element;

/// All that it takes to render a job outside the loop.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobView {
    pub rank: Rank,
    pub info: JobInfo,
    pub spec: JobSpec,
    pub written: Option<Written>,
    /// The secret of the current lease, while the job is SUBMITTED.
    #[serde(skip)]
    pub secret: Option<u64>,
}

impl JobView {
    pub fn tuple(&self, space_url: &str) -> Result<Element> {
        self.info.to_tuple(&self.spec, self.written.as_ref(), space_url).map_err(damaged)
    }

    /// Roughly the bytes that this job takes in a reply.
    pub fn weight(&self) -> usize {
        let contents = self.info.stdout.iter().chain(&self.info.stderr).chain(self.info.files.values());
        let data = contents.map(|content| 150 + content.data.as_ref().map_or(0, |data| data.len()));
        let written = self.written.iter().flat_map(|written| written.extras.iter().chain([&written.jsdl]));
        512 + self.spec.weight()
            + data.chain(written.chain(self.info.values.values()).map(String::len)).sum::<usize>()
    }
}

impl Jobs {
    pub(super) fn describe(&mut self, tx: &Tx<'_>, rank: Rank) -> Result<Description> {
        let id = self.batch_of(rank)?.id;
        let batch = &self.batches[&id];
        self.pages.describe(tx, batch, batch.index(rank))
    }

    fn view_untouched(&mut self, tx: &Tx<'_>, rank: Rank) -> Result<JobView> {
        let Description { spec, bindings, written } = self.describe(tx, rank)?;
        let batch = self.batch_of(rank)?;
        let mut info = JobInfo::new(batch.id, batch.index(rank), batch.header.owner.clone());
        if let Some(id) = written.as_ref().and_then(|written| written.id.clone()) {
            info.id = id;
        }
        info.name = spec.name.clone();
        info.values = bindings.visible().map(|(name, value)| (name.into(), value.into())).collect();
        Ok(JobView { rank, info, spec, written, secret: None })
    }

    pub fn view(&mut self, tx: &Tx<'_>, rank: Rank) -> Result<JobView> {
        if self.status(rank) == Some(Status::Done) {
            let (batch, position) = self.position(tx, rank)?;
            return self.view_result(tx, batch, position);
        }
        let mut view = self.view_untouched(tx, rank)?;
        if let Some(live) = self.live.get(&rank) {
            let info = &mut view.info;
            (info.status, info.attempts, info.history) = (live.status(), live.attempts, live.history.clone());
            info.taker = live.taker().map(String::from);
            view.secret = live.holding.as_ref().map(|_| live.secret);
        }
        Ok(view)
    }

    /// A DONE job's batch, and its place among that batch's results.
    pub(super) fn position(&self, tx: &Tx<'_>, rank: Rank) -> Result<(u64, u64)> {
        let batch = self.batch_of(rank)?;
        let position = match tx.get(&job_key(Status::Done, rank))? {
            Some(Done(position, ..)) => Some(position),
            None => batch
                .bulks
                .iter()
                .find(|(_, bulk)| bulk.ranks.contains(rank))
                .map(|(first, bulk)| first + bulk.ranks.rank(rank) - 1),
        };
        Ok((batch.id, position.ok_or_else(|| damaged("a job's result is missing"))?))
    }

    pub(super) fn view_result(&mut self, tx: &Tx<'_>, batch: u64, position: u64) -> Result<JobView> {
        let batch = self.batch(batch)?;
        let in_bulk = batch
            .bulks
            .range(..=position)
            .next_back()
            .and_then(|(first, bulk)| Some((bulk.ranks.select(position - first)?, bulk)));
        if let Some((rank, bulk)) = in_bulk {
            let (outcome, reason) = (bulk.outcome, bulk.reason.clone());
            let mut view = self.view_untouched(tx, rank)?;
            (view.info.status, view.info.outcome, view.info.reason) =
                (Status::Done, Some(outcome), Some(reason));
            return Ok(view);
        }
        let finished: Finished = tx.require(&result_key(batch.id, position))?;
        let mut view = self.view_untouched(tx, batch.rank(finished.index))?;
        let info = &mut view.info;
        (info.status, info.outcome, info.taker) =
            (Status::Done, Some(finished.outcome), finished.taker().map(String::from));
        (info.attempts, info.history) = (finished.attempts, finished.history);
        let result = finished.result;
        (info.exit_code, info.signal, info.reason) = (result.exit_code, result.signal, result.reason);
        (info.run_seconds, info.cpu_seconds, info.peak_memory) =
            (result.run_seconds, result.cpu_seconds, result.peak_memory);
        (info.stdout, info.stderr, info.files) = (result.stdout, result.stderr, result.files);
        Ok(view)
    }

    /// Job number `offset`, counted from 0, of an event in the log.
    pub fn view_noted(&mut self, tx: &Tx<'_>, note: &[u8], offset: u64) -> Result<JobView> {
        match decode(note)? {
            Note::New(first) => self.view_untouched(tx, first + offset),
            Note::Results(batch, position) => self.view_result(tx, batch, position + offset),
            Note::Live(rank, attempts, taker) => {
                let mut view = self.view_untouched(tx, rank)?;
                view.info.status = if taker.is_some() { Status::Submitted } else { Status::New };
                (view.info.attempts, view.info.taker) = (attempts, taker);
                Ok(view)
            }
        }
    }
}
