//! Renews, releases and completes leases, and adds outputs and checkpoints to a leased job.

use super::admission::{Authorized, Idempotency};
use super::input::{above_zero, lease_token};
use super::permission::can;
use super::stored_files::outputs_of;
use super::tuples::{CheckedWrite, WriteOptions, ids};
use bytes::Bytes;
use futures_util::Stream;
use space_core::error::Result;
use space_core::state_machine::{AttachOutputs, Complete, Release, Renew, SaveCheckpoint, Write};
use space_core::tuples::{Keyed, Token};
use space_model::id::check_inside;
use space_model::job::{Completion, JobResult};
use space_model::wire::{Checkpoint, Ids};
use std::time::Duration;

/// A place in a job's result.
pub enum OutputSlot {
    Stdout,
    Stderr,
    File(String),
}

impl Authorized<can::Renew> {
    /// Starts a fresh term, of a new length if one is given.
    pub async fn renew(&self, lease: &str, term: Option<Duration>) -> Result<()> {
        self.ask(Renew(lease_token(lease)?, above_zero("for", term)?)).await
    }
}

impl Authorized<can::Take> {
    pub async fn release_lease(&self, lease: &str, once: Idempotency<'_>) -> Result<()> {
        let token = lease_token(lease)?;
        self.send(self.keyed(&once)?, Release(token)).await
    }

    /// Removes the leased tuple or finishes the job, and writes the tuples in `xml`, which may be empty.
    pub async fn complete(
        &self,
        lease: &str,
        xml: Bytes,
        options: WriteOptions,
        once: Idempotency<'_>,
    ) -> Result<Ids> {
        self.end_lease(lease_token(lease)?, self.check_write(xml, options, true).await?, once).await
    }

    /// Finishes the leased job with this result.
    pub async fn finish_job(&self, lease: &str, mut result: JobResult, once: Idempotency<'_>) -> Result<Ids> {
        let (token, holds) = (lease_token(lease)?, self.hold_files(outputs_of(&result))?);
        self.check_result(&mut result).await?;
        let completion = Some(Box::new(Completion { result, ..Completion::default() }));
        let write = Write { completion, ..Write::default() };
        self.end_lease(token, CheckedWrite { write, warnings: Vec::new(), holds }, once).await
    }

    /// A lease is completed once, so its token takes the place of the caller's idempotency key.
    async fn end_lease(&self, token: Token, checked: CheckedWrite, once: Idempotency<'_>) -> Result<Ids> {
        let keyed = Keyed::new(&self.caller.user, format!("\0{token}").as_bytes(), &once.content);
        let written = self.commit(Some(keyed), Complete(token, checked.write), checked.holds).await?;
        Ok(ids(written, checked.warnings))
    }

    /// Adds an output to the result of the running job with this lease.
    pub async fn attach_output(
        &self,
        lease: &str,
        slot: OutputSlot,
        bytes: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<()> {
        if let OutputSlot::File(path) = &slot {
            check_inside(path)?;
        }
        let (token, mut outputs) = (lease_token(lease)?, JobResult::default());
        // Renewing first refuses a stale lease before its holder sends a large file.
        self.ask(Renew(token, None)).await?;
        let content = self.receive_content(lease, bytes).await?;
        match slot {
            OutputSlot::Stdout => outputs.stdout = Some(content),
            OutputSlot::Stderr => outputs.stderr = Some(content),
            OutputSlot::File(path) => _ = outputs.files.insert(path, content),
        }
        let holds = self.hold_files(outputs_of(&outputs))?;
        self.commit(None, AttachOutputs(token, outputs), holds).await
    }
}

impl Authorized<can::Upload> {
    /// Replaces the restart files that the running job's next attempt starts from.
    pub async fn save_checkpoint(&self, lease: &str, checkpoint: Checkpoint) -> Result<()> {
        let (token, mut as_result) = (lease_token(lease)?, JobResult::exited(0));
        as_result.files = checkpoint.files;
        let holds = self.hold_files(outputs_of(&as_result))?;
        self.check_result(&mut as_result).await?;
        self.commit(None, SaveCheckpoint(token, Checkpoint { files: as_result.files, ..checkpoint }), holds)
            .await
    }
}
