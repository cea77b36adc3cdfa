//! Defines the scheduling policies, of which each space chooses one by name.

use space_model::{Invalid, invalid, text::excerpt};

/// Takers are not compared for a job whose run and transfer each take less than this many seconds.
const MIN_SECONDS_TO_COMPARE: f64 = 1.0;
/// The factors by which a taker's speed, and a job's length, must differ from the others' to affect the choice.
const FASTER: f64 = 1.2;
const LONGER: f64 = 2.0;

/// The facts about a job that decide whether comparing takers is worthwhile.
pub struct JobTraits {
    /// The requesting taker would queue the job instead of starting it.
    pub would_queue: bool,
    pub run: f64,
    pub transfer: f64,
}

/// The predicted times and price of a job on one taker.
#[derive(Clone, Copy)]
pub struct Bid {
    pub wait: f64,
    /// The time to transfer the inputs that the taker lacks, and to start a resident service.
    pub transfer: f64,
    /// The run times on that taker of this job and of an average job. Zero if unknown.
    pub run: f64,
    pub usual_run: f64,
    pub speed: f64,
    pub price: f64,
    /// Lower for a taker that joined earlier.
    pub seniority: f64,
    /// A random number for this pair of job and taker.
    pub lot: u32,
}

/// Compared lexicographically. The lowest wins, and in a tie the taker that asked first.
pub type Cost = [f64; 3];

pub trait Policy: Sync {
    fn name(&self) -> &'static str;

    fn cost(&self, bid: &Bid) -> Cost;

    /// Whether other takers are asked for their bids.
    fn compares(&self, _: &JobTraits) -> bool {
        true
    }

    /// Whether users take turns. If not, jobs go by priority and age, whoever owns them.
    fn shares(&self) -> bool {
        false
    }

    /// How strongly a taker prefers a job over the oldest one in the queue. `speed` is relative to the usual speed, and `length`
    /// is the ratio of the two jobs' run times.
    fn length_preference(&self, _speed: f64, _length: f64) -> f64 {
        0.0
    }
}

struct Fair;

impl Policy for Fair {
    fn name(&self) -> &'static str {
        "fair"
    }

    /// A short job loses little on a slow site, and leaves the fast ones free.
    fn cost(&self, bid: &Bid) -> Cost {
        match bid.run * LONGER < bid.usual_run {
            true => [bid.wait + bid.transfer, bid.speed, bid.price],
            false => [bid.wait + bid.transfer + bid.run, bid.price, 0.0],
        }
    }

    fn compares(&self, stakes: &JobTraits) -> bool {
        stakes.would_queue || stakes.run.max(stakes.transfer) >= MIN_SECONDS_TO_COMPARE
    }

    fn shares(&self) -> bool {
        true
    }

    fn length_preference(&self, speed: f64, length: f64) -> f64 {
        let differs = |ratio: f64, by: f64| ratio >= by || ratio <= 1.0 / by;
        if differs(speed, FASTER) && differs(length, LONGER) {
            speed.ln().signum() * length.ln()
        } else {
            0.0
        }
    }
}

struct EarliestStart;

impl Policy for EarliestStart {
    fn name(&self) -> &'static str {
        "earliest-start"
    }

    fn cost(&self, bid: &Bid) -> Cost {
        [bid.wait + bid.transfer, bid.seniority, 0.0]
    }
}

struct Random;

impl Policy for Random {
    fn name(&self) -> &'static str {
        "random"
    }

    fn cost(&self, bid: &Bid) -> Cost {
        [bid.lot.into(), 0.0, 0.0]
    }
}

/// The first is the default.
pub const POLICIES: [&dyn Policy; 3] = [&Fair, &EarliestStart, &Random];

impl Default for &'static dyn Policy {
    fn default() -> Self {
        POLICIES[0]
    }
}

pub fn policy(name: &str) -> Result<&'static dyn Policy, Invalid> {
    match POLICIES.into_iter().find(|policy| policy.name() == name) {
        Some(policy) => Ok(policy),
        None => invalid!(
            "\"{}\" is not a policy; there are {}",
            excerpt(name),
            POLICIES.map(Policy::name).join(", ")
        ),
    }
}
