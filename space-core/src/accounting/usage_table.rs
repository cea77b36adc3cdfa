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
    pub core_seconds: f64,
    pub cost: f64,
    pub is_new: bool,
    pub end: End,
}

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Succeeded,
    Failed,
    /// The job failed by its own fault, in a batch that has not yet succeeded on any site. That says nothing about this site.
    FailedAnywhere,
    Stopped,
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
        row.failures += u64::from(matches!(used.end, End::Failed | End::FailedAnywhere));
        if matches!(used.end, End::Succeeded | End::Failed) {
            // One success is assumed, so that a first failure does not make the rate certain.
            (row.judged, row.failure_rate) = (RECENT.min(row.judged.max(1) + 1), row.failure_rate(now));
            row.failure_rate += (f64::from(used.end == End::Failed) - row.failure_rate) / row.judged as f64;
            row.as_of = now;
        }
        if !std::mem::replace(&mut row.is_unsaved, true) {
            self.unsaved.push((user.into(), site.into()));
        }
    }

    pub fn failure_rate(&self, user: &str, site: &str, now: Timestamp) -> f64 {
        self.rows.get(user).and_then(|sites| sites.get(site)).map_or(0.0, |row| row.failure_rate(now))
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
