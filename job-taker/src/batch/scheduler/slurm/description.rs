//! Reads what `scontrol --oneliner show` says of partitions, nodes and jobs.

use crate::batch::scheduler::text::read_clock;
use space_model::spec::Resources;

/// One line of `Key=Value` words.
#[derive(Clone, Copy)]
pub struct Record<'a>(&'a str);

/// The lines that start with `key=`.
pub fn records<'a>(printed: &'a str, key: &str) -> impl Iterator<Item = Record<'a>> {
    let is_such = move |line: &&str| line.strip_prefix(key).is_some_and(|rest| rest.starts_with('='));
    printed.lines().filter(is_such).map(Record)
}

impl<'a> Record<'a> {
    pub fn text(self, key: &str) -> Option<&'a str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    /// A number, or the lower end of a range such as `2-4`. None for `UNLIMITED`.
    pub fn number(self, key: &str) -> Option<u64> {
        self.text(key)?.split('-').next()?.parse().ok()
    }

    /// Parses `DAYS-HH:MM:SS` or `HH:MM:SS` into seconds.
    pub fn seconds(self, key: &str) -> Option<u64> {
        let text = self.text(key)?;
        let (days, clock) = text.split_once('-').unwrap_or(("0", text));
        days.parse::<u64>().ok()?.checked_mul(86_400)?.checked_add(read_clock(clock)?)
    }

    pub fn lists(self, key: &str, name: &str) -> bool {
        self.text(key).is_some_and(|list| list.split(',').any(|entry| entry == name))
    }

    /// Slurm reports `RealMemory=1` for a node whose memory it does not manage.
    pub fn tracks_memory(self) -> bool {
        self.number("RealMemory") > Some(1)
    }

    /// The resources of this node that a job in `partition` can use: without the node's reserve, and within the partition's
    /// limits. The memory is 0 if Slurm does not manage it.
    fn usable(self, partition: Self) -> Option<Resources> {
        let reserved = self
            .number("CoreSpecCount")
            .unwrap_or(0)
            .saturating_mul(self.number("ThreadsPerCore").unwrap_or(1));
        let cpus = self.number("CPUEfctv").or(Some(self.number("CPUTot")?.saturating_sub(reserved)))?;
        let cpus = cpus.min(partition.number("MaxCPUsPerNode").unwrap_or(u64::MAX));
        let unreserved = self.number("RealMemory")?.saturating_sub(self.number("MemSpecLimit").unwrap_or(0));
        let limits = [
            partition.number("MaxMemPerNode"),
            partition.number("MaxMemPerCPU").map(|each| each.saturating_mul(cpus)),
        ];
        let megabytes = limits.into_iter().flatten().filter(|limit| *limit > 0).fold(unreserved, u64::min);
        let count = |device: &str| {
            device.strip_prefix("gpu:")?.split('(').next()?.rsplit(':').next()?.parse::<u64>().ok()
        };
        Some(Resources {
            cpus,
            memory: if self.tracks_memory() { megabytes.saturating_mul(1 << 20) } else { 0 },
            gpus: self.text("Gres")?.split(',').filter_map(count).fold(0, u64::saturating_add),
        })
    }

    /// The nodes of this partition.
    pub fn nodes(self, printed: &'a str) -> impl Iterator<Item = (Self, Resources)> {
        let name = self.text("PartitionName").unwrap_or_default();
        let members = records(printed, "NodeName").filter(move |node| node.lists("Partitions", name));
        members.filter_map(move |node| Some((node, node.usable(self)?)))
    }
}
