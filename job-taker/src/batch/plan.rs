//! Decides which pilots to submit and which to dismiss. It does no I/O.

use crate::site::Pilots;
use serde::{Deserialize, Serialize};
use space_model::spec::Resources;
use space_model::units::{format_duration, format_size, seconds};
use space_model::wire::Demand;
use std::collections::BTreeSet;
use std::time::Duration;

/// A core is requested only if it would have at least this many seconds of work.
const MIN_WORK_SECONDS: f64 = 30.0;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    /// The only owner whose jobs the pilot takes, if the site maps owners to accounts.
    pub owner: Option<String>,
    /// The tags whose options it was submitted with.
    pub tags: BTreeSet<String>,
    pub nodes: u64,
    /// The resources on each node.
    pub share: Resources,
    /// The time limit, if it is shorter than the site's usual one.
    #[serde(default)]
    pub time: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    /// Queued or just started, so the demand still includes the jobs that it will take.
    Starting,
    Working,
    Leaving,
}

pub struct Limits {
    pub count: usize,
    pub nodes: u64,
    pub node: Resources,
    /// The minimum memory for each core.
    pub memory_per_cpu: u64,
    pub by_owner: bool,
    /// The tags that have their own submit options.
    pub tags: BTreeSet<String>,
    pub pilots: Pilots,
}

/// The pilots to submit and to dismiss. `dismiss` holds indexes into the list of existing pilots.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub submit: Vec<Size>,
    pub dismiss: Vec<usize>,
}

fn parts(resources: Resources) -> [u64; 3] {
    [resources.cpus, resources.memory, resources.gpus]
}

fn of_parts([cpus, memory, gpus]: [u64; 3]) -> Resources {
    Resources { cpus, memory, gpus }
}

fn times(resources: Resources, factor: u64) -> Resources {
    of_parts(parts(resources).map(|part| part.saturating_mul(factor)))
}

/// Subtracts from `room` as many of these jobs as fit, and returns their number.
fn fill(room: &mut Resources, job: Resources, jobs: u64) -> u64 {
    let fitting = job.count_in(*room).map_or(jobs, |fitting| fitting.min(jobs));
    *room = room.minus(times(job, fitting));
    fitting
}

/// A pilot's owner and tags. The batch system treats pilots of the same kind alike.
pub type Kind = (Option<String>, BTreeSet<String>);

impl Limits {
    /// What one of these jobs needs of a pilot.
    pub fn job(&self, group: &Demand) -> Size {
        let tags = group.tags.iter().filter(|tag| self.tags.contains(*tag)).cloned().collect();
        let time = Some(self.pilots.time_for(seconds(group.time_seconds.unwrap_or(0.0))));
        Size {
            owner: self.by_owner.then(|| group.owner.clone()),
            tags,
            nodes: 1,
            share: group.resources,
            time,
        }
    }

    /// Adds memory for the jobs that state none. They rely on the batch system's default, which any memory request replaces.
    fn with_memory(&self, share: Resources) -> Resources {
        let usual = if share.memory > 0 { self.node.memory / self.node.cpus.max(1) / 2 } else { 0 };
        Resources { memory: share.memory.max(share.cpus * self.memory_per_cpu.max(usual)), ..share }
    }

    /// The smallest pilot that would be submitted for one of these jobs.
    pub fn smallest(&self, group: &Demand) -> Size {
        Size { share: self.with_memory(group.resources), ..self.job(group) }
    }
}

impl Size {
    pub fn kind(&self) -> Kind {
        (self.owner.clone(), self.tags.clone())
    }

    fn suits(&self, job: &Self) -> bool {
        self.owner == job.owner
            && self.tags.is_superset(&job.tags)
            && job.share.within(self.share)
            && self.time.is_none_or(|time| job.time <= Some(time))
    }

    /// How many such jobs it can run at once.
    pub fn room_for(&self, job: &Self) -> u64 {
        let each = job.share.count_in(self.share).unwrap_or(u64::MAX);
        if self.suits(job) { each.saturating_mul(self.nodes) } else { 0 }
    }

    /// Describes the size for messages. `usual` is the site's default time for pilots.
    pub fn describe(&self, usual: Duration) -> String {
        let Resources { cpus, memory, gpus } = self.share;
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let parts = [
            Some(counted(cpus, "core")),
            (memory > 0).then(|| format_size(memory)),
            (gpus > 0).then(|| counted(gpus, "GPU")),
        ];
        let nodes = if self.nodes > 1 { format!(" on each of {} nodes", self.nodes) } else { String::new() };
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        format!("{}{nodes} for {}", parts.join(", "), format_duration(self.time.unwrap_or(usual)))
    }

    fn cpus(&self) -> u64 {
        self.nodes * self.share.cpus
    }
}

/// A pilot that is being planned: the largest needs of its jobs, and the room left until it reaches the maximum size.
struct Draft {
    /// The smallest pilot for the first of its jobs.
    least: Size,
    largest: Size,
    room: Resources,
}

impl Draft {
    fn size(&self, limits: &Limits) -> Size {
        let (all, node) = (parts(times(limits.node, limits.nodes).minus(self.room)), parts(limits.node));
        let nodes = (0..3).map(|part| all[part].div_ceil(node[part].max(1))).fold(1, u64::max);
        let largest = parts(self.largest.share);
        // Rounded up to whole jobs, since one cannot straddle two nodes.
        let share =
            of_parts([0, 1, 2].map(|part| {
                all[part].div_ceil(nodes).next_multiple_of(largest[part].max(1)).min(node[part])
            }));
        Size { nodes, share: limits.with_memory(share), time: None, ..self.largest.clone() }
    }
}

/// Plans pilots for the demand. `resize` adjusts a size to what the batch system may accept, but not below its second argument.
pub fn plan(
    limits: &Limits,
    demand: &[Demand],
    pilots: &[(Size, Phase)],
    resize: impl Fn(Size, &Size) -> Size,
) -> Plan {
    let mut rooms: Vec<_> = pilots.iter().map(|(size, _)| times(size.share, size.nodes)).collect();
    let (mut drafts, free) = (Vec::<Draft>::new(), limits.count.saturating_sub(pilots.len()));
    for group in demand.iter().filter(|group| group.nodes == 0) {
        let job = limits.job(group);
        // Short jobs run one after another on a core, so they need fewer cores and can count on working pilots too.
        let brevity = group.mean_seconds.map(|mean| mean / MIN_WORK_SECONDS).filter(|brevity| *brevity < 1.0);
        let per_share = group.per_share.unwrap_or(1).max(1);
        let mut jobs =
            ((group.jobs as f64 * brevity.unwrap_or(1.0)).ceil() as u64).max(1).div_ceil(per_share);
        let on_nodes = |nodes: u64| {
            group.per_node.map_or(u64::MAX, |jobs| jobs.div_ceil(per_share).saturating_mul(nodes))
        };
        for phase in brevity.map(|_| Phase::Working).into_iter().chain([Phase::Starting]) {
            for ((size, _), room) in
                pilots.iter().zip(&mut rooms).filter(|((size, its), _)| *its == phase && size.suits(&job))
            {
                jobs -= fill(room, job.share, jobs.min(on_nodes(size.nodes)));
            }
        }
        // Plan one pilot more than there are free slots. It shows what demand is left over.
        for number in 0..=free {
            if jobs > 0 && number == drafts.len() {
                drafts.push(Draft {
                    least: limits.smallest(group),
                    largest: job.clone(),
                    room: times(limits.node, limits.nodes),
                });
            }
            let is_kin =
                |draft: &&mut Draft| (&draft.largest.owner, &draft.largest.tags) == (&job.owner, &job.tags);
            if let Some(draft) = drafts.get_mut(number).filter(is_kin)
                && let placed @ 1.. = fill(&mut draft.room, job.share, jobs.min(on_nodes(limits.nodes)))
            {
                draft.largest.share = draft.largest.share.plus(job.share.minus(draft.largest.share));
                jobs -= placed;
            }
        }
    }
    let mut submit: Vec<_> = drafts.iter().map(|draft| resize(draft.size(limits), &draft.least)).collect();
    let is_unneeded = |number: &usize| {
        pilots[*number].1 == Phase::Starting
            && rooms[*number] == times(pilots[*number].0.share, pilots[*number].0.nodes)
    };
    let mut dismiss: Vec<_> = (0..pilots.len()).filter(is_unneeded).collect();
    // At the pilot limit, dismiss the smallest one to make room for a much larger one, or for jobs that no pilot can run.
    if let Some(wanted) =
        submit.drain(free.min(submit.len())..).next().filter(|_| free == 0 && dismiss.is_empty())
        && pilots.iter().all(|(_, phase)| *phase != Phase::Leaving)
        && let Some((number, (smallest, _))) =
            pilots.iter().enumerate().min_by_key(|(_, (size, _))| size.cpus())
    {
        let has_kin = pilots.iter().any(|(size, _)| size.owner == wanted.owner);
        let is_served = demand
            .iter()
            .filter(|group| group.nodes == 0)
            .all(|group| pilots.iter().any(|(size, _)| group.resources.within(size.share)))
            && pilots
                .iter()
                .any(|(size, _)| size.owner == wanted.owner && size.tags.is_superset(&wanted.tags));
        // An owner's last pilot stays. Otherwise two owners would keep dismissing each other's pilots.
        let is_spare = smallest.owner == wanted.owner
            || pilots.iter().filter(|(size, _)| size.owner == smallest.owner).count() > 1;
        let is_small = has_kin && 2 * smallest.cpus() <= wanted.cpus();
        let first = demand.iter().find(|group| group.nodes == 0).map(|group| limits.job(group));
        let is_urgent = first.is_some_and(|job| pilots.iter().all(|(size, _)| !size.suits(&job)));
        dismiss.extend(
            (is_spare && (is_small || !is_served && (is_urgent || pilots.len() > 1))).then_some(number),
        );
    }
    Plan { submit, dismiss }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(limits: &Limits, demand: &[Demand], pilots: &[(Size, Phase)]) -> Plan {
        super::plan(limits, demand, pilots, |size, _| size)
    }

    fn limits() -> Limits {
        let node = Resources { cpus: 8, memory: 64, gpus: 2 };
        Limits {
            count: 3,
            nodes: 2,
            node,
            memory_per_cpu: 0,
            by_owner: false,
            tags: ["big".into()].into(),
            pilots: Pilots::default(),
        }
    }

    fn cores(cpus: u64) -> Resources {
        Resources { cpus, ..Resources::default() }
    }

    fn jobs(jobs: u64, resources: Resources) -> Demand {
        Demand { jobs, resources, owner: "ann".into(), ..Demand::default() }
    }

    fn size(nodes: u64, cpus: u64) -> Size {
        Size { nodes, share: cores(cpus), ..Size::default() }
    }

    #[test]
    fn pilots_follow_the_demand_within_the_limits() {
        let submit = |demand: &[Demand]| plan(&limits(), demand, &[]).submit;
        assert_eq!(submit(&[]), []);
        assert_eq!(submit(&[jobs(1, cores(1)), jobs(2, cores(1))]), [size(1, 3)]);
        assert_eq!(submit(&[jobs(3, cores(3))]), [size(2, 6)]);
        assert_eq!(submit(&[jobs(1000, cores(1))]), [size(2, 8), size(2, 8), size(2, 8)]);
        assert_eq!(submit(&[Demand { mean_seconds: Some(0.1), ..jobs(1000, cores(1)) }]), [size(1, 4)]);
        assert_eq!(submit(&[Demand { nodes: 1, ..jobs(9, cores(1)) }]), []);
        let gpu = Resources { cpus: 1, memory: 0, gpus: 1 };
        assert_eq!(submit(&[jobs(4, gpu)]), [Size { share: times(gpu, 2), ..size(2, 0) }]);
    }

    #[test]
    fn memory_for_one_job_leaves_some_for_the_others() {
        let demand = [jobs(3, cores(1)), jobs(1, Resources { memory: 1, ..cores(1) })];
        assert_eq!(plan(&limits(), &demand, &[]).submit[0].share, Resources { memory: 16, ..cores(4) });
    }

    #[test]
    fn the_only_pilot_makes_way_for_a_more_urgent_job_that_it_cannot_run() {
        let (limits, pilots) = (Limits { count: 1, ..limits() }, [(size(2, 8), Phase::Working)]);
        let [plain, large] = [jobs(99, cores(1)), jobs(1, Resources { memory: 1, ..cores(1) })];
        assert_eq!(plan(&limits, &[plain.clone(), large.clone()], &pilots), Plan::default());
        assert_eq!(plan(&limits, &[large, plain], &pilots).dismiss, [0]);
    }

    #[test]
    fn a_pilot_that_is_coming_counts_and_one_that_nobody_needs_goes() {
        let pilots = [(size(1, 8), Phase::Working), (size(1, 8), Phase::Starting)];
        assert_eq!(plan(&limits(), &[jobs(8, cores(1))], &pilots), Plan::default());
        assert_eq!(plan(&limits(), &[jobs(9, cores(1))], &pilots).submit, [size(1, 1)]);
        assert_eq!(plan(&limits(), &[], &pilots).dismiss, [1]);
        assert_eq!(
            plan(&limits(), &[Demand { mean_seconds: Some(0.1), ..jobs(99, cores(1)) }], &pilots).dismiss,
            [1]
        );
    }

    #[test]
    fn owners_and_tags_get_pilots_of_their_own() {
        let demand = [
            jobs(1, cores(1)),
            Demand { owner: "bob".into(), ..jobs(1, cores(1)) },
            Demand { tags: vec!["big".into()], ..jobs(1, cores(1)) },
        ];
        let submitted = plan(&Limits { by_owner: true, ..limits() }, &demand, &[]).submit;
        let kinds: Vec<_> =
            submitted.iter().map(|size| (size.owner.as_deref().unwrap(), size.tags.len())).collect();
        assert_eq!(kinds, [("ann", 0), ("bob", 0), ("ann", 1)]);
    }

    #[test]
    fn at_the_limit_a_small_pilot_makes_way_but_one_at_a_time() {
        let mut pilots = [size(2, 8), size(1, 1), size(1, 2)].map(|size| (size, Phase::Working));
        assert_eq!(plan(&limits(), &[jobs(1, cores(1))], &pilots), Plan::default());
        assert_eq!(
            plan(&limits(), &[jobs(99, cores(1))], &pilots),
            Plan { submit: vec![], dismiss: vec![1] }
        );
        pilots[1].1 = Phase::Leaving;
        assert_eq!(plan(&limits(), &[jobs(99, cores(1))], &pilots), Plan::default());
    }
}
