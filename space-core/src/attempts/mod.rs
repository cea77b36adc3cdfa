//! Follows a job's attempts from the first start to the result, and tells the other parts of each change.

mod bulk;
mod checkpoints;
mod disk;
mod doubts;
mod end;
mod keeping;
mod lifecycle;
mod outages;
mod outlasting;
mod own_failures;
mod plain;
mod quarantine;
mod start;
mod timers;
mod verdict;
mod width;

pub use lifecycle::Ending;
pub use start::assigned;
pub use verdict::LOST_RETRIES;

use crate::accounting::Accounting;
use crate::effect::Effect;
use crate::history::{Digests, WebhookOutbox};
use crate::incidents::Incidents;
use crate::retention::Retention;
use crate::scheduler::{Plans, Scheduler};
use crate::store::Tx;
use crate::table::JobTable;
use crate::takers::Takers;
use crate::tuples::Space;
use crate::workflow::Reviews;

/// The parts that an attempt's start or end concerns, borrowed for one change. The attempts themselves are in the table.
pub struct Attempts<'a, 't> {
    pub tx: &'a mut Tx<'t>,
    pub space: &'a mut Space,
    pub table: &'a mut JobTable,
    pub takers: &'a mut Takers,
    pub accounting: &'a mut Accounting,
    pub incidents: &'a mut Incidents,
    pub plans: &'a Plans,
    pub reviews: &'a mut Reviews,
    pub retention: &'a mut Retention,
    pub digests: &'a mut Digests,
    pub webhook_outbox: &'a mut WebhookOutbox,
    pub effects: &'a mut Vec<Effect>,
}

impl Attempts<'_, '_> {
    pub fn scheduler(&self) -> Scheduler<'_> {
        Scheduler {
            table: self.table,
            takers: self.takers,
            accounting: self.accounting,
            plans: self.plans,
            outages: &self.incidents.outages,
        }
    }
}
