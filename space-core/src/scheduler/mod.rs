//! Decides which taker gets which job, and predicts when. It reads the other parts and changes none of them: `jobs/dispatch.rs`
//! carries out its decisions.

mod capacity;
mod claims;
mod forecast;
mod goals;
mod locality;
mod next;
mod order;
mod placement;
mod plan;
mod planning;
mod policy;
mod protection;
mod quotes;
mod reservation;
mod run_times;
mod sampling;
mod selection;
mod why;

pub use next::Choice;
pub use policy::{POLICIES, Policy, policy};
pub use why::FORECASTS;

use crate::accounting::Accounting;
use crate::accounting::Turn;
use crate::error::Result;
use crate::incidents::Outages;
use crate::store::{Now, Tx};
use crate::table::{JobTable, Target};
use crate::takers::Takers;
use space_model::spec::Needs;
use space_model::wire::Quote;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

/// The result of the latest planning of a batch.
#[derive(Default)]
pub struct GoalState {
    due: Duration,
    /// For each set of requirements in the plan, the highest tariff allowed. Other sets get the lowest of these tariffs.
    max_tariff: Vec<(Arc<Needs>, f64)>,
    headroom: f64,
    /// What its running attempts have cost beyond the amounts set aside for them.
    overrun: f64,
    out_of_reach: Option<String>,
    /// What could be had instead, with the time and the goal that this was worked out for.
    alternatives: Option<(Duration, Target, Vec<Quote>)>,
}

/// The setting with the name of the space's policy.
const POLICY: &str = "policy";

/// What the scheduler keeps from round to round: the space's policy, and the plans of the batches that have a goal.
#[derive(Default)]
pub struct Plans {
    policy: &'static dyn Policy,
    by_batch: HashMap<u64, GoalState>,
    /// The same batches, by when they are next planned.
    due: BTreeSet<(Duration, u64)>,
}

impl Plans {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        Ok(Self { policy: policy(&tx.setting::<String>(POLICY)?).unwrap_or_default(), ..Self::default() })
    }

    pub fn policy(&self) -> &'static dyn Policy {
        self.policy
    }

    pub fn set_policy(&mut self, tx: &mut Tx<'_>, policy: &'static dyn Policy) -> Result<()> {
        self.policy = policy;
        tx.set(POLICY, &policy.name())
    }

    /// The batch that is to be planned next, and when.
    pub fn next_due(&self) -> Option<(Duration, u64)> {
        self.due.first().copied()
    }

    /// Why a batch will miss its goal, if it will.
    pub fn out_of_reach(&self, batch: u64) -> Option<String> {
        self.by_batch.get(&batch)?.out_of_reach.clone()
    }

    pub fn alternatives(&self, batch: u64) -> Vec<Quote> {
        let known = self.by_batch.get(&batch).and_then(|plan| plan.alternatives.as_ref());
        known.map(|(.., quotes)| quotes.clone()).unwrap_or_default()
    }

    /// Replaces or drops a batch's plan. Returns true if the new plan may let other takers have its jobs.
    pub fn replace(&mut self, batch: u64, plan: Option<GoalState>) -> bool {
        let earlier =
            self.by_batch.remove(&batch).inspect(|earlier| _ = self.due.remove(&(earlier.due, batch)));
        let Some(plan) = plan else { return false };
        let is_same = earlier
            .is_some_and(|earlier| earlier.max_tariff == plan.max_tariff && earlier.overrun == plan.overrun);
        self.due.insert((plan.due, batch));
        self.by_batch.insert(batch, plan);
        !is_same
    }
}

/// The parts that the scheduler decides from.
pub struct Scheduler<'a> {
    pub table: &'a JobTable,
    pub takers: &'a Takers,
    pub accounting: &'a Accounting,
    pub plans: &'a Plans,
    pub outages: &'a Outages,
}

impl Scheduler<'_> {
    fn turn(&self, owner: &str, now: Now) -> Turn {
        if self.plans.policy.shares() {
            self.accounting.shares().turn(owner, self.table.weight(owner), now.wall)
        } else {
            Turn::default()
        }
    }
}
