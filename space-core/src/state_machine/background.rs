//! Carries out the requests of the server's background tasks, which do the I/O that the state machine cannot do.

use super::room::Growth;
use super::{Answer, Context, Reply, Request, StateMachine};

use crate::files::{Edit, Entry, catalogue};
use crate::jobs::{Failure, IoResult, IoTask, PendingWebhook, PreparedPage};
use crate::store::{Key, Tx};
use std::time::Duration;

impl Reply for Option<IoTask> {}

/// Reports the last I/O task's result, if any, and fetches the next task.
pub struct NextIoTask(pub Option<(IoTask, IoResult)>);

impl Request for NextIoTask {
    type Reply = Option<IoTask>;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        if let Some((io_task, result)) = self.0 {
            if let IoResult::Listed(pages) = &result {
                machine.admit_growth(tx, Growth::Data(pages.iter().map(PreparedPage::size).sum()))?;
            }
            machine.jobs.feed(tx, &mut machine.space, io_task, result)?;
        }
        machine.jobs.next_io_task(tx, &mut machine.space).map(Some)
    }
}

#[derive(Debug)]
pub struct DueWebhooks {
    pub due: Vec<PendingWebhook>,
    /// The time until the next call is due.
    pub next: Option<Duration>,
}

impl Reply for DueWebhooks {}

/// Reports the outcome of a webhook call, if any, and fetches the calls that are due.
pub struct NextWebhooks(pub Option<(u64, Option<Failure>)>);

impl Request for NextWebhooks {
    type Reply = DueWebhooks;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        let outbox = &mut machine.jobs.webhook_outbox;
        if let Some((number, failure)) = self.0
            && outbox.settle(tx, &mut machine.space, number, failure)?
        {
            machine.jobs.accounting.meters().failed_webhooks.inc();
        }
        let due = outbox.hand_out(tx)?;
        Ok(Some(DueWebhooks { due, next: outbox.next().map(|due| due.saturating_sub(tx.now.monotonic)) }))
    }
}

impl Reply for Vec<Option<Entry>> {}

/// Changes the entries of stored files, by their hashes. The reply has the entries as they are afterwards.
pub struct EditCatalogue(pub Vec<(String, Edit)>);

impl Request for EditCatalogue {
    type Reply = Vec<Option<Entry>>;

    fn apply(self, _: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        catalogue::apply(tx, self.0).map(Some)
    }
}

/// Removes the grants of files that no longer exist.
pub struct RemoveGrants(pub Vec<Key>);

impl Request for RemoveGrants {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        self.0.into_iter().try_for_each(|key| machine.jobs.table.grants.remove(tx, key)).map(Some)
    }
}

/// Ends every lease, for a server that knows that their holders have died with its predecessor.
pub struct ReleaseAll;

impl Request for ReleaseAll {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        machine.release_all(tx).map(Some)
    }
}

impl Reply for bool {}

/// Asks whether the records of all purged jobs have been deleted. Each round deletes some.
pub struct IsCleanupDone;

impl Request for IsCleanupDone {
    type Reply = bool;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        Ok(Some(machine.jobs.is_cleanup_done()))
    }
}
