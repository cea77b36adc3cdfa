//! The outbox of webhooks for finished batches. The commit that finishes a batch stores its webhook, and the
//! record stays until the call has succeeded or failed for good.

use super::events::Remark;
use crate::error::Result;
use crate::store::{Key, Table, Tx};
use crate::tuples::Space;
use serde::{Deserialize, Serialize};
use space_model::wire::BatchStatus;
use std::collections::BTreeSet;
use std::time::Duration;

/// The pause between tries starts at a second and doubles, so this many tries take a little over two hours.
const TRIES: u32 = 14;

/// The most concurrent calls for one space.
const AT_ONCE: usize = 16;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PendingWebhook {
    pub number: u64,
    pub url: String,
    pub status: BatchStatus,
    pub finished: jiff::Timestamp,
    failures: u32,
}

#[derive(Default)]
pub struct WebhookOutbox {
    /// The batches that have finished in this round.
    finished: Vec<u64>,
    due: BTreeSet<(Duration, u64)>,
    under_way: BTreeSet<u64>,
}

fn key(number: u64) -> Key {
    Key::new(Table::Webhook).number(number)
}

impl WebhookOutbox {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let mut due = Self::default();
        tx.committed().each(&Key::new(Table::Webhook), |_, notice: PendingWebhook| {
            due.due.insert((Duration::ZERO, notice.number));
            Ok(())
        })?;
        Ok(due)
    }

    pub fn note_finished(&mut self, batch: u64) {
        self.finished.push(batch);
    }

    pub fn take_finished(&mut self) -> BTreeSet<u64> {
        self.finished.drain(..).collect()
    }

    pub fn add(&mut self, tx: &mut Tx<'_>, url: String, status: BatchStatus) -> Result<()> {
        let number = tx.setting::<u64>("webhooks")? + 1;
        tx.set("webhooks", &number)?;
        self.due.insert((Duration::ZERO, number));
        tx.put(key(number), &PendingWebhook { number, url, status, finished: tx.now.wall, failures: 0 })
    }

    /// When the next call is due. None if there is none, or too many are in progress.
    pub fn next(&self) -> Option<Duration> {
        self.due.first().filter(|_| self.under_way.len() < AT_ONCE).map(|(due, _)| *due)
    }

    pub fn hand_out(&mut self, tx: &Tx<'_>) -> Result<Vec<PendingWebhook>> {
        let mut due = Vec::new();
        while self.next().is_some_and(|due| due <= tx.now.monotonic)
            && let Some((_, number)) = self.due.pop_first()
        {
            self.under_way.insert(number);
            due.push(tx.require(&key(number))?);
        }
        Ok(due)
    }

    /// Records the result of a call. Returns true if the webhook has failed for good.
    pub fn settle(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        number: u64,
        failure: Option<Failure>,
    ) -> Result<bool> {
        if !self.under_way.remove(&number) {
            return Ok(false);
        }
        let mut notice: PendingWebhook = tx.require(&key(number))?;
        notice.failures += 1;
        let (kind, is_over) = match &failure {
            None => ("webhook-called", true),
            Some(failure) if failure.is_retryable && notice.failures < TRIES => ("webhook-delayed", false),
            Some(_) => ("webhook-failed", true),
        };
        if is_over {
            tx.delete(key(number));
        } else {
            self.due.insert((tx.now.monotonic + Duration::from_secs(1 << (notice.failures - 1)), number));
            tx.put(key(number), &notice)?;
        }
        if is_over || notice.failures == 1 {
            let reason = failure.as_ref().map(|failure| &*failure.reason);
            Remark::on_batch(kind, notice.status.batch, &notice.status.owner).because(reason).log(space)?;
        }
        Ok(is_over && failure.is_some())
    }
}

pub struct Failure {
    pub reason: String,
    pub is_retryable: bool,
}
