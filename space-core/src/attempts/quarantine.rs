//! Sets a node or a whole site aside for one owner's jobs, and takes it back once a probe has succeeded.

use super::Attempts;
use crate::error::Result;
use crate::incidents::Record;
use crate::takers::Taker;
use crate::tuples::{Holder, Rank};
use space_model::units::format_duration;
use space_model::wire::IncidentCause;
use std::collections::BTreeSet;

fn is_about(record: &Record, taker: &Taker) -> bool {
    let key = match record.shown.cause {
        IncidentCause::Node => taker.node(),
        IncidentCause::Site => taker.site(),
        _ => return false,
    };
    record.shown.open
        && record.key == key
        && record.quarantine.as_ref().is_some_and(|(user, _)| *user == taker.user)
}

impl Attempts<'_, '_> {
    /// The takers of this one's site, if it looks as if the whole site is at fault: most of its nodes fail, and none does well.
    fn failing_site(&self, taker: &Taker, owner: &str) -> Option<Vec<Holder>> {
        let since = taker.records.get(owner)?.failing_since;
        let all: Vec<_> = self
            .takers
            .iter()
            .filter(|other| other.site() == taker.site() && other.user == taker.user)
            .collect();
        let workers = all.iter().filter(|other| !other.has_queue());
        let nodes = |chosen: &dyn Fn(&Taker) -> bool| {
            workers
                .clone()
                .filter(|other| chosen(other))
                .map(|other| other.node())
                .collect::<BTreeSet<_>>()
                .len()
        };
        let failing = nodes(&|other| other.records.get(owner).is_some_and(|record| record.failures > 0));
        let is_well =
            |other: &Taker| other.records.get(owner).is_some_and(|record| record.has_worked_since(since));
        let is_site =
            taker.has_queue() || failing >= 2 && 2 * failing > nodes(&|_| true) && nodes(&is_well) == 0;
        is_site.then(|| all.iter().map(|other| other.holder).collect())
    }

    /// Sets a taker aside for the owner of this job, since it fails jobs that others run well.
    pub(super) fn quarantine(&mut self, holder: Holder, rank: Rank, reason: &str) -> Result<()> {
        let (batch, now, lease) = (self.table.batch_of(rank)?, self.tx.now, self.takers.terms().lease);
        let owner = &*batch.header.owner;
        let Some(taker) = self.takers.get(holder).filter(|taker| taker.aside(Some(owner), now).is_none())
        else {
            return Ok(());
        };
        let (site, track) = (self.failing_site(taker, owner), taker.records.get(owner));
        let error = track.and_then(|record| record.error.clone());
        let (cause, key) = match site {
            Some(_) => (IncidentCause::Site, taker.site()),
            None => (IncidentCause::Node, taker.node()),
        };
        let holders = site.unwrap_or(vec![holder]);
        let takers: Vec<_> = holders.iter().filter_map(|holder| self.takers.get(*holder)).collect();
        // What was put down to these takers one by one, or to the jobs, now has its cause.
        let superseded = self.incidents.remove(owner, |record| match record.shown.cause {
            IncidentCause::Node => {
                cause == IncidentCause::Site && takers.iter().any(|taker| is_about(record, taker))
            }
            IncidentCause::Input | IncidentCause::Program | IncidentCause::Outage | IncidentCause::Disk => {
                error.as_ref().is_some_and(|error| error.likeness == record.key)
                    && record.shown.takers.iter().all(|name| takers.iter().any(|taker| taker.name == *name))
            }
            _ => false,
        });
        let record = self.incidents.entry((owner, cause, key), |record| is_about(record, taker), now.wall);
        for taker in &takers {
            record.add(Some(batch.id), &taker.name, now.wall);
        }
        record.shown.count = takers
            .iter()
            .filter_map(|taker| taker.records.get(owner))
            .map(|track| u64::from(track.failures))
            .sum();
        record.shown.began =
            superseded.iter().map(|earlier| earlier.shown.began).fold(record.shown.began, Ord::min);
        record.shown.error = record.shown.error.take().or(error.map(|error| error.line));
        (record.shown.subject, record.shown.open) = (record.key.clone(), true);
        record.shown.condition = self.takers.odd_reading(taker, owner);
        let (user, times) = (taker.user.clone(), taker.aside.get(owner).map_or(0, |aside| aside.times));
        let time = (lease / 2).saturating_mul(1 << times.min(6));
        record.quarantine = Some((user, now.monotonic + time));
        record.shown.action = format!(
            "it is set aside for {}, and then gets a job to try; its jobs run elsewhere",
            format_duration(time)
        );
        let reason = if holders.len() > 1 {
            format!("most nodes of {key} fail jobs that other sites run well")
        } else {
            reason.into()
        };
        for holder in holders {
            if let Some(taker) = self.takers.get_mut(holder) {
                taker.set_aside(self.space, (owner, Some(batch.id)), &reason, (time, times + 1), now)?;
            }
        }
        self.table.ready.changed = true;
        Ok(())
    }

    /// A pilot is as new as its batch job, but its node and its site are not.
    pub fn inherit_quarantines(&mut self, holder: Holder) -> Result<()> {
        let now = self.tx.now;
        let Some(pilot) = self.takers.get_mut(holder).filter(|taker| taker.site() != taker.name) else {
            return Ok(());
        };
        for record in self.incidents.open() {
            if let Some((_, until)) = record.quarantine.as_ref().filter(|_| is_about(record, pilot)) {
                let reason = format!("jobs have failed at {}, and other takers run them well", record.key);
                let time = until.saturating_sub(now.monotonic);
                pilot.set_aside(self.space, (&record.shown.user, None), &reason, (time, 1), now)?;
            }
        }
        Ok(())
    }

    /// Takes a taker back whose probe has succeeded. If its whole site was set aside, the other nodes get their probes at once.
    pub(super) fn end_quarantine(&mut self, holder: Holder, rank: Rank) {
        let (Some(owner), now) = (self.table.owner(rank), self.tx.now) else { return };
        let is_probed = |taker: &&Taker| taker.aside.get(owner).is_some_and(|aside| aside.times > 0);
        let Some(taker) = self.takers.get(holder).filter(is_probed) else { return };
        if let Some(record) = self.incidents.find(owner, |record| is_about(record, taker)) {
            let time = format_duration(now.wall.duration_since(record.shown.began).unsigned_abs());
            record.shown.action =
                format!("it was set aside, and taken back after {time}, when a job succeeded there");
            record.shown.open = false;
        }
        for holder in self.takers.head_of(holder).into_iter().chain([holder]) {
            self.takers.update(holder, |taker| {
                taker.aside.get_mut(owner).into_iter().for_each(|aside| aside.times = 0)
            });
        }
        self.table.ready.changed = true;
    }

    /// Counts a failure towards the open incident of its taker. Returns false if there is none.
    pub(super) fn count_in_quarantine(&mut self, owner: &str, batch: u64, taker: &str) -> bool {
        let is_it = |record: &Record| {
            record.shown.open
                && record.quarantine.is_some()
                && record.shown.takers.iter().any(|name| name == taker)
        };
        self.incidents
            .find(owner, is_it)
            .map(|record| record.add(Some(batch), taker, self.tx.now.wall))
            .is_some()
    }
}
