//! The requests that change something and answer at once.

use super::{Control, Machine, Reply, Write};
use crate::error::{Kind, Result, refuse};
use crate::jobs::Upload;
use crate::space::{Change, Holder, Rank, Token};
use crate::store::{Key, Table, Tx};
use space_model::id::Id;
use space_model::job::{Cause, Outcome};
use space_model::limits;
use space_model::wire::{BatchStatus, Data};
use std::time::Duration;

impl Machine {
    pub(super) fn write(&mut self, tx: &mut Tx<'_>, caller: &str, write: Write) -> Result<Vec<Rank>> {
        let Write { documents, jobs, priority, ttl, .. } = write;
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
            next_job = self.jobs.upload(tx, &mut self.space, caller, upload)?.1.unwrap_or_default();
        }
        let ranks = documents.into_iter().map(|document| match document {
            Some(document) => self.space.write(tx, document, priority, ttl),
            None => {
                next_job += 1;
                Ok(next_job - 1)
            }
        });
        ranks.collect()
    }

    pub(super) fn holder(&self, token: Token) -> Result<Holder> {
        self.space.leases.holder(token).ok_or_else(|| {
            Kind::StaleLease
                .because("this lease is not current: it lapsed, or was released, completed or cancelled")
        })
    }

    fn is_document(&self, token: Token) -> bool {
        self.space.documents.leased().contains(token.rank)
    }

    pub(super) fn renew(&mut self, tx: &mut Tx<'_>, token: Token, term: Option<Duration>) -> Result<Reply> {
        let holder = self.holder(token)?;
        self.space.leases.renew(holder, term, tx.now);
        match term {
            Some(term) if self.is_document(token) => self.space.documents.set_term(tx, token, term)?,
            Some(term) => self.jobs.set_term(tx, token, term)?,
            None => {}
        }
        Ok(Reply::Done)
    }

    pub(super) fn release(&mut self, tx: &mut Tx<'_>, token: Token) -> Result<Reply> {
        self.holder(token)?;
        match self.is_document(token) {
            true => self.space.release(tx, token)?,
            false => self.jobs.release(tx, &mut self.space, token, Cause::Released)?,
        }
        Ok(Reply::Done)
    }

    pub(super) fn complete(
        &mut self,
        tx: &mut Tx<'_>,
        caller: &str,
        token: Token,
        mut write: Write,
    ) -> Result<Reply> {
        self.holder(token)?;
        let completion = write.completion.take().map(|completion| *completion);
        self.jobs.admit_completion(tx, token, completion.as_ref())?;
        let written = self.write(tx, caller, write)?;
        match self.is_document(token) {
            true => self.space.remove(tx, token.rank, Change::Take)?,
            false => self.jobs.complete(tx, &mut self.space, token, completion)?,
        }
        Ok(Reply::Written(written))
    }

    pub(super) fn upload(&mut self, tx: &mut Tx<'_>, caller: &str, upload: Upload) -> Result<Reply> {
        Ok(Reply::Status(match self.jobs.upload(tx, &mut self.space, caller, upload)? {
            (batch, Some(_)) => {
                self.jobs.batch_status(&self.jobs.select(tx, caller, &Id::Batch(batch))?, tx.now)?
            }
            (batch, None) => BatchStatus { batch, owner: caller.into(), ..BatchStatus::default() },
        }))
    }

    /// Returns how many jobs it changed.
    pub(super) fn control(
        &mut self,
        tx: &mut Tx<'_>,
        caller: &str,
        id: &Id,
        control: Control,
    ) -> Result<u64> {
        let (selection, jobs, space) = (&self.jobs.select(tx, caller, id)?, &mut self.jobs, &mut self.space);
        match control {
            Control::Cancel => {
                jobs.end_all(tx, space, selection, Outcome::Cancelled, format!("cancelled by {caller}"))
            }
            Control::Hold => jobs.hold(tx, space, selection, true),
            Control::Release => jobs.hold(tx, space, selection, false),
            Control::Rerun(rerun) => jobs.rerun(tx, space, selection, *rerun),
            Control::Purge => jobs.purge(tx, space, selection),
        }
    }

    pub(super) fn set_data(&mut self, tx: &mut Tx<'_>, name: String, data: Option<Data>) -> Result<Reply> {
        let key = Key::new(Table::Data).name(&name);
        match data {
            Some(_) if self.data.len() >= limits::DATA_NAMES && !self.data.contains_key(&name) => {
                refuse!(
                    TooLarge,
                    "a space keeps at most {} names; remove some, or keep a folder under one",
                    limits::DATA_NAMES
                );
            }
            Some(data) => {
                tx.put(key, &data)?;
                self.data.insert(name, data);
            }
            None if self.data.remove(&name).is_some() => tx.delete(key),
            None => refuse!(NotFound, "no data is named \"{name}\"; `space data list` shows the names"),
        }
        self.jobs.has_garbage = true;
        Ok(Reply::Done)
    }
}
