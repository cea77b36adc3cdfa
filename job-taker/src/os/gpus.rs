//! Finds the GPUs that a taker may assign, and sets the variables that tell each job which ones it has.

use super::gpu_cards::{self, Card, Nvidia};
use super::lock::Lock;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";
/// The variables that select GPUs, each with its driver's device file. A job gets only one of them, since AMD's libraries apply
/// one variable to the devices that another has left visible.
pub const VARIABLES: [(&str, &str); 5] = [
    (CUDA, "/dev/nvidiactl"),
    (ROCR, "/dev/kfd"),
    ("HIP_VISIBLE_DEVICES", "/dev/kfd"),
    (LEVEL_ZERO, "/dev/dri"),
    ("GPU_DEVICE_ORDINAL", "/dev/kfd"),
];
/// Variables in which batch systems list a job's GPUs by their index on the node. They are used if none of the above is set.
const INDEX_VARIABLES: [&str; 3] = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SGE_HGR_gpu"];

#[derive(Debug, Clone, PartialEq)]
pub struct Gpus {
    variable: &'static str,
    pub ids: Vec<String>,
    /// By id. It is filled by `describe`.
    cards: BTreeMap<String, Card>,
}

/// Keeps our other batch jobs on this node from using some GPUs, until it is dropped.
pub type Reservation = Vec<Lock>;

/// As for CUDA itself, the list ends at the first entry that names no device.
fn read_ids(list: &str) -> Vec<String> {
    let names_device = |id: &&str| {
        id.split('.').all(|part| part.parse::<u32>().is_ok())
            || id.starts_with("GPU-")
            || id.starts_with("MIG-")
    };
    list.split(',').map(str::trim).take_while(names_device).map(String::from).collect()
}

/// Reads `nvidia-smi -L`. A card that is split by MIG can be used only through its instances, which follow it.
fn read_nvidia(listed: &str) -> Vec<String> {
    let mut ids: Vec<String> = Vec::new();
    for id in listed.lines().filter_map(|line| line.rsplit_once("(UUID: ")?.1.trim_end().strip_suffix(')')) {
        ids.pop_if(|card| id.starts_with("MIG-") && card.starts_with("GPU-"));
        ids.push(id.into());
    }
    ids
}

impl Default for Gpus {
    fn default() -> Self {
        Self::new(CUDA, Vec::new())
    }
}

impl Gpus {
    fn new(variable: &'static str, ids: Vec<String>) -> Self {
        Self { variable, ids, cards: BTreeMap::new() }
    }

    /// Looks up each GPU's memory and place. This blocks.
    pub fn describe(&mut self) {
        let (sys, is_any) = (Path::new("/sys"), !self.ids.is_empty());
        let nvidia = (is_any && self.variable == CUDA).then(Nvidia::ask);
        let amd = if is_any && self.is_amd() { gpu_cards::amd(sys) } else { Vec::new() };
        let find = |id: &str| match (&nvidia, id.parse::<usize>()) {
            (Some(nvidia), _) => nvidia.card(id, sys),
            (None, Ok(index)) => amd.get(index).map(|(_, card)| *card),
            (None, Err(_)) => amd.iter().find(|(uuid, _)| uuid == id).map(|(_, card)| *card),
        };
        self.cards = self.ids.iter().filter_map(|id| Some((id.clone(), find(id)?))).collect();
    }

    pub fn card(&self, id: &str) -> Card {
        self.cards.get(id).copied().unwrap_or_default()
    }

    /// The mean use of the GPUs in percent. This blocks.
    pub fn percent_busy(&self) -> Option<f64> {
        if self.variable == CUDA {
            let table = gpu_cards::nvidia_smi(&[
                "--query-gpu=index,uuid,utilization.gpu",
                "--format=csv,noheader,nounits",
            ]);
            return gpu_cards::nvidia_percent_busy(&table, &self.ids);
        }
        let each =
            self.ids.iter().map(|id| gpu_cards::amd_percent_busy("/sys".as_ref(), self.card(id).minor?));
        Some(each.sum::<Option<f64>>()? / self.ids.len() as f64)
    }

    pub fn is_amd(&self) -> bool {
        !matches!(self.variable, CUDA | LEVEL_ZERO)
    }

    /// The GPUs that our environment names. By default Slurm sets every vendor's variable, so the installed driver decides.
    fn given(read: impl Fn(&str) -> Option<String>, has_driver: impl Fn(&str) -> bool) -> Option<Self> {
        let set = VARIABLES.into_iter().filter_map(|(variable, driver)| {
            Some((Self::new(variable, read_ids(&read(variable)?)), has_driver(driver)))
        });
        set.min_by_key(|(gpus, has_driver)| (gpus.ids.is_empty(), !has_driver)).map(|(gpus, _)| gpus)
    }

    fn from_variables() -> Option<Self> {
        Self::given(|name| std::env::var(name).ok(), |driver| Path::new(driver).exists())
    }

    fn installed() -> Self {
        let nvidia = read_nvidia(&gpu_cards::nvidia_smi(&["-L"]));
        let may_use_amd = nvidia.is_empty() && std::fs::File::open("/dev/kfd").is_ok();
        match may_use_amd.then(|| gpu_cards::amd("/sys".as_ref()).len()) {
            Some(count @ 1..) => Self::new(ROCR, (0..count).map(|id| id.to_string()).collect()),
            _ => Self::new(CUDA, nvidia),
        }
    }

    /// The GPUs that the site file names, or else those in the taker's environment, or else all installed ones. This blocks.
    pub fn of_machine(named: Option<&[String]>) -> Self {
        let found = Self::from_variables().unwrap_or_else(Self::installed);
        Self { ids: named.map_or(found.ids, Vec::from), ..found }
    }

    /// The GPUs of a batch job that has asked for `wanted` on this node. This blocks.
    pub fn of_batch_job(wanted: u64) -> io::Result<(Self, Reservation)> {
        let (gpus, reservation) = match Self::from_variables() {
            Some(given) => (given, Vec::new()),
            None if wanted == 0 => (Self::default(), Vec::new()),
            None => Self::installed()
                .choose(wanted as usize, INDEX_VARIABLES.iter().find_map(|name| std::env::var(name).ok())),
        };
        match gpus.ids.len() as u64 {
            found if found < wanted => Err(io::Error::other(format!(
                "{found} of the {wanted} GPUs that it asked for; have the batch system set {CUDA}, {ROCR} or {LEVEL_ZERO}, \
                 or choose a queue with GPUs"
            ))),
            _ => Ok((gpus, reservation)),
        }
    }

    /// Picks GPUs on a node where the batch system has not set a variable that selects them.
    fn choose(self, wanted: usize, indexes: Option<String>) -> (Self, Reservation) {
        let id_at = |id_at: &str| self.ids.get(id_at.parse::<usize>().ok()?).cloned();
        let named: Option<Vec<_>> =
            indexes.and_then(|indexes| indexes.split([',', ' ']).map(id_at).collect());
        let reserve = |id: &String| Some((id.clone(), Lock::take(&format!("gpu-{id}"))?));
        let (ids, locks) = match named {
            // A cgroup already hides all but the batch job's own GPUs.
            _ if self.ids.len() <= wanted => (self.ids, Vec::new()),
            Some(named) => (named, Vec::new()),
            None => self.ids.iter().filter_map(reserve).take(wanted).unzip(),
        };
        (Self { ids, ..self }, locks)
    }

    /// The variable and value that make only these GPUs visible to a job.
    pub fn showing(&self, ids: &[String]) -> (&'static str, String) {
        // To Level Zero an empty list means all, and a number that no device has means none.
        let is_misread = ids.is_empty() && self.variable == LEVEL_ZERO;
        (self.variable, if is_misread { "9999".into() } else { ids.join(",") })
    }

    /// The GPU variables that every job starts with. Without GPUs the vendor is unknown, so both NVIDIA's and AMD's are hidden.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let hidden =
            [CUDA, ROCR].into_iter().filter(|_| self.ids.is_empty()).map(|name| (name, String::new()));
        // CUDA would number unlike cards by their speed, and `nvidia-smi` has told their memory by their address.
        let has_indexes = self.variable == CUDA && self.cards.keys().any(|id| id.parse::<u32>().is_ok());
        let order = has_indexes.then(|| ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
        hidden.chain(order).chain([self.showing(&self.ids)]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_driver_decides_between_the_variables_that_name_devices() {
        let given = |set: &[(&str, &str)], driver: &str| {
            let read =
                |name: &str| set.iter().find(|(set, _)| *set == name).map(|(_, list)| list.to_string());
            Gpus::given(read, |file| file == driver).map(|gpus| gpus.showing(&gpus.ids))
        };
        let all = [(CUDA, "1"), (ROCR, "1"), (LEVEL_ZERO, "1")];
        for (driver, variable) in [("/dev/nvidiactl", CUDA), ("/dev/kfd", ROCR), ("/dev/dri", LEVEL_ZERO)] {
            assert_eq!(given(&all, driver), Some((variable, "1".into())));
        }
        assert_eq!(given(&[(CUDA, ""), (LEVEL_ZERO, "0.0,0.1")], ""), Some((LEVEL_ZERO, "0.0,0.1".into())));
        assert_eq!(given(&[(CUDA, "NoDevFiles")], ""), Some((CUDA, String::new())));
        assert_eq!(given(&[], "/dev/kfd"), None);
    }

    #[test]
    fn instances_stand_for_a_card_that_is_split() {
        let listed = "GPU 0: NVIDIA A100 (UUID: GPU-a)\n  MIG 3g.20gb     Device  0: (UUID: MIG-b)\n  \
                      MIG 3g.20gb     Device  1: (UUID: MIG-c)\nGPU 1: NVIDIA A100 (UUID: GPU-d)\n";
        assert_eq!(read_nvidia(listed), ["MIG-b", "MIG-c", "GPU-d"]);
        assert!(read_nvidia("No devices were found\n").is_empty());
    }

    #[test]
    fn batch_jobs_on_one_node_get_different_devices() {
        let ids = ["a", "b", "c"].map(|id| format!("GPU-{id}{}", std::process::id()));
        let choose = |wanted, indexes: Option<&str>| {
            Gpus::new(CUDA, ids.to_vec()).choose(wanted, indexes.map(String::from))
        };
        let (first, second) = (choose(1, None), choose(2, None));
        assert_eq!((&first.0.ids[..], &second.0.ids[..]), (&ids[..1], &ids[1..]));
        assert!(choose(1, None).0.ids.is_empty());
        assert_eq!(choose(1, Some("2")).0.ids, ids[2..]);
    }
}
