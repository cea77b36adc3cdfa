//! Records what each user's attempts have used and cost at each site, and how often they fail there.

use crate::error::Result;
use crate::store::{Key, Table, Tx};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::limits;
use space_model::wire::SiteUsage;
use std::collections::BTreeMap;

const OTHER_SITES: &str = "(others)";
/// The window of the failure rate's moving average, in attempts.
const RECENT: u64 = 64;

/// The usage of one attempt, or what it has added since it was last counted.
pub struct Use {
    pub seconds: f64,
    pub core_seconds: f64,
    pub cost: f64,
    pub is_new: bool,
    pub end: End,
}

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Succeeded,
    Failed,
    /// It was killed or lost, as happens the more often the longer an attempt runs. The flag says that its taker fell silent.
    Interrupted(bool),

    /// The job failed by its own fault, in a batch that has not yet succeeded on any site. That says nothing about this site.
    FailedAnywhere,
    Stopped,
}

/// How an owner's attempts fail at a site.
#[derive(Debug, Clone, Copy, Default)]
pub struct Risk {
    /// The probability of a failure that does not depend on the run time.
    pub per_attempt: f64,
    /// The interruptions in each second of running, and how many that rate rests on.
    pub per_second: f64,
    pub interruptions: f64,
    /// The share of those that are noticed only when a lease runs out.
    pub silent: f64,
}

#[derive(Default, Serialize, Deserialize)]
struct Row {
    attempts: u64,
    failures: u64,
    core_seconds: f64,
    cost: f64,
    /// The failure rate at `as_of`. `judged` is the number of attempts behind it.
    failure_rate: f64,
    as_of: Timestamp,
    judged: u64,
    /// The part of that rate which interruptions make up.
    #[serde(default)]
    interrupted_rate: f64,
    /// Sums that decay, as of `as_of` too: the time that attempts have run, the interruptions, and the silent ones of those.
    #[serde(default)]
    exposure: [f64; 3],
    #[serde(skip)]
    is_unsaved: bool,
}

impl Row {
    /// The rate decays over time, since a site that is avoided because of it cannot show that it has recovered.
    fn failure_rate(&self, now: Timestamp) -> f64 {
        self.failure_rate * super::shares::decay_factor(self.as_of, now)
    }
}

#[derive(Default)]
pub struct UsageTable {
    /// By user, then by site, so that one user's failures do not make another pay for replicas.
    rows: BTreeMap<String, BTreeMap<String, Row>>,
    unsaved: Vec<(String, String)>,
}

impl UsageTable {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let mut usage_table = Self::default();
        tx.committed().each(&Key::new(Table::Usage), |key, row: Row| {
            let (user, site) = key.name_and_owner()?;
            usage_table.rows.entry(user.into()).or_default().insert(site.into(), row);
            Ok(())
        })?;
        Ok(usage_table)
    }

    pub fn save(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        for (user, site) in self.unsaved.drain(..) {
            if let Some(row) = self.rows.get_mut(&user).and_then(|sites| sites.get_mut(&site)) {
                row.is_unsaved = false;
                tx.put(Key::new(Table::Usage).owned(&user, &site), row)?;
            }
        }
        Ok(())
    }

    pub fn add(&mut self, user: &str, site: &str, used: &Use, now: Timestamp) {
        let sites = self.rows.entry(user.into()).or_default();
        let site =
            if sites.len() < limits::USAGE_SITES || sites.contains_key(site) { site } else { OTHER_SITES };
        let row = sites.entry(site.into()).or_default();
        row.attempts += u64::from(used.is_new);
        row.core_seconds += used.core_seconds;
        row.cost += used.cost;
        row.failures +=
            u64::from(matches!(used.end, End::Failed | End::Interrupted(_) | End::FailedAnywhere));
        let decay = super::shares::decay_factor(row.as_of, now);
        let is_interrupted = matches!(used.end, End::Interrupted(_));
        let more =
            [used.seconds.max(0.0), is_interrupted.into(), (used.end == End::Interrupted(true)).into()];
        row.exposure = std::array::from_fn(|at| row.exposure[at] * decay + more[at]);
        (row.failure_rate, row.interrupted_rate, row.as_of) =
            (row.failure_rate * decay, row.interrupted_rate * decay, now);
        if matches!(used.end, End::Succeeded | End::Failed | End::Interrupted(_)) {
            // One success is assumed, so that a first failure does not make the rate certain.
            row.judged = RECENT.min(row.judged.max(1) + 1);
            row.failure_rate +=
                (f64::from(used.end != End::Succeeded) - row.failure_rate) / row.judged as f64;
            row.interrupted_rate += (f64::from(is_interrupted) - row.interrupted_rate) / row.judged as f64;
        }
        if !std::mem::replace(&mut row.is_unsaved, true) {
            self.unsaved.push((user.into(), site.into()));
        }
    }

    pub fn failure_rate(&self, user: &str, site: &str, now: Timestamp) -> f64 {
        self.rows.get(user).and_then(|sites| sites.get(site)).map_or(0.0, |row| row.failure_rate(now))
    }

    /// The risk for a job of this length. One such run without an interruption is assumed, so that old evidence fades.
    pub fn risk(&self, user: &str, site: &str, seconds: f64, now: Timestamp) -> Risk {
        let Some(row) = self.rows.get(user).and_then(|sites| sites.get(site)) else { return Risk::default() };
        let decay = super::shares::decay_factor(row.as_of, now);
        let [time, interruptions, silent] = row.exposure.map(|sum| sum * decay);
        Risk {
            per_attempt: (decay * (row.failure_rate - row.interrupted_rate) / (1.0 - row.interrupted_rate))
                .clamp(0.0, 0.99),
            per_second: interruptions / (time + seconds),
            interruptions,
            silent: silent / interruptions.max(f64::MIN_POSITIVE),
        }
    }

    /// The usage of one user, or with `None` of all.
    pub fn report(&self, only: Option<&str>) -> Vec<SiteUsage> {
        let users = self.rows.iter().filter(|(user, _)| only.is_none_or(|only| only == *user));
        let rows = users.flat_map(|(user, sites)| sites.iter().map(move |(site, row)| (user, site, row)));
        rows.map(|(user, site, row)| SiteUsage {
            user: user.clone(),
            site: site.clone(),
            attempts: row.attempts,
            failures: row.failures,
            core_hours: row.core_seconds / 3600.0,
            cost: row.cost,
        })
        .collect()
    }
}
