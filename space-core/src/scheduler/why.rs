//! Explains in words why jobs have not started.

use super::Scheduler;
use crate::store::Now;
use crate::table::{QueueKey, Selection, run, within};
use crate::takers::Taker;
use crate::tuples::{Rank, Ranks};
use crate::workflow;
use space_model::job::Status;
use space_model::limits;
use space_model::spec::{Needs, UnmetRequirement};
use space_model::units::format_duration;
use space_model::wire::WaitingGroup;
use std::collections::BTreeMap;

/// The most groups or batches in one reply that get an expected time.
pub const FORECASTS: usize = 32;

impl Scheduler<'_> {
    /// Groups the selected jobs that have not started, each group with its reason: NEW jobs by their requirements,
    /// WAITING jobs, and jobs in a site's queue.
    pub fn why(&self, selection: &Selection, now: Now) -> Vec<WaitingGroup> {
        let group = |ranks: &Ranks, (fits, reason): (bool, String), start_seconds: Option<f64>| {
            let (rank, batch) = (ranks.min()?, self.table.batches.get(&selection.batch)?);
            let first = batch.job_id(rank);
            Some((rank, WaitingGroup { jobs: ranks.len(), first, fits, reason, start_seconds }))
        };
        let [waiting, new] = [Status::Waiting, Status::New]
            .map(|status| run(selection.ranks.clone()) & self.table.sets.with(status));
        let queued = self
            .table
            .ready
            .queues()
            .map(|(queue, ranks)| (queue, &new & ranks))
            .filter(|(_, ranks)| !ranks.is_empty());
        let queued = queued.take(limits::PAGE_ITEMS).enumerate().filter_map(|(number, (queue, ranks))| {
            let obstacle = self.obstacle(queue, ranks.min()?, now);
            let start =
                (number < FORECASTS && obstacle.is_none()).then(|| self.expected_start(queue, &ranks, now));
            let reason =
                obstacle.or_else(|| Some((true, self.describe_competition(queue, ranks.min()?, now)?)))?;
            group(&ranks, reason, start.flatten())
        });
        let (held, unheld) = (&waiting & &self.table.sets.held, &waiting - &self.table.sets.held);
        let (blocked, paused) = (&unheld & &self.table.sets.blocked, &unheld - &self.table.sets.blocked);
        let blocked = self
            .dependants_waiting(blocked, now)
            .into_iter()
            .filter_map(|(ranks, why)| group(&ranks, why, None));
        let is_doubted = |rank| self.table.live.get(&rank).is_some_and(|live| live.doubted.is_some());
        let left = paused
            .min()
            .and_then(|rank| self.table.live.get(&rank)?.timing.due)
            .unwrap_or_default()
            .saturating_sub(now.monotonic);
        let others = [
            group(
                &(&new & &self.table.sets.awaiting_lookup),
                (true, "the server is comparing them with earlier jobs, for reuse".into()),
                None,
            ),
            group(
                &held,
                (false, "on hold, by request or after a restore, until `space release`".into()),
                None,
            ),
            group(
                &paused,
                match paused.min().is_some_and(is_doubted) {
                    true => (
                        true,
                        "they have failed, and their taker's next results will show whether it is broken"
                            .into(),
                    ),
                    false => (
                        true,
                        format!("pausing between attempts; the next starts in {}", format_duration(left)),
                    ),
                },
                None,
            ),
            group(
                &(&new & &self.table.sets.awaiting_inputs),
                (true, "the server is reading the outputs that they need".into()),
                None,
            ),
        ];
        let selected = run(selection.ranks.clone());
        let at_sites = self.takers.each_site().flat_map(|site| {
            let groups = self.takers.pending_at(self.table, site).into_iter();
            groups.map(|(reason, ranks)| {
                (ranks & &selected, format!("waiting for the batch system of {}: {reason}", site.name))
            })
        });
        queued
            .chain(at_sites.filter_map(|(ranks, reason)| group(&ranks, (true, reason), None)))
            .chain(blocked)
            .chain(others.into_iter().flatten())
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .collect()
    }

    /// What keeps a job that is not blocked from ever starting without somebody's help.
    fn stuck_reason(&self, rank: Rank, now: Now) -> Option<String> {
        if self.table.sets.held.contains(rank) && self.table.status(rank) == Some(Status::Waiting) {
            return Some("it is on hold".into());
        }
        let owner = self.table.owner(rank)?.into();
        let (queue, _) = self
            .table
            .ready
            .queues_of(Some(&owner))
            .find(|(queue, ranks)| !queue.spare && ranks.contains(rank))?;
        let obstacle =
            self.obstacle(queue, rank, now).filter(|_| self.table.status(rank) == Some(Status::New));
        obstacle.filter(|(passes, _)| !passes).map(|(_, reason)| reason)
    }

    /// Groups blocked jobs by step. If there are too many steps, the last group holds the jobs of all the rest.
    fn dependants_waiting(&self, mut blocked: Ranks, now: Now) -> Vec<(Ranks, (bool, String))> {
        let mut groups: Vec<(Ranks, (bool, String))> = Vec::new();
        while let Some((first, batch)) =
            blocked.min().and_then(|first| Some((first, self.table.find_batch(first)?)))
        {
            if groups.len() == FORECASTS {
                let fits = groups.iter().any(|(_, (fits, _))| *fits);
                groups.push((blocked, (fits, "they wait for earlier steps".into())));
                break;
            }
            let (reason, root) = workflow::why_blocked(self.table, first);
            let stuck = root.and_then(|root| {
                let batch = self.table.find_batch(root)?;
                Some(format!(
                    "{reason}, and job {} cannot start: {}",
                    batch.job_id(root),
                    self.stuck_reason(root, now)?
                ))
            });
            let ranks = run(batch.similar_jobs(first)) & &blocked;
            blocked -= &ranks;
            groups.push((ranks, (stuck.is_none(), stuck.unwrap_or(reason))));
        }
        groups
    }

    /// Why none of the selected jobs can start, if that is so.
    pub fn blocked(&self, selection: &Selection, now: Now) -> Option<String> {
        let owner = self.table.owner(*selection.ranks.start())?.into();
        let can_start = |(queue, ranks): (&QueueKey, &Ranks)| {
            within(ranks, selection.ranks.clone())
                .next()
                .is_some_and(|rank| self.obstacle(queue, rank, now).is_none())
        };
        if self.table.ready.queues_of(Some(&owner)).any(can_start) {
            return None;
        }
        let groups = self.why(selection, now);
        groups.first().filter(|_| groups.iter().all(|group| !group.fits)).map(|group| group.reason.clone())
    }

    /// What keeps a job from every taker. The flag is true if that will resolve without anybody's help.
    fn obstacle(&self, queue: &QueueKey, rank: Rank, now: Now) -> Option<(bool, String)> {
        let (owner, batch) = (&*queue.owner, self.table.find_batch(rank)?);
        let mut fitting = self.takers.iter().filter(|taker| taker.fits(owner, &queue.needs, now)).peekable();
        if fitting.peek().is_none() {
            return Some((false, self.describe_mismatch(owner, &queue.needs, now)));
        } else if let Some((what, most)) = self.table.exhausted_quota(owner) {
            let reason = format!("{owner} has reached the quota of {most} {what}; `space whoami` shows it");
            return Some((self.table.running(owner) > 0, reason));
        } else if let Some(most) = batch.header.rare.max_running.filter(|_| batch.room() == 0) {
            return Some((
                true,
                format!("their batch has reached its limit of running jobs, which is {most}"),
            ));
        } else if let Some(name) = self.exhausted_limit(queue, rank, now) {
            let (most, wanted) = (self.table.space_limits.most(name)?, *queue.needs.named.get(name)?);
            return Some(match wanted <= most {
                true => (true, format!("they wait for {wanted} of {name}, of which the space has {most}")),
                false => (
                    false,
                    format!(
                        "they need {wanted} of {name}, and the space has {most}; `space limit set` raises that"
                    ),
                ),
            });
        }
        let mut holds = fitting.clone().map(|taker| self.outages.holding(owner, rank, taker.node()));
        if let Some(streak) = holds.next().flatten().filter(|_| holds.all(|other| other.is_some())) {
            return Some((
                true,
                format!(
                    "they are held back during an outage, and one is tried now and then: {}",
                    streak.error
                ),
            ));
        }
        let mut reasons = fitting.map(|taker| {
            let unwanted = self
                .preference(taker, rank)
                .is_none()
                .then(|| "its template or plug-in does not accept them".into());
            let barred =
                || self.check_goal(taker, batch, rank, &queue.needs, now).err().map(|bar| bar.to_string());
            let own = || taker.reason.as_deref().or(taker.site_queue.pilot_failure(queue)).map(String::from);
            let reason = unwanted.or_else(own).or_else(barred)?;
            Some((
                !self.is_planned(taker, batch, &queue.needs, now),
                format!("{} does not start them: {reason}", taker.name),
            ))
        });
        let first = reasons.next()??;
        // Prefer the reason of a site that the batch's plan allows, since it is the most informative.
        let (_, reason) = reasons.try_fold(first, |best, other| {
            other.map(|other| if best.0 && !other.0 { other } else { best })
        })?;
        Some((batch.details.pledged > 0, reason))
    }

    /// Describes what a job that could run is waiting behind.
    fn describe_competition(&self, queue: &QueueKey, rank: Rank, now: Now) -> Option<String> {
        let owner = &*queue.owner;
        if let Some(taker) = self.reservers(rank, now).next() {
            return Some(format!("{} keeps room for the first of them, as the jobs there end", taker.name));
        }
        let home = self.table.size(rank).and_then(|size| self.takers.manager_of(size.home()?));
        if let Some(site) = home.filter(|site| site.fits(owner, &queue.needs, now)) {
            return Some(format!(
                "{} keeps the inputs of the first of them, and is busy; another site gets it if the wait is far longer than the transfer",
                site.name
            ));
        }
        let has_pilots =
            |taker: &&Taker| taker.fits(owner, &queue.needs, now) && !taker.takes(owner, &queue.needs, now);
        let sites = || self.takers.each_site().filter(has_pilots);
        let pilots = sites().next().map(|taker| format!(" or yet to start as pilots of {}", taker.name));
        let pending: String = sites()
            .flat_map(|site| {
                site.site_queue.of_pilots().map(|reason| format!("; at {}, {reason}", site.name))
            })
            .collect();
        let ahead = match (self.table.sets.of(owner)? & self.table.sets.with(Status::New)).rank(rank) - 1 {
            0 => String::new(),
            ahead => format!("; jobs of {owner} ahead: {ahead}"),
        };
        let pilots = pilots.unwrap_or_default();
        Some(format!(
            "the takers that fit are busy{pilots}, or keep room for a job that is due first{ahead}{pending}"
        ))
    }

    /// Explains why no taker fits, by listing what the closest ones lack.
    pub(super) fn describe_mismatch(&self, owner: &str, needs: &Needs, now: Now) -> String {
        let serving = || self.takers.iter().filter(|taker| taker.serves(owner));
        let lacks = serving().filter_map(|taker| {
            let lacks: Vec<_> =
                needs.lacks(&taker.name, taker.open_offer(owner, now)?, taker.time_left(now)).collect();
            Some((lacks, &taker.name))
        });
        let mut lacks: Vec<_> = lacks.collect();
        let is_unnamed = |lack: &UnmetRequirement<'_>| {
            matches!(lack, UnmetRequirement::OneOf("site name" | "host name", _))
        };
        lacks.sort_by_key(|(lacks, name)| (lacks.iter().any(is_unnamed), lacks.len(), *name));
        let fits_otherwise = |taker: &&Taker| {
            taker
                .offer
                .as_ref()
                .is_some_and(|offer| needs.lacks(&taker.name, offer, taker.time_left(now)).next().is_none())
        };
        let aside = serving().filter(fits_otherwise).find_map(|taker| {
            Some(format!("{} is set aside: {}", taker.name, taker.quarantine_reason(Some(owner), now)?))
        });
        let told = lacks.iter().take(3).map(|(lacks, name)| {
            format!(
                "{name} lacks {}",
                lacks.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
            )
        });
        match (lacks.len(), self.takers.iter().len()) {
            (0, 0) => "no taker is connected; start one with `job-taker`".into(),
            (0, _) if serving().next().is_none() => format!(
                "no connected taker accepts jobs of {owner}; start one with `job-taker` and that user's token, or ask a site to add the owner"
            ),
            (0, _) => {
                match serving()
                    .find_map(|taker| Some((&taker.name, taker.quarantine_reason(Some(owner), now)?)))
                {
                    Some((name, reason)) => {
                        format!("no taker takes new jobs, and {name} is set aside: {reason}")
                    }
                    None => "no taker takes new jobs, as all are draining, suspected or reconnecting".into(),
                }
            }
            _ => format!("no taker fits: {}", aside.into_iter().chain(told).collect::<Vec<_>>().join("; ")),
        }
    }
}
