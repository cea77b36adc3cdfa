//! Submits and dismisses pilots to match the demand.

use super::Cluster;
use super::pilot::{Pilot, PilotAccess, PilotOutcome};
use super::plan::{Kind, Limits, Phase, Size, plan};
use super::refusals::{FIRST_PAUSE, Refusals, RefusedSize, pause_after};
use super::scheduler::BatchError;
use crate::executor::JobContext;
use crate::site::Admission;
use crate::site::policy::Policy;
use crate::state::TakerStatus;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use space_client::Access;
use space_model::spec::Resources;
use space_model::wire::Demand;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;

const GAP: Duration = Duration::from_secs(2);

/// The state that the fleet gets from the taker's loop.
pub struct FleetInputs {
    pub demand: watch::Receiver<Option<Vec<Demand>>>,
    pub admission: watch::Receiver<Admission>,
    pub status: watch::Receiver<TakerStatus>,
}

/// Tracks how long the size of a group of jobs has stayed the same while pilots were working. The group's mean run time covers
/// only finished jobs, which may be the few quick ones.
struct Stall {
    jobs: u64,
    since: Instant,
    longest: Duration,
}

type EndedPilot = (Arc<Pilot>, Result<PilotOutcome, BatchError>);

pub struct Fleet {
    cluster: Arc<Cluster>,
    policy: Arc<Policy>,
    access: Arc<PilotAccess>,
    pilots: Vec<Arc<Pilot>>,
    pilot_tasks: FuturesUnordered<BoxFuture<'static, EndedPilot>>,
    /// The backoff for each kind of pilot that has failed: its repeats, and the end of its pause. Such pilots are tried one at a time.
    pauses: HashMap<Kind, (u32, Instant)>,
    /// The last error of each kind of pilot, kept until a pilot of that kind works.
    failures: HashMap<Kind, String>,
    refusals: Refusals,
    stalls: HashMap<(u64, Resources), Stall>,
    /// For each batch, the run time of its longest job for which a pilot got no more time. Its next pilots allow for that.
    outlasted: HashMap<u64, Duration>,
}

impl Fleet {
    pub fn new(
        cluster: Arc<Cluster>,
        context: &Arc<JobContext>,
        route: Access,
        adopted: Vec<(String, Size)>,
    ) -> Self {
        let (policy, access) = (context.policy.clone(), Arc::new(PilotAccess::new(context, route)));
        let mut fleet = Self {
            failures: HashMap::new(),
            refusals: Refusals::new(cluster.site.pilots.time),
            cluster,
            policy,
            access,
            pilots: Vec::new(),
            pilot_tasks: FuturesUnordered::new(),
            pauses: HashMap::new(),
            stalls: HashMap::new(),
            outlasted: HashMap::new(),
        };
        adopted.into_iter().for_each(|(name, size)| fleet.add(Some(name), size, false));
        fleet
    }

    fn add(&mut self, adopted: Option<String>, size: Size, may_shrink: bool) {
        let account = size.owner.as_ref().and_then(|owner| self.policy.account(owner));
        let (is_unmapped, access) = (size.owner.is_some() != account.is_some(), self.access.clone());
        let pilot = Arc::new(Pilot::new(&self.cluster, adopted, account, (size, may_shrink)));
        self.pilots.push(pilot.clone());
        self.pilot_tasks.push(Box::pin(async move {
            // An adopted pilot is dismissed if the site file no longer maps its owner to an account.
            let outcome = if is_unmapped { Ok(PilotOutcome::Dismissed) } else { pilot.run(&access).await };
            pilot.discard().await;
            (pilot, outcome)
        }));
    }

    fn limits(&self) -> Limits {
        let (site, node) = (&self.cluster.site, self.policy.offer.resources);
        Limits {
            count: site.pilots.max_count.get() as usize,
            nodes: self.cluster.pilot_nodes,
            node,
            memory_per_cpu: site.memory.unwrap_or(0) / node.cpus.max(1),
            by_owner: self.policy.maps_accounts(),
            tags: site.batch.tags.keys().cloned().collect(),
            pilots: site.pilots.clone(),
            outlasted: self.outlasted.clone(),
        }
    }

    /// Raises each group's mean run time to at least its longest [`Stall`].
    fn note_stalls(&mut self, demand: &mut [Demand], any_works: bool) {
        let (mut earlier, now) = (std::mem::take(&mut self.stalls), Instant::now());
        for group in demand {
            let key = (group.batch, group.resources);
            let mut stall = earlier.remove(&key).unwrap_or(Stall {
                jobs: group.jobs,
                since: now,
                longest: Duration::ZERO,
            });
            if std::mem::replace(&mut stall.jobs, group.jobs) != group.jobs || !any_works {
                stall.since = now;
            }
            stall.longest = stall.longest.max(now - stall.since);
            // Updates of the demand arrive with a delay, which does not count as run time.
            let shown = stall.longest.saturating_sub(GAP).as_secs_f64();
            group.mean_seconds = group.mean_seconds.map(|mean| mean.max(shown));
            self.stalls.insert(key, stall);
        }
    }

    /// Notes the jobs that have needed more time than their pilots could get, and forgets the batches that are over.
    fn note_outlasted(&mut self, demand: &[Demand]) {
        for (batch, run) in self.pilots.iter().flat_map(|pilot| pilot.extension.take_unmet()) {
            let longest = self.outlasted.entry(batch).or_default();
            *longest = run.max(*longest);
        }
        if self.pilots.is_empty() {
            self.outlasted.retain(|batch, _| demand.iter().any(|group| group.batch == *batch));
        }
    }

    fn starting(&self) -> Vec<Size> {
        self.pilots
            .iter()
            .filter(|pilot| pilot.phase() == Phase::Starting)
            .map(|pilot| pilot.size.clone())
            .collect()
    }

    /// Publishes why the waiting jobs get no pilot, or get resized ones.
    fn explain(&self, demand: &[Demand], limits: &Limits, now: Instant) {
        let mut smallest = demand.iter().filter(|group| group.nodes == 0).map(|group| limits.smallest(group));
        let failure = smallest.find_map(|size| {
            let is_served =
                self.pilots.iter().any(|pilot| pilot.size.room_for(&size, limits.pilots.time) > 0);
            let refusal =
                self.refusals.against(&size, now).find(|refusal| !refusal.is_too_small() || !is_served);
            refusal.map(|refusal| &refusal.message).or(self.failures.get(&size.kind())).cloned()
        });
        let others = self.refusals.current(now).filter(|refusal| Some(&refusal.message) != failure.as_ref());
        let resizing =
            others.map(|refusal| format!("its pilots are sized to fit, since {}", refusal.message));
        self.cluster.client.note_pilots(failure.as_deref(), resizing.collect());
    }

    fn adjust(&mut self, mut demand: Vec<Demand>) {
        let pilots: Vec<_> = self.pilots.iter().map(|pilot| (pilot.size.clone(), pilot.phase())).collect();
        // Until a batch has results of its own, only a site that allows short pilots relies on earlier batches for their size.
        if self.cluster.site.pilots.min_time.is_some() {
            demand
                .iter_mut()
                .for_each(|group| group.mean_seconds = group.mean_seconds.or(group.longest_seconds));
        }
        self.note_stalls(&mut demand, pilots.iter().any(|(_, phase)| *phase == Phase::Working));
        self.note_outlasted(&demand);
        let (limits, now) = (self.limits(), Instant::now());
        self.explain(&demand, &limits, now);
        // Jobs whose smallest pilot was refused are left out of the plan, except for an occasional retry.
        let starting = self.starting();
        demand.retain_mut(|group| {
            let smallest = limits.smallest(group);
            if group.nodes > 0 || self.refusals.against(&smallest, now).all(RefusedSize::is_too_small) {
                return true;
            }
            // Jobs that fit into pilots which are already queued stay in the plan.
            let room = starting
                .iter()
                .map(|size| size.room_for(&limits.job(group), limits.pilots.time))
                .fold(0, u64::saturating_add);
            group.jobs = if room > 0 { room.min(group.jobs) } else { group.jobs };
            room > 0 || self.refusals.may_try(&smallest, &starting, now)
        });
        // Leave out the kinds of pilot that are backing off, so that other kinds can use their slots.
        demand.retain(|group| {
            let kind = limits.job(group).kind();
            self.pauses.get(&kind).is_none_or(|(_, end)| *end <= now)
                || pilots.iter().any(|(size, _)| size.kind() == kind)
        });
        let plan = plan(&limits, &demand, &pilots, |size, least| {
            self.refusals.resize(size, least, limits.node.cpus, now)
        });
        plan.dismiss
            .into_iter()
            .for_each(|number| self.pilots[number].dismiss(pilots[number].1 == Phase::Working));
        for size in plan.submit {
            let starting = self.starting();
            let is_starting = starting.iter().any(|other| other.kind() == size.kind());
            if self.pauses.get(&size.kind()).is_none_or(|(_, end)| *end <= now && !is_starting)
                && self.refusals.may_try(&size, &starting, now)
            {
                let may_shrink = demand
                    .iter()
                    .any(|group| limits.smallest(group).share.cpus < size.nodes * size.share.cpus);
                self.add(None, size, may_shrink);
            }
        }
    }

    fn note_work(&mut self, kind: &Kind) {
        self.pauses.remove(kind);
        self.failures.remove(kind);
    }

    fn conclude(&mut self, pilot: &Arc<Pilot>, outcome: Result<PilotOutcome, BatchError>) {
        self.pilots.retain(|other| !Arc::ptr_eq(other, pilot));
        let (kind, now) = (pilot.size.kind(), Instant::now());
        if pilot.has_joined() {
            self.refusals.note_start(&pilot.size);
        }
        match outcome {
            Ok(PilotOutcome::Dismissed) => return,
            Ok(PilotOutcome::Worked) => return self.note_work(&kind),
            Err(BatchError::Refused(why)) => {
                tracing::warn!(
                    "a pilot with {} is refused: {why}",
                    pilot.size.describe(self.cluster.site.pilots.time)
                );
                return self.refusals.note(&pilot.size, &why, now);
            }
            Ok(PilotOutcome::Unused) => _ = self.failures.remove(&kind),
            Err(error) => _ = self.failures.insert(kind.clone(), error.to_string()),
        }
        // Pilots that were submitted together fail together, so the pause doubles only once for them.
        let last = self.pauses.get(&kind).copied();
        if last.is_none_or(|(_, end)| end <= now) {
            let repeats = last.map_or(0, |(repeats, _)| repeats + 1);
            self.pauses.insert(kind, (repeats, now + pause_after(repeats)));
        }
    }

    /// The fleet's main loop. Returns once the taker is draining and its last pilot has ended.
    pub async fn manage(mut self, mut inputs: FleetInputs) {
        loop {
            let (status, demand) =
                (*inputs.status.borrow_and_update(), inputs.demand.borrow_and_update().clone());
            for pilot in self.pilots.clone().iter().filter(|pilot| pilot.has_begun_to_work()) {
                self.note_work(&pilot.size.kind());
                self.refusals.note_start(&pilot.size);
            }
            match demand {
                _ if status.is_draining && self.pilots.is_empty() => return,
                _ if status.is_draining => self.pilots.iter().for_each(|pilot| pilot.dismiss(true)),
                Some(demand) if self.policy.offer.has_pilots() => {
                    let accepted = inputs.admission.borrow_and_update().select(&demand);
                    self.adjust(accepted)
                }
                _ => {}
            }
            let is_quiet = self.pilots.is_empty()
                && self.refusals.current(Instant::now()).next().is_none()
                && self.pauses.values().all(|(_, end)| *end + FIRST_PAUSE < Instant::now());
            tokio::select! {
                Some((pilot, outcome)) = self.pilot_tasks.next() => self.conclude(&pilot, outcome),
                Ok(()) = inputs.demand.changed() => {}
                Ok(()) = inputs.admission.changed() => {}
                Ok(()) = inputs.status.changed() => {}
                () = tokio::time::sleep(Duration::from_secs(1)), if !is_quiet => {}
                else => return,
            }
        }
    }
}
