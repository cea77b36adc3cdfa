//! Lists the ways to run some jobs, each with its finish, its probability and its cost.

use super::Scheduler;
use super::forecast::{Forecast, SHORTEST};
use super::plan::TARIFF_TOLERANCE;
use super::protection::{Aim, Protection, risk_for_each};
use super::sampling::{Lane, Sampler};
use crate::attempts::LOST_RETRIES;
use crate::error::{Result, refuse};
use crate::estimates::{Basis, Estimate};
use crate::incidents::Incidents;
use crate::store::Now;
use crate::table::{QueueKey, RuntimeStats, Target, task_name};
use crate::takers::Taker;
use space_model::spec::Recovery;
use space_model::units::{format_duration, seconds};
use space_model::wire::{Quote, QuoteRequest};
use std::collections::BTreeSet;

/// Each way is sampled this often, or less often if that would take more than so many steps.
const SAMPLES: (usize, usize) = (20, 1000);
const STEPS: u64 = 60_000;
/// The most sites that a quote names.
const SITES: usize = 8;

/// Jobs that are alike, and the slots that could run them.
pub struct Stage {
    lanes: Vec<Lane>,
    jobs: f64,
    estimate: Estimate,
    limit: Option<f64>,
    /// What the jobs' owner has set.
    recovery: Recovery,
}

/// What a batch allows and wants.
pub struct Terms<'a> {
    pub target: &'a Target,
    pub spent: f64,
    pub max_running: Option<u64>,
}

impl Protection {
    /// What a job gets from this choice, given what its owner has set.
    pub(super) fn within(self, own: &Recovery) -> Self {
        let has_own_retries = own.at_most_once || !own.retry_on.is_empty() || !own.rules.is_empty();
        Self {
            retries: own.retries.unwrap_or(if has_own_retries { 0 } else { self.retries }),
            lost_retries: own.lost_retries.unwrap_or(if own.at_most_once {
                0
            } else {
                self.lost_retries.max(LOST_RETRIES)
            }),
            ..self
        }
    }
}

impl Aim {
    pub(super) fn new(own: &Recovery, risk: f64, seconds_left: f64, room: f64) -> Self {
        let replicas = own.replicas.or((own.at_most_once || own.undo.is_some()).then_some(1));
        Self { risk, seconds_left, room, replicas, interval: own.checkpoint_seconds }
    }
}

impl Stage {
    fn sampler(
        &self,
        max_tariff: f64,
        (risk, seconds_left): (f64, f64),
        most: u64,
    ) -> Option<(Sampler, Vec<String>)> {
        let cheapest = self.lanes.iter().map(|lane| lane.tariff).reduce(f64::min)? * TARIFF_TOLERANCE;
        let lanes: Vec<_> =
            self.lanes.iter().filter(|lane| lane.tariff <= max_tariff.max(cheapest)).cloned().collect();
        let slots = lanes.iter().map(|lane| lane.count as f64).sum::<f64>().min(most as f64);
        // Replicas need takers of their own.
        let takers = lanes.iter().map(|lane| &lane.taker).collect::<BTreeSet<_>>().len() as f64;
        let mut aim = Aim::new(&self.recovery, risk, seconds_left, (slots / self.jobs).min(takers));
        aim.replicas = aim.replicas.map(|replicas| replicas.min(takers as u32));
        let protection =
            lanes.iter().max_by_key(|lane| lane.count)?.model.protect(&aim).within(&self.recovery);
        let sampler = Sampler::new(&lanes, self.jobs, self.estimate, protection, most)?;
        Some((sampler, lanes.into_iter().map(|lane| lane.site).collect()))
    }
}

/// Whether one quote is no worse than another in any respect, give or take the noise of sampling.
fn covers(one: &Quote, other: &Quote) -> bool {
    one.finish_seconds <= other.finish_seconds * 1.02 + 1.0
        && one.probability >= other.probability - 0.005
        && one.cost <= other.cost * 1.02
        && one.shortfalls.iter().all(|shortfall| other.shortfalls.contains(shortfall))
}

/// The quotes for the sites up to this tariff, with the protection that suits a deadline this far away.
fn quote_way(
    stages: &[Stage],
    terms: &Terms<'_>,
    (max_tariff, aimed_at): (f64, f64),
    now: Now,
) -> Option<Vec<Quote>> {
    let (wanted, left) = (terms.target.probability(), terms.target.seconds_left(now));
    let aim = (risk_for_each(stages.iter().map(|stage| stage.jobs).sum(), wanted), aimed_at);
    let each =
        stages.iter().map(|stage| stage.sampler(max_tariff, aim, terms.max_running.unwrap_or(u64::MAX)));
    let (samplers, sites): (Vec<_>, Vec<_>) = each.collect::<Option<Vec<_>>>()?.into_iter().unzip();
    let (random, mut steps, mut samples) = (&mut fastrand::Rng::with_seed(0), 0, Vec::new());
    while samples.len() < SAMPLES.0 || samples.len() < SAMPLES.1 && steps < STEPS {
        let each = samplers.iter().map(|sampler| sampler.sample(random, &mut steps));
        samples.push(each.fold((0.0, terms.spent), |all, (seconds, cost)| (all.0 + seconds, all.1 + cost)));
    }
    let (mut times, costs): (Vec<f64>, Vec<f64>) = samples.into_iter().unzip();
    times.sort_by(f64::total_cmp);
    let (count, success) =
        (times.len() as f64, samplers.iter().map(|sampler| sampler.success).product::<f64>());
    let reserve =
        samplers.iter().zip(stages).map(|(sampler, stage)| sampler.reserve(stage.limit)).fold(0.0, f64::max);
    let (cost, protection) = (costs.iter().sum::<f64>() / count, samplers.first()?.protection);
    let by = |seconds: f64| {
        // No number of samples shows certainty.
        let probability = success * times.partition_point(|time| *time <= seconds) as f64 / (count + 1.0);
        let shortfalls = [
            ("later", seconds > left),
            ("dearer", terms.target.budget.is_some_and(|budget| cost > budget)),
            ("less sure", probability < wanted.min(count / (count + 1.0)) - 0.005),
        ];
        Quote {
            shortfalls: shortfalls
                .into_iter()
                .filter(|(_, is_so)| *is_so)
                .map(|(word, _)| word.into())
                .collect(),
            finish_seconds: seconds,
            probability,
            cost,
            budget: 1.05 * costs.iter().copied().fold(0.0, f64::max) + reserve,
            sites: sites.iter().flatten().cloned().collect::<BTreeSet<_>>().into_iter().take(SITES).collect(),
            retries: protection.retries,
            replicas: protection.replicas,
            checkpoint_seconds: protection.interval.filter(|interval| *interval < stages[0].estimate.mean),
        }
    };
    let with =
        |probability: f64| by(times[((probability / success * (count + 1.0)) as usize).min(times.len() - 1)]);
    let other = if left.is_finite() { by(left) } else { with(wanted.min(0.5)) };
    Some([with(wanted), other].into_iter().filter(|quote| quote.probability >= 0.01).collect())
}

/// The stages run one after another. Those that meet the goal come first, and the cheaper before the dearer.
pub fn quotes(stages: &[Stage], terms: &Terms<'_>, now: Now) -> Vec<Quote> {
    let mut tariffs: Vec<f64> =
        stages.iter().flat_map(|stage| &stage.lanes).map(|lane| lane.tariff * TARIFF_TOLERANCE).collect();
    tariffs.sort_by(f64::total_cmp);
    tariffs.dedup_by(|next, kept| *next <= *kept * TARIFF_TOLERANCE);
    let tiers: BTreeSet<_> = [0, tariffs.len() / 2, tariffs.len().saturating_sub(1)].into();
    // With all the time in the world, retries are enough. With too little, replicas may help.
    let left = Some(terms.target.seconds_left(now)).filter(|left| left.is_finite()).unwrap_or(0.0);
    let is_risky =
        stages.iter().flat_map(|stage| &stage.lanes).any(|lane| lane.model.course(None).failure > 0.0);
    let aims = [left, f64::INFINITY].into_iter().take(1 + usize::from(is_risky));
    let ways = tiers
        .into_iter()
        .filter_map(|tier| tariffs.get(tier))
        .flat_map(|tariff| aims.clone().map(move |aim| (*tariff, aim)));
    let mut all: Vec<_> = ways.filter_map(|way| quote_way(stages, terms, way, now)).flatten().collect();
    all.sort_by(|a, b| (a.shortfalls.len().cmp(&b.shortfalls.len())).then(a.cost.total_cmp(&b.cost)));
    all.into_iter().fold(Vec::new(), |mut kept: Vec<Quote>, quote| {
        if !kept.iter().any(|other| covers(other, &quote)) {
            kept.retain(|other| !covers(&quote, other));
            kept.push(quote);
        }
        kept
    })
}

impl Scheduler<'_> {
    /// `ahead` gives the work that comes first, in jobs like these. A later stage has none, and finds all slots free. None if
    /// no taker fits, or their run time is unknown.
    pub(super) fn stage(
        &self,
        (queue, stats, recovery): (&QueueKey, &RuntimeStats, Recovery),
        (jobs, age): (f64, f64),
        ahead: Option<impl Fn(&Forecast<'_>) -> f64>,
        now: Now,
    ) -> Option<Stage> {
        let (owner, needs, mut lanes, mut usual) = (&*queue.owner, &*queue.needs, Vec::new(), None);
        let takers = self.sample_takers(|taker| taker.fits(owner, needs, now));
        for &(taker, stands_for) in &takers {
            let estimate = self
                .estimate_for(taker, (stats, None), needs.time)
                .filter(|estimate| estimate.basis < Basis::Overall)?;
            let model = self.job_model(
                (owner, taker.site()),
                stats,
                needs.has_checkpoints,
                estimate.mean.max(SHORTEST),
                now,
            );
            let (rate, tariff) = (taker.rate(needs), self.tariff(taker, owner, needs, now));
            let openings = self.openings(taker, age, needs, now).into_iter().filter(|(_, count)| *count > 0);
            lanes.extend(openings.map(|(start, count)| {
                let count = count.saturating_mul(stands_for as u64);
                Lane { count, start, model, rate, tariff, site: taker.site().into(), taker: taker.holder }
            }));
            usual = usual.or(Some(estimate));
        }
        let takers: Vec<&Taker> = takers.into_iter().map(|(taker, _)| taker).collect();
        let forecast = Forecast { slots: Vec::new(), estimate: usual?, takers };
        let slots = lanes.iter().map(|lane| lane.count as f64).sum::<f64>();
        let wait = ahead.map(|ahead| ahead(&forecast) * forecast.estimate.mean / slots.max(1.0));
        lanes.iter_mut().for_each(|lane| lane.start = wait.map_or(0.0, |wait| lane.start + wait));
        let limit = needs.time.map(|limit| limit.as_secs_f64());
        Some(Stage { lanes, jobs, estimate: forecast.estimate, limit, recovery })
    }

    /// Quotes jobs that have not been submitted.
    pub fn quote(
        &self,
        incidents: &Incidents,
        owner: &str,
        request: QuoteRequest,
        now: Now,
    ) -> Result<Vec<Quote>> {
        let (target, mut stages) = (Target::default().amended(&request.goal, now.wall)?, Vec::new());
        for group in request.groups.into_iter().filter(|group| group.jobs > 0) {
            let (task, jobs) = (&group.task, group.jobs as f64);
            let queue = QueueKey { spare: false, owner: owner.into(), needs: group.spec.needs().into() };
            let stats = RuntimeStats::new(task_name(owner, task), group.estimate_seconds);
            let usual = self.accounting.estimates().mean_of(&stats.task);
            if usual.is_none() && incidents.blames_program(owner, task) {
                refuse!(
                    Conflict,
                    "all jobs of {task} have failed so far, as `space incidents` shows; run one that succeeds first"
                );
            } else if !self.takers.iter().any(|taker| taker.fits(owner, &queue.needs, now)) {
                refuse!(
                    Conflict,
                    "there is no way to run {task}: {}",
                    self.describe_mismatch(owner, &queue.needs, now)
                );
            }
            let usual = usual.filter(|_| group.estimate_seconds.is_none());
            if let Some(usual) =
                usual.filter(|usual| queue.needs.time.is_some_and(|limit| *usual > limit.as_secs_f64()))
            {
                refuse!(
                    Conflict,
                    "{task} has taken about {} so far, which is more than --time allows; raise that",
                    format_duration(seconds(usual))
                );
            }
            let ahead = |forecast: &Forecast<'_>| {
                (self.load_before(forecast, &queue, (crate::tuples::Rank::MAX, jobs), now) - jobs).max(0.0)
            };
            let Some(stage) = self.stage(
                (&queue, &stats, group.spec.recovery.clone()),
                (jobs, 0.0),
                stages.is_empty().then_some(ahead),
                now,
            ) else {
                refuse!(
                    Conflict,
                    "nobody knows yet how long {task} takes; give --time, or run a few such jobs first"
                );
            };

            stages.push(stage);
        }
        Ok(quotes(&stages, &Terms { target: &target, spent: 0.0, max_running: request.max_running }, now))
    }
}
