//! Chooses the cores that a job is pinned to.

use crate::os::lock::Lock;
use crate::os::processes;
use many_cpus::SystemHardware;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

/// The cores of each NUMA node.
type Topology = BTreeMap<u32, Vec<u32>>;

/// A job's cores. No other job of any taker on this machine is pinned to them until this is dropped.
pub struct Pinned(Vec<(u32, Lock)>);

fn set_of(cores: impl Iterator<Item = u32>) -> CpuSet {
    let mut set = CpuSet::new();
    cores.for_each(|core| set.set(core as usize));
    set
}

impl Pinned {
    pub fn cores(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|(core, _)| *core)
    }

    pub fn set(&self) -> CpuSet {
        set_of(self.cores())
    }
}

/// The cores that this process may use.
fn read_topology() -> Option<Topology> {
    let allowed = sched_getaffinity(None).ok()?;
    // The library panics if the kernel's files are not as it expects.
    let processors = std::panic::catch_unwind(|| SystemHardware::current().all_processors()).ok()?;
    let mut topology = Topology::new();
    for processor in processors.processors() {
        let id = processor.id() as usize;
        if id < CpuSet::MAX_CPU && allowed.is_set(id) {
            topology.entry(processor.memory_region_id()).or_default().push(processor.id());
        }
    }
    Some(topology)
}

/// A container with a quota shares its cores with other containers, whose locks it does not see.
fn is_all_ours(topology: &Topology) -> bool {
    std::thread::available_parallelism()
        .is_ok_and(|usable| usable.get() >= topology.values().flatten().count())
}

/// Takes cores within one node if it can: one of `near`, or else the emptiest, which has the most memory bandwidth to spare.
/// `busy` are the cores of our own jobs, and `lock` fails for those of other takers.
fn choose<L>(
    topology: &Topology,
    busy: &BTreeSet<u32>,
    (wanted, near): (usize, &[u32]),
    lock: impl Fn(u32) -> Option<L>,
) -> Option<Vec<(u32, L)>> {
    let free =
        |cores: &Vec<u32>| cores.iter().copied().filter(|core| !busy.contains(core)).collect::<Vec<_>>();
    let mut nodes: Vec<_> = topology.iter().map(|(node, cores)| (near.contains(node), free(cores))).collect();
    nodes.sort_by_key(|(is_near, cores)| std::cmp::Reverse((*is_near, cores.len())));
    let all = nodes.iter().flat_map(|(_, cores)| cores.clone()).collect();
    nodes.into_iter().map(|(_, cores)| cores).chain([all]).filter(|cores| cores.len() >= wanted).find_map(
        |cores| {
            let locked: Vec<_> =
                cores.into_iter().filter_map(|core| Some((core, lock(core)?))).take(wanted).collect();
            (locked.len() == wanted).then_some(locked)
        },
    )
}

pub struct Pinning {
    offered: u64,
    /// It is read for the first job that needs it.
    topology: OnceCell<Topology>,
}

impl Pinning {
    pub fn new(offered: u64) -> Self {
        Self { offered, topology: OnceCell::new() }
    }

    /// None if the job cannot have cores to itself, and so is better left to the kernel.
    pub fn pin(&self, busy: &BTreeSet<u32>, wanted: u64, near: &[u32]) -> Option<Pinned> {
        let topology = self.topology.get_or_init(|| read_topology().filter(is_all_ours).unwrap_or_default());
        let is_oversubscribed = self.offered > topology.values().map(Vec::len).sum::<usize>() as u64;
        let lock = |core| Lock::take(&format!("core-{core}"));
        (!is_oversubscribed).then(|| choose(topology, busy, (wanted as usize, near), lock))?.map(Pinned)
    }
}

/// Moves all threads of a worker to the cores of its next call, or frees them.
pub fn move_threads(pid: i32, pinned: Option<&Pinned>) {
    let Some(cores) = pinned.map(Pinned::set).or_else(|| sched_getaffinity(None).ok()) else { return };
    let threads = processes::with_descendants(vec![pid]).into_iter().flat_map(processes::threads);
    threads.filter_map(Pid::from_raw).for_each(|thread| _ = sched_setaffinity(Some(thread), &cores));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets whose second hardware threads are numbered after all first ones, as on a Xeon Gold 6148.
    fn two_sockets() -> Topology {
        [(0, (0..20).chain(40..60).collect()), (1, (20..40).chain(60..80).collect())].into()
    }

    /// Two sockets whose cores alternate, as on Dell's PowerEdge servers.
    fn interleaved() -> Topology {
        (0..2).map(|node| (node, (node..16).step_by(2).collect())).collect()
    }

    fn chosen(
        topology: &Topology,
        busy: &[u32],
        of_others: &[u32],
        wanted: (usize, &[u32]),
    ) -> Option<Vec<u32>> {
        let lock = |core| (!of_others.contains(&core)).then_some(());
        Some(
            choose(topology, &busy.iter().copied().collect(), wanted, lock)?
                .into_iter()
                .map(|(core, ())| core)
                .collect(),
        )
    }

    #[test]
    fn a_job_stays_within_the_emptiest_node_or_that_of_its_gpu() {
        assert_eq!(chosen(&two_sockets(), &[0], &[], (3, &[])), Some(vec![20, 21, 22]));
        assert_eq!(chosen(&two_sockets(), &[0], &[], (3, &[0])), Some(vec![1, 2, 3]));
        assert_eq!(chosen(&interleaved(), &[], &[], (4, &[1])), Some(vec![1, 3, 5, 7]));
    }

    #[test]
    fn a_job_spans_nodes_only_if_none_has_room_and_never_shares_a_core() {
        assert_eq!(chosen(&interleaved(), &[], &[1, 3], (7, &[1])), Some(vec![0, 2, 4, 6, 8, 10, 12]));
        assert_eq!(chosen(&interleaved(), &[0], &[1], (9, &[1])), Some(vec![3, 5, 7, 9, 11, 13, 15, 2, 4]));
        assert_eq!(chosen(&interleaved(), &[0], &[1], (15, &[])), None);
    }

    #[test]
    fn this_machine_has_the_cores_that_it_allows() {
        assert_eq!(
            read_topology().unwrap().values().flatten().count() as u32,
            sched_getaffinity(None).unwrap().count()
        );
    }
}
