//! Keeps the account of what has gone wrong, and of what was done about it. `attempts/` finds the causes and acts on them.
//!
//! Each incident belongs to one user and is made of that user's jobs alone, so it shows nobody another's data.

mod error_text;
mod outages;

pub use error_text::ErrorText;
pub use outages::{Outages, Streak};

use crate::caller::Caller;
use crate::error::Result;
use crate::store::{Key, Now, Table, Tx};
use crate::takers::Taker;
use crate::tuples::{Rank, Ranks};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use space_model::limits;
use space_model::text::counted;
use space_model::wire::{Incident, IncidentCause, RemedyRun};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

const KEPT: SignedDuration = SignedDuration::from_hours(7 * 24);
/// The most batches and takers that an incident names.
const NAMED: usize = 16;
/// A batch is told that its program is at fault after this many failures.
const TOLD_AFTER: u64 = 5;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub shown: Incident,
    /// What further failures must have in common with it: a node, a site, or the likeness of an error.
    pub key: String,
    /// For failures that are the jobs' own: their task type, the values that all of them have, and the contents of the
    /// inputs that go with those values.
    pub task: String,
    pub values: Vec<(String, String)>,
    pub inputs: Vec<String>,
    /// For a remedy, the owners that its taker serves. None stands for all.
    pub audience: Option<Vec<String>>,
    /// For a node or site, the user of its takers, and the end of their quarantine.
    #[serde(skip)]
    pub quarantine: Option<(std::sync::Arc<str>, Duration)>,
    /// For an outage that is over, its jobs, and how many of them have failed for good all the same.
    #[serde(skip)]
    pub jobs: (Ranks, u64),
}

impl Record {
    pub fn add(&mut self, batch: Option<u64>, taker: &str, now: Timestamp) {
        let shown = &mut self.shown;
        (shown.count, shown.latest) = (shown.count + 1, now);
        shown
            .batches
            .extend(batch.filter(|batch| shown.batches.len() < NAMED && !shown.batches.contains(batch)));
        if shown.takers.len() < NAMED && !shown.takers.iter().any(|known| known == taker) {
            shown.takers.push(taker.into());
        }
    }
}

#[derive(Default)]
pub struct Incidents {
    /// The oldest first.
    by_user: BTreeMap<String, Vec<Record>>,
    latest_id: u64,
    unsaved: BTreeSet<(u64, String)>,
    pub outages: Outages,
}

fn key(id: u64) -> Key {
    Key::new(Table::Incident).number(id)
}

impl Incidents {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let mut incidents = Self::default();
        tx.committed().each(&Key::new(Table::Incident), |_, mut record: Record| {
            // Quarantines and holds end with the server. They come back if the failures go on.
            record.shown.open = false;
            incidents.latest_id = record.shown.id;
            incidents.by_user.entry(record.shown.user.clone()).or_default().push(record);
            Ok(())
        })?;
        Ok(incidents)
    }

    pub fn save(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        for (id, user) in std::mem::take(&mut self.unsaved) {
            match self.of(&user).find(|record| record.shown.id == id) {
                Some(record) => tx.put(key(id), record)?,
                None => tx.delete(key(id)),
            }
        }
        Ok(())
    }

    /// A user's incidents, the latest first.
    pub fn of(&self, user: &str) -> impl Iterator<Item = &Record> + use<'_> {
        self.by_user.get(user).into_iter().flatten().rev()
    }

    pub fn open(&self) -> impl Iterator<Item = &Record> {
        self.by_user.values().flatten().filter(|record| record.shown.open)
    }

    /// Finds the latest incident that fits, to change it.
    pub fn find(&mut self, user: &str, fits: impl Fn(&Record) -> bool) -> Option<&mut Record> {
        let record = self.by_user.get_mut(user)?.iter_mut().rfind(|record| fits(record))?;
        self.unsaved.insert((record.shown.id, user.into()));
        Some(record)
    }

    pub fn remove(&mut self, user: &str, fits: impl Fn(&Record) -> bool) -> Vec<Record> {
        let records = self.by_user.get_mut(user).into_iter();
        let removed: Vec<_> =
            records.flat_map(|records| records.extract_if(.., |record| fits(record))).collect();
        self.unsaved.extend(removed.iter().map(|record| (record.shown.id, user.into())));
        removed
    }

    /// Notes that a job has failed for good. If most jobs of an outage do so after it, there was none.
    pub fn note_failure_after_outage(&mut self, owner: &str, likeness: &str, rank: Rank) {
        for record in self.by_user.get_mut(owner).into_iter().flatten() {
            record.jobs.1 += u64::from(record.key == likeness && record.jobs.0.contains(rank));
        }
        self.remove(owner, |record| 2 * record.jobs.1 > record.jobs.0.len());
    }

    /// Finds the latest incident that fits, or else begins one with this cause and key.
    pub fn entry(
        &mut self,
        (user, cause, key): (&str, IncidentCause, &str),
        fits: impl Fn(&Record) -> bool,
        now: Timestamp,
    ) -> &mut Record {
        if !self.of(user).any(&fits) {
            let surplus = self.of(user).filter(|record| !record.shown.open).nth(limits::INCIDENTS / 2);
            let surplus = surplus.or(self.of(user).nth(limits::INCIDENTS - 1)).map(|record| record.shown.id);
            self.remove(user, |record| {
                Some(record.shown.id) == surplus || now.duration_since(record.shown.latest) > KEPT
            });
        }
        let records = self.by_user.entry(user.into()).or_default();
        let position = records.iter().rposition(fits).unwrap_or_else(|| {
            self.latest_id += 1;
            let shown = Incident {
                id: self.latest_id,
                cause,
                user: user.into(),
                began: now,
                latest: now,
                ..Incident::default()
            };
            records.push(Record { shown, key: key.into(), ..Record::default() });
            records.len() - 1
        });
        self.unsaved.insert((records[position].shown.id, user.into()));
        &mut records[position]
    }

    /// The runs of one remedy at one site form one incident, as long as they end alike.
    pub fn note_remedy(&mut self, taker: &Taker, run: RemedyRun, now: Timestamp) {
        let cut = |text: String| text[..text.floor_char_boundary(1000)].to_owned();
        let (name, action) = (cut(run.name), cut(run.action));
        let key = format!("{} {name} {action}", taker.site());
        let is_it = |record: &Record| record.shown.cause == IncidentCause::Remedy && record.key == key;
        let record = self.entry((&taker.user, IncidentCause::Remedy, &key), is_it, now);
        record.add(None, &taker.name, now);
        (record.shown.subject, record.shown.action, record.audience) = (name, action, taker.audience());
        (record.shown.condition, record.shown.error) = (run.condition.map(cut), run.error.map(cut));
    }

    pub fn blames_program(&self, owner: &str, task: &str) -> bool {
        self.of(owner).any(|record| {
            record.shown.cause == IncidentCause::Program && record.shown.count > 1 && record.task == task
        })
    }

    /// Says so if a batch's jobs fail wherever they run.
    pub fn diagnosis(&self, owner: &str, batch: u64) -> Option<String> {
        let Incident { count, takers, error, .. } =
            self.of(owner).map(|record| &record.shown).find(|shown| {
                shown.cause == IncidentCause::Program
                    && shown.count >= TOLD_AFTER
                    && shown.batches.contains(&batch)
            })?;
        let takers =
            if takers.len() < NAMED { counted(takers.len() as u64, "taker") } else { "many takers".into() };
        Some(format!(
            "the program is the likely cause, since {count} jobs have failed alike on {takers} and none like them has succeeded: {}",
            error.as_deref().unwrap_or_default()
        ))
    }

    /// The incidents that a caller may see, the oldest first. A quarantine whose taker has not failed since it ended is over.
    pub fn list(&self, caller: &Caller, lease: Duration, now: Now) -> Vec<Incident> {
        let shown = self.by_user.values().flatten().filter_map(|record| {
            let (is_own, shown) = (caller.sees(&record.shown.user), &record.shown);
            let is_served = shown.cause == IncidentCause::Remedy
                && record
                    .audience
                    .as_ref()
                    .is_none_or(|owners| owners.iter().any(|owner| caller.sees(owner)));
            let is_news = shown.cause != IncidentCause::Program || shown.count > 1;
            let is_stale =
                record.quarantine.as_ref().is_some_and(|(_, until)| *until + lease < now.monotonic);
            ((is_own || is_served) && is_news && now.wall.duration_since(shown.latest) <= KEPT).then(|| {
                Incident {
                    open: shown.open && !is_stale,
                    // What a site's command has printed may name other owners' files.
                    error: shown.error.clone().filter(|_| is_own),
                    ..shown.clone()
                }
            })
        });
        let mut shown: Vec<_> = shown.collect();
        shown.sort_by_key(|incident| incident.id);
        shown.split_off(shown.len().saturating_sub(limits::PAGE_ITEMS))
    }
}
