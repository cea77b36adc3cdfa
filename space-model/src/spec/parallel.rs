//! Parallel jobs, and how their processes are distributed over nodes.

use super::{JobSpec, is_default};
use crate::{Invalid, invalid};
use serde::{Deserialize, Serialize};

/// The processes of a job that a launcher such as `mpirun` starts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Parallel {
    pub variation: String,
    pub processes: Option<u32>,
    /// If this is set, `processes` is the minimum, and the job gets the number up to this one that is expected to end first.
    #[serde(skip_serializing_if = "is_default")]
    pub max_processes: Option<u32>,
    pub processes_per_node: Option<u32>,
    pub threads: Option<u32>,
}

/// The node, core, process and thread counts that a parallel job asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Shape {
    nodes: Option<u32>,
    cpus: Option<u32>,
    processes: Option<(u32, u32)>,
    per_node: Option<u32>,
    threads: u32,
}

/// What a parallel job gets at one site.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub nodes: u64,
    /// Cores on each node.
    pub cpus: u64,
    pub processes: u64,
    pub per_node: u64,
    pub threads: u64,
}

impl Shape {
    pub fn of(spec: &JobSpec) -> Option<Self> {
        let parallel = spec
            .requires
            .parallel
            .clone()
            .or_else(|| (spec.requires.nodes > Some(1)).then(Parallel::default))?;
        let least = parallel.processes.or(parallel.max_processes.map(|_| spec.requires.nodes.unwrap_or(1)));
        Some(Self {
            nodes: spec.requires.nodes,
            cpus: spec.requires.cpus.map(|cpus| cpus.rounded_up().try_into().unwrap_or(u32::MAX)),
            processes: least.map(|least| (least, parallel.max_processes.unwrap_or(least))),
            per_node: parallel.processes_per_node,
            threads: parallel.threads.unwrap_or(1),
        })
    }

    /// The fewest processes, if the job has a range of them. Each of its nodes needs one.
    pub fn least_of_range(self) -> Option<u64> {
        let (least, _) = self.processes.filter(|(least, most)| least < most)?;
        Some(least.max(self.nodes.unwrap_or(1)).into())
    }

    /// The shape with one number in place of its range of processes. A number outside the range counts as its nearer end.
    pub fn with_processes(self, processes: u64) -> Self {
        let within =
            |(least, most): (u32, u32)| u32::try_from(processes).unwrap_or(most).min(most).max(least);
        Self { processes: self.processes.map(|range| (within(range), within(range))), ..self }
    }

    /// The largest layout that fits on `most_nodes` nodes with `most_cpus` cores each. If none fits, the smallest layout.
    pub fn layout(self, most_nodes: u64, most_cpus: u64) -> Layout {
        let [nodes, cpus, per_node] =
            [self.nodes, self.cpus, self.per_node].map(|count| count.map(|count| u64::from(count.max(1))));
        let threads = u64::from(self.threads.max(1));
        let on_a_node = |otherwise: u64| per_node.unwrap_or(cpus.unwrap_or(otherwise) / threads).max(1);
        let room = on_a_node(most_cpus);
        let processes = match self.processes {
            Some((least, most)) => {
                room.saturating_mul(nodes.unwrap_or(most_nodes)).min(most.into()).max(least.max(1).into())
            }
            None => nodes.unwrap_or(1) * on_a_node(1),
        };
        let nodes = nodes.unwrap_or(processes.div_ceil(room));
        let per_node = per_node.unwrap_or(processes.div_ceil(nodes)).min(processes);
        Layout {
            nodes,
            cpus: per_node.saturating_mul(threads).max(cpus.unwrap_or(1)),
            processes,
            per_node,
            threads,
        }
    }

    pub fn check(self) -> Result<(), Invalid> {
        let (least, most) = self.processes.unwrap_or((1, u32::MAX));
        let places = self.nodes.zip(self.per_node).map(|(nodes, each)| nodes.saturating_mul(each));
        if least == 0 || self.per_node == Some(0) || self.threads == 0 {
            invalid!("a parallel job needs at least one process on each node, and one thread in each");
        } else if most < least {
            invalid!("a range of processes goes from the least to the most, as in {most}-{least}");
        } else if let Some(nodes) = self.nodes.filter(|nodes| most < *nodes) {
            invalid!("{most} processes cannot use {nodes} nodes; ask for more processes or fewer nodes");
        } else if let Some(places) = places.filter(|places| *places < least) {
            invalid!(
                "the nodes hold {places} processes and {least} are wanted; leave out one of the three counts"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_gets_what_it_says_and_the_site_decides_the_rest() {
        let on_two_nodes_of_four = |nodes, cpus, processes, per_node, threads| {
            let layout = Shape { nodes, cpus, processes, per_node, threads }.layout(2, 4);
            [layout.nodes, layout.cpus, layout.processes, layout.per_node]
        };
        assert_eq!(on_two_nodes_of_four(Some(2), None, None, None, 1), [2, 1, 2, 1]);
        assert_eq!(on_two_nodes_of_four(Some(2), Some(4), None, None, 2), [2, 4, 4, 2]);
        assert_eq!(on_two_nodes_of_four(None, None, Some((3, 3)), None, 1), [1, 3, 3, 3]);
        assert_eq!(on_two_nodes_of_four(None, None, Some((5, 5)), None, 1), [2, 3, 5, 3]);
        assert_eq!(on_two_nodes_of_four(None, None, Some((2, 99)), None, 2), [2, 4, 4, 2]);
        assert_eq!(on_two_nodes_of_four(None, None, Some((2, 99)), Some(3), 1), [2, 3, 6, 3]);
        assert_eq!(on_two_nodes_of_four(None, None, Some((9, 99)), None, 1), [3, 3, 9, 3]);
    }
}
