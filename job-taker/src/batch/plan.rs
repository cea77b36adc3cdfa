//! Decides which pilots to submit and which to dismiss. It does no I/O.

use crate::site::Pilots;
use serde::{Deserialize, Serialize};
use space_model::spec::Resources;
use space_model::text::counted;
use space_model::units::{format_duration, format_size, seconds};
use space_model::wire::Demand;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

/// A core is requested only if it would have at least this many seconds of work.
const MIN_WORK_SECONDS: f64 = 30.0;
/// A pilot gets this many times what its jobs are expected to need. Too little costs a job's work, and too much only a later start.
const SAFETY: f64 = 1.5;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    /// The only owner whose jobs the pilot takes, if the site maps owners to accounts.
    pub owner: Option<String>,
    /// The tags whose options it was submitted with.
    pub tags: BTreeSet<String>,
    pub nodes: u64,
    /// The resources on each node.
    pub share: Resources,
    /// The time limit, if it is not the site's usual one.
    #[serde(default)]
    pub time: Option<Duration>,
    /// A pilot has less than the usual time because of its jobs' estimates. For a job, such a pilot will do.
    #[serde(default)]
    pub is_shortened: bool,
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
    /// By batch, the longest run time that a pilot has had too little time for.
    pub outlasted: HashMap<u64, Duration>,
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

/// A job that outlasts a shortened pilot must be able to run again.
fn allows_short_pilots(group: &Demand) -> bool {
    group.longest_seconds.is_some() && !group.at_most_once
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
            is_shortened: allows_short_pilots(group),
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

    /// `usual` is the site's default time for pilots, here and below.
    fn suits(&self, job: &Self, usual: Duration) -> bool {
        self.owner == job.owner
            && self.tags.is_superset(&job.tags)
            && job.share.within(self.share)
            && self.lasts_for(job, usual)
    }

    fn lasts_for(&self, job: &Self, usual: Duration) -> bool {
        job.time <= self.time.or(Some(usual)) && (job.is_shortened || !self.is_shortened)
    }

    /// How many such jobs it can run at once.
    pub fn room_for(&self, job: &Self, usual: Duration) -> u64 {
        let each = job.share.count_in(self.share).unwrap_or(u64::MAX);
        if self.suits(job, usual) { each.saturating_mul(self.nodes) } else { 0 }
    }

    /// Describes the size for messages.
    pub fn describe(&self, usual: Duration) -> String {
        let Resources { cpus, memory, gpus } = self.share;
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
    /// The seconds that the longest of its jobs needs.
    longest: f64,
    /// The seconds until all its jobs have ended. None if some need the usual time.
    busy: Option<f64>,
}

impl Draft {
    /// Allows for jobs of this group, so many of which run one after another on each core.
    fn note_times(&mut self, limits: &Limits, group: &Demand, in_a_row: u64) {
        let seen = limits.outlasted.get(&group.batch).map_or(0.0, Duration::as_secs_f64);
        let expected = seen.max(group.longest_seconds.unwrap_or(0.0));
        let longest = (SAFETY * expected).max(group.time_seconds.unwrap_or(0.0));
        // A job starts only if its whole time limit fits, so the last one needs that after the others.
        let before_last = SAFETY * group.mean_seconds.unwrap_or(longest) * in_a_row.saturating_sub(1) as f64;
        self.longest = self.longest.max(longest);
        self.busy =
            self.busy.filter(|_| allows_short_pilots(group)).map(|busy| busy.max(before_last + longest));
    }

    /// Long enough for the longest job. A backlog extends it only to the usual time, since later pilots can do the rest.
    fn time(&self, pilots: &Pilots) -> Duration {
        let for_all = self.busy.map_or(pilots.time, |busy| pilots.time_for(seconds(busy)).min(pilots.time));
        for_all.max(pilots.time_for(seconds(self.longest))).max(pilots.shortest())
    }

    fn size(&self, limits: &Limits) -> Size {
        let (all, node) = (parts(times(limits.node, limits.nodes).minus(self.room)), parts(limits.node));
        let nodes = (0..3).map(|part| all[part].div_ceil(node[part].max(1))).fold(1, u64::max);
        let largest = parts(self.largest.share);
        // Rounded up to whole jobs, since one cannot straddle two nodes.
        let share =
            of_parts([0, 1, 2].map(|part| {
                all[part].div_ceil(nodes).next_multiple_of(largest[part].max(1)).min(node[part])
            }));
        let (time, usual) = (self.time(&limits.pilots), limits.pilots.time);
        Size {
            nodes,
            share: limits.with_memory(share),
            time: (time != usual).then_some(time),
            is_shortened: time < usual,
            ..self.largest.clone()
        }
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
    let usual = limits.pilots.time;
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
        let per_pilot = job
            .share
            .count_in(times(limits.node, limits.nodes))
            .unwrap_or(u64::MAX)
            .min(on_nodes(limits.nodes));
        let at_once = jobs.min(per_pilot.saturating_mul(limits.count as u64)).saturating_mul(per_share);
        let in_a_row = group.jobs.div_ceil(at_once.max(1));
        for phase in brevity.map(|_| Phase::Working).into_iter().chain([Phase::Starting]) {
            for ((size, _), room) in pilots
                .iter()
                .zip(&mut rooms)
                .filter(|((size, its), _)| *its == phase && size.suits(&job, usual))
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
                    longest: 0.0,
                    busy: Some(0.0),
                });
            }
            let is_kin =
                |draft: &&mut Draft| (&draft.largest.owner, &draft.largest.tags) == (&job.owner, &job.tags);
            if let Some(draft) = drafts.get_mut(number).filter(is_kin)
                && let placed @ 1.. = fill(&mut draft.room, job.share, jobs.min(on_nodes(limits.nodes)))
            {
                draft.largest.share = draft.largest.share.plus(job.share.minus(draft.largest.share));
                draft.note_times(limits, group, in_a_row);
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
        let is_served = demand.iter().filter(|group| group.nodes == 0).all(|group| {
            pilots.iter().any(|(size, _)| {
                group.resources.within(size.share) && size.lasts_for(&limits.job(group), usual)
            })
        }) && pilots
            .iter()
            .any(|(size, _)| size.owner == wanted.owner && size.tags.is_superset(&wanted.tags));
        // An owner's last pilot stays. Otherwise two owners would keep dismissing each other's pilots.
        let is_spare = smallest.owner == wanted.owner
            || pilots.iter().filter(|(size, _)| size.owner == smallest.owner).count() > 1;
        let is_small = has_kin && 2 * smallest.cpus() <= wanted.cpus();
        let first = demand.iter().find(|group| group.nodes == 0).map(|group| limits.job(group));
        let is_urgent = first.is_some_and(|job| pilots.iter().all(|(size, _)| !size.suits(&job, usual)));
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
            outlasted: HashMap::new(),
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

    fn expected(count: u64, seconds: f64) -> Demand {
        Demand { mean_seconds: Some(seconds), longest_seconds: Some(seconds), ..jobs(count, cores(1)) }
    }

    fn bounded() -> Limits {
        let [min_time, max_time] = [5, 600].map(|minutes| Some(Duration::from_secs(60 * minutes)));
        Limits { pilots: Pilots { min_time, max_time, ..Pilots::default() }, ..limits() }
    }

    #[test]
    fn a_pilots_time_follows_the_estimates_within_the_bounds() {
        let minutes = |limits: &Limits, demand: &[Demand]| {
            plan(limits, demand, &[]).submit[0].time.map(|time| time.as_secs() / 60)
        };
        let limited = Demand { time_seconds: Some(7200.0), ..jobs(1, cores(1)) };
        for (demand, time) in [
            (vec![expected(1, 1.0)], Some(5)),
            (vec![expected(48, 600.0)], Some(18)),
            (vec![expected(96, 600.0)], Some(34)),
            (vec![expected(9999, 600.0)], None),
            (vec![expected(1, 7200.0)], Some(184)),
            (vec![expected(1, 1e9)], Some(600)),
            (vec![limited], Some(124)),
            (vec![Demand { at_most_once: true, ..expected(1, 1.0) }], None),
            (vec![expected(1, 1.0), jobs(1, cores(1))], None),
        ] {
            assert_eq!(
                (minutes(&bounded(), &demand), minutes(&limits(), &demand)),
                (time, None),
                "{demand:?}"
            );
        }
    }

    #[test]
    fn after_a_pilot_got_no_more_time_the_batchs_next_ones_are_longer() {
        let limits = Limits { outlasted: [(7, Duration::from_secs(7200))].into(), ..bounded() };
        let time = |batch| plan(&limits, &[Demand { batch, ..jobs(1, cores(1)) }], &[]).submit[0].time;
        assert_eq!([time(7), time(8)], [Some(Duration::from_secs(184 * 60)), None]);
    }

    #[test]
    fn a_queued_pilot_counts_only_for_jobs_that_it_has_time_for() {
        let queued = |demand: Demand| [(plan(&bounded(), &[demand], &[]).submit.remove(0), Phase::Starting)];
        let (short, usual) = (queued(expected(1, 1.0)), queued(jobs(1, cores(1))));
        // An estimate that grows costs no pilot its place in the queue.
        assert_eq!(plan(&bounded(), &[expected(1, 900.0)], &short), Plan::default());
        assert_eq!(plan(&bounded(), &[jobs(1, cores(1))], &short).submit, [size(1, 1)]);
        let limited = Demand { time_seconds: Some(7200.0), ..jobs(1, cores(1)) };
        assert_eq!(plan(&bounded(), &[limited], &usual).dismiss, [0]);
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
