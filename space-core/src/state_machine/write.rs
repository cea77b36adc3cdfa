//! Writes tuples, some of which may be jobs.

use super::room::Growth;
use super::{Answer, Context, Request, StateMachine, Written};
use crate::caller::{Caller, Name};
use crate::error::{Result, refuse};
use crate::jobs::{PreparedPage, Upload};
use crate::store::Tx;
use crate::tuples::{Prepared, Rank};
use space_model::job::{Completion, WrittenJob, is_job};
use space_model::page::Page;
use space_model::xml::Document;
use space_model::{Invalid, invalid};
use std::time::Duration;

/// Tuples to write in one step.
#[derive(Default)]
pub struct Write {
    /// In the order given, with `None` in the place of each job.
    pub documents: Vec<Option<Prepared>>,
    /// The jobs, which become one batch.
    pub jobs: Vec<PreparedPage>,
    /// The result that a DONE job among the tuples reports.
    pub completion: Option<Box<Completion>>,
    pub priority: i16,
    pub ttl: Option<Duration>,
}

impl Write {
    /// Splits documents into plain tuples and jobs, and calls `inspect` for each job.
    pub fn prepare(
        documents: Vec<Document>,
        caller: &str,
        completes: bool,
        mut inspect: impl FnMut(&WrittenJob),
    ) -> Result<Self> {
        let mut write = Self::default();
        let several = documents.len() > 1;
        for (number, document) in (1..).zip(documents) {
            let place =
                |error: Invalid| if several { error.within(format_args!("tuple {number}")) } else { error };
            if completes && Completion::is_one(document.root()) {
                if write
                    .completion
                    .replace(Box::new(Completion::read(document.root()).map_err(place)?))
                    .is_some()
                {
                    invalid!("a lease finishes one job, but there are several with Status DONE");
                }
            } else if is_job(document.root()) {
                let job = WrittenJob::read(&document, caller).map_err(place)?;
                inspect(&job);
                write.jobs.push(PreparedPage::new(Page::of(vec![job.spec]), vec![job.written])?);
                write.documents.push(None);
            } else {
                write.documents.push(Some(Prepared::new(document)));
            }
        }
        Ok(write)
    }

    /// About how many bytes the write adds to the store.
    pub(super) fn size(&self) -> u64 {
        let result = self.completion.as_ref().map_or(0, |completion| completion.result.weight() as u64);
        let documents = self.documents.iter().flatten().map(Prepared::size).map(|size| size + 200);
        result + documents.chain(self.jobs.iter().map(PreparedPage::size)).sum::<u64>()
    }
}

impl Request for Write {
    type Reply = Written;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        machine.admit_growth(tx, Growth::Data(self.size()))?;
        Ok(Some(Written(machine.write(tx, &context.caller, self, 0)?)))
    }
}

impl StateMachine {
    /// `freed` is the number of the caller's tuples that the same step removes, which offsets the quota.
    pub(super) fn write(
        &mut self,
        tx: &mut Tx<'_>,
        caller: &Caller,
        write: Write,
        freed: u64,
    ) -> Result<Vec<Rank>> {
        let Write { documents, jobs, priority, ttl, .. } = write;
        if caller.is_taker() && !documents.is_empty() {
            refuse!(
                Forbidden,
                "the taker role writes no tuples; complete the lease with the job's result alone"
            );
        }
        let sizes = || documents.iter().flatten().map(Prepared::size);
        self.admit_tuples(&caller.user, (sizes().count() as u64).saturating_sub(freed))?;
        self.admit_bytes(&caller.user, sizes().chain(jobs.iter().map(PreparedPage::size)).sum())?;
        let mut next_job = 0;
        // The jobs go first, because only they can be refused.
        if !jobs.is_empty() {
            if ttl.is_some() {
                refuse!(
                    Invalid,
                    "a job has no lifetime; write it without ttl, and cancel it when it is no longer wanted"
                );
            }
            let upload = Upload { priority, pages: jobs, last: true, ..Upload::default() };
            next_job = self.jobs.submit(tx, &mut self.space, caller, upload, Ok(()))?.1.unwrap_or_default();
        }
        let ranks = documents.into_iter().map(|document| match document {
            Some(document) => self.space.write(tx, document, Name::new(&caller.user), priority, ttl),
            None => {
                next_job += 1;
                Ok(next_job - 1)
            }
        });
        ranks.collect()
    }
}
