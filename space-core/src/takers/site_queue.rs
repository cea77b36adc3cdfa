//! Tracks what is known of a site's batch system: why its batch jobs wait, and why a pilot ran no job.

use super::Taker;
use super::Takers;
use crate::store::Now;
use crate::table::{JobTable, QueueKey};
use crate::tuples::{Holder, Ranks, Token};
use space_model::spec::UnmetRequirement;
use space_model::wire::{Pending, TakerState};

const REASONS: usize = 16;

const REASON_BYTES: usize = 500;

#[derive(Default)]
pub struct SiteQueue {
    /// Reasons for waiting, each with the attempts that it applies to. A reason without attempts is about pilots.
    pending: Vec<(String, Vec<Token>)>,
    /// The queue whose jobs its last pilot could not run, and why.
    useless_pilot: Option<(QueueKey, String)>,
}

impl SiteQueue {
    pub fn note(&mut self, pending: Vec<Pending>) {
        let read = |Pending { mut reason, leases }| {
            reason.truncate(reason.floor_char_boundary(REASON_BYTES));
            (reason, leases.iter().filter_map(|lease| Token::parse(lease)).collect())
        };
        self.pending = pending.into_iter().take(REASONS).map(read).collect();
    }

    pub fn of_pilots(&self) -> impl Iterator<Item = &str> {
        self.pending.iter().filter(|(_, tokens)| tokens.is_empty()).map(|(reason, _)| reason.as_str())
    }

    /// Why its pilots do not run these jobs.
    pub fn pilot_failure(&self, queue: &QueueKey) -> Option<&str> {
        self.useless_pilot.as_ref().filter(|(unserved, _)| unserved == queue).map(|(_, why)| why.as_str())
    }
}

impl Takers {
    /// The jobs that a site holds and has not started, grouped by the reason why they wait.
    pub fn pending_at<'a>(&self, table: &'a JobTable, site: &'a Taker) -> Vec<(&'a str, Ranks)> {
        let waits =
            |token: &&Token| site.held.contains_key(token) && !table.sets.running.contains(token.rank);
        let ranks = |tokens: &mut dyn Iterator<Item = &Token>| {
            tokens.filter(waits).map(|token| token.rank).collect::<Ranks>()
        };
        let mut groups: Vec<_> = site
            .site_queue
            .pending
            .iter()
            .map(|(reason, tokens)| (reason.as_str(), ranks(&mut tokens.iter())))
            .collect();
        // Jobs that could not be submitted get the reason from the taker's own state.
        let others =
            groups.iter().fold(ranks(&mut site.held.keys()), |others, (_, explained)| others - explained);
        groups.extend(site.reason.as_deref().filter(|_| site.has_queue()).map(|reason| (reason, others)));
        groups.retain(|(_, ranks)| !ranks.is_empty());
        groups
    }

    /// Describes what waits in a site's batch system, for one owner or for all.
    pub(super) fn describe_pending(
        &self,
        table: &JobTable,
        site: &Taker,
        only: Option<&str>,
    ) -> Option<String> {
        site.queue()?;
        let of_jobs = self
            .pending_at(table, site)
            .into_iter()
            .filter(|(reason, _)| Some(*reason) != site.reason.as_deref());
        let of_jobs = of_jobs.filter_map(|(reason, ranks)| {
            match ranks.iter().filter(|rank| only.is_none() || table.owner(*rank) == only).count() {
                0 => None,
                1 => Some(format!("a job waits in the batch system: {reason}")),
                count => Some(format!("{count} jobs wait in the batch system: {reason}")),
            }
        });
        let all: Vec<_> = site.site_queue.of_pilots().map(String::from).chain(of_jobs).collect();
        (!all.is_empty()).then(|| all.join("; "))
    }

    /// Why a site's last pilot could not run jobs that are still waiting.
    pub fn pilot_failure<'a>(
        &self,
        table: &JobTable,
        site: &'a Taker,
        only: Option<&str>,
    ) -> Option<&'a str> {
        let (queue, why) = site.site_queue.useless_pilot.as_ref()?;
        (table.ready.get(queue).is_some() && only.is_none_or(|only| *queue.owner == *only)).then_some(why)
    }

    /// Finds a queue for which the site wants pilots but whose jobs this pilot cannot run, and the reason.
    fn unserved(
        &self,
        table: &JobTable,
        pilot: &Taker,
        site: &Taker,
        now: Now,
    ) -> Option<(QueueKey, String)> {
        let (offer, life) =
            (pilot.offer.as_ref()?, pilot.leaves.map(|leaves| leaves.saturating_sub(pilot.joined)));
        let queues = table.ready.queues_of(pilot.only_for.as_ref()).map(|(queue, _)| queue);
        let mut wanted = queues.filter(|queue| {
            pilot.serves(&queue.owner)
                && site.fits(&queue.owner, &queue.needs, now)
                && !site.takes(&queue.owner, &queue.needs, now)
        });
        wanted.find_map(|queue| {
            let lacks: Vec<_> = queue.needs.lacks(&pilot.name, offer, life).collect();
            // A pilot that lacks a size or a tag was requested for other jobs, so that is no fault.
            let is_size = |lack: &UnmetRequirement<'_>| {
                matches!(
                    lack,
                    UnmetRequirement::Count(..)
                        | UnmetRequirement::Bytes(_, "memory")
                        | UnmetRequirement::Named("tag", _)
                )
            };
            let lack =
                lacks.first().filter(|_| !lacks.iter().any(is_size)).map(|lack| format!("it lacks {lack}"));
            let why = pilot.reason.clone().or(lack)?;
            Some((queue.clone(), format!("its pilots fail: {} ran no job, since {why}", pilot.name)))
        })
    }

    /// A pilot, and the taker that has submitted it. The pilot may run under an owner's account.
    pub fn with_site(&self, holder: Holder) -> Option<(&Taker, &Taker)> {
        let pilot = self.all.get(&holder).filter(|pilot| pilot.site() != pilot.name)?;
        let user = pilot.user.split(crate::caller::FOR).next()?;
        Some((pilot, self.each_site().find(|site| site.name == pilot.site() && *site.user == *user)?))
    }

    fn judge_pilot(
        &mut self,
        table: &JobTable,
        holder: Holder,
        is_due: fn(&Taker, &Taker) -> bool,
        now: Now,
    ) {
        let Some((pilot, site)) = self.with_site(holder).filter(|(pilot, site)| is_due(pilot, site)) else {
            return;
        };
        let is_unused = pilot.done.is_empty() && pilot.held.is_empty();
        let (holder, unserved) =
            (site.holder, is_unused.then(|| self.unserved(table, pilot, site, now)).flatten());
        self.all.entry(holder).and_modify(|site| site.site_queue.useless_pilot = unserved);
    }

    /// Checks whether a leaving pilot was useless, judged by its offer from before it began to leave.
    pub(super) fn note_pilot_leaving(&mut self, table: &JobTable, holder: Holder, now: Now) {
        self.judge_pilot(
            table,
            holder,
            |pilot, _| matches!(pilot.state, TakerState::Working | TakerState::SetAside),
            now,
        );
    }

    /// Checks a new pilot if the site's last one was useless, since the new one may have what that lacked.
    pub(super) fn note_pilot_joining(&mut self, table: &JobTable, holder: Holder, now: Now) {
        self.judge_pilot(table, holder, |_, site| site.site_queue.useless_pilot.is_some(), now);
    }
}
