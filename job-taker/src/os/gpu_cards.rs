//! Reads how much memory each GPU has, and which NUMA node it is attached to.

use std::path::{Path, PathBuf};

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Card {
    /// Zero if it is unknown.
    pub memory: u64,
    pub node: Option<u32>,
    /// For an AMD card, the number of its device.
    pub minor: Option<u64>,
}

/// A machine with one node says -1.
fn node_of(device: &Path) -> Option<u32> {
    std::fs::read_to_string(device.join("numa_node")).ok()?.trim().parse().ok()
}

pub fn nvidia_smi(arguments: &[&str]) -> String {
    let printed = std::process::Command::new("nvidia-smi").args(arguments).output();
    printed.map(|printed| String::from_utf8_lossy(&printed.stdout).into()).unwrap_or_default()
}

/// A card's line in a table whose first two columns are the index and the UUID.
fn row_of<'a>(table: &'a str, id: &str, columns: usize) -> Option<Vec<&'a str>> {
    let mut rows = table.lines().map(|line| line.split(',').map(str::trim).collect::<Vec<_>>());
    rows.find(|row| {
        row.len() == columns && (row[0] == id || id.starts_with("GPU-") && row[1].starts_with(id))
    })
}

/// What `nvidia-smi` prints of the cards.
pub struct Nvidia {
    /// A line for each card, with its index, UUID, MiB and PCI address.
    table: String,
    /// The list that has the MIG instances, with profiles such as `3g.20gb`.
    list: String,
}

impl Nvidia {
    pub fn ask() -> Self {
        let query = ["--query-gpu=index,uuid,memory.total,pci.bus_id", "--format=csv,noheader,nounits"];
        Self { table: nvidia_smi(&query), list: nvidia_smi(&["-L"]) }
    }

    /// `id` is an index, or the start of a UUID. `sys` is where sysfs is mounted.
    pub fn card(&self, id: &str, sys: &Path) -> Option<Card> {
        if id.starts_with("MIG-") {
            let profile = self.list.lines().find(|line| line.contains(id))?.split_whitespace().nth(1)?;
            let gigabytes: u64 = profile.rsplit('.').next()?.split_once("gb")?.0.parse().ok()?;
            // An instance has a little less than its name says.
            return Some(Card { memory: gigabytes.saturating_mul(1_000_000_000), node: None, minor: None });
        }
        let row = row_of(&self.table, id, 4)?;
        // The domain is printed with eight digits, and has four in sysfs.
        let address = row[3].get(row[3].len().saturating_sub(12)..)?.to_ascii_lowercase();
        let memory = row[2].parse().unwrap_or(0u64).saturating_mul(1 << 20);
        Some(Card { memory, node: node_of(&sys.join("bus/pci/devices").join(address)), minor: None })
    }
}

fn numbered(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = std::fs::read_dir(folder).into_iter().flatten().flatten().collect();
    entries.sort_by_key(|entry| entry.file_name().to_string_lossy().parse::<u32>().ok());
    entries.iter().map(std::fs::DirEntry::path).collect()
}

fn property(folder: &Path, name: &str) -> Option<u64> {
    let text = std::fs::read_to_string(folder.join("properties")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.trim().parse().ok())
}

/// The mean use in percent of these NVIDIA cards, from lines with a card's index, UUID and use.
pub fn nvidia_percent_busy(table: &str, ids: &[String]) -> Option<f64> {
    let busy = |id: &String| row_of(table, id, 3)?[2].parse::<f64>().ok();
    Some(ids.iter().map(busy).sum::<Option<f64>>()? / ids.len() as f64)
}

pub fn amd_percent_busy(sys: &Path, minor: u64) -> Option<f64> {
    std::fs::read_to_string(sys.join(format!("class/drm/renderD{minor}/device/gpu_busy_percent")))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// The AMD cards in ROCm's order, each with its UUID. The driver lists CPUs too, and does not describe a card that our cgroup
/// forbids.
pub fn amd(sys: &Path) -> Vec<(String, Card)> {
    let describe = |node: &PathBuf| {
        let banks = numbered(&node.join("mem_banks"));
        // The types 1 and 2 are the card's own memory.
        let own = banks.iter().filter(|bank| matches!(property(bank, "heap_type"), Some(1 | 2)));
        let memory = own.filter_map(|bank| property(bank, "size_in_bytes")).fold(0, u64::saturating_add);
        let device = property(node, "drm_render_minor")
            .map(|minor| sys.join(format!("class/drm/renderD{minor}/device")));
        let card = Card {
            memory,
            node: device.as_deref().and_then(node_of),
            minor: property(node, "drm_render_minor"),
        };
        (format!("GPU-{:016x}", property(node, "unique_id").unwrap_or(0)), card)
    };
    let nodes = numbered(&sys.join("class/kfd/kfd/topology/nodes"));
    nodes.iter().filter(|node| property(node, "simd_count") > Some(0)).map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sysfs(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path.replace("KFD", "class/kfd/kfd/topology/nodes"));
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn nvidia_cards_are_found_by_any_of_their_names() {
        let sys = sysfs(&[("bus/pci/devices/0000:af:00.0/numa_node", "1\n")]);
        let nvidia = Nvidia {
            table: "0, GPU-a1, 24564, 00000000:3B:00.0\n1, GPU-b2, 81559, 00000000:AF:00.0\n2, GPU-c, [N/A], [N/A]\n".into(),
            list: "GPU 1: NVIDIA H100 (UUID: GPU-b2)\n  MIG 3g.40gb     Device  0: (UUID: MIG-d)\n".into(),
        };
        let card = |id| nvidia.card(id, sys.path()).map(|card| (card.memory >> 20, card.node));
        assert_eq!(
            [card("0"), card("GPU-b"), card("2")],
            [Some((24564, None)), Some((81559, Some(1))), Some((0, None))]
        );
        assert_eq!([card("MIG-d"), card("3")], [Some((38146, None)), None]);
    }

    #[test]
    fn the_use_of_a_card_that_does_not_tell_is_unknown() {
        let busy = |ids: &[&str]| {
            nvidia_percent_busy(
                "0, GPU-a1, 10\n1, GPU-b2, 50\n2, GPU-c, [N/A]\n",
                &ids.iter().map(|id| (*id).into()).collect::<Vec<_>>(),
            )
        };
        assert_eq!([busy(&["0", "GPU-b"]), busy(&["1", "2"]), busy(&["MIG-d"])], [Some(30.0), None, None]);
    }

    #[test]
    fn amd_cards_are_told_from_processors() {
        let sys = sysfs(&[
            ("KFD/0/properties", "cpu_cores_count 64\nsimd_count 0\n"),
            ("KFD/10/properties", "simd_count 416\ndrm_render_minor 129\nunique_id 255\n"),
            ("KFD/10/mem_banks/0/properties", "heap_type 1\nsize_in_bytes 68702699520\n"),
            ("KFD/2/properties", "simd_count 416\n"),
            ("class/drm/renderD129/device/numa_node", "3\n"),
        ]);
        let cards = amd(sys.path());
        assert_eq!(cards[0].1, Card::default());
        assert_eq!(
            cards[1..],
            [("GPU-00000000000000ff".into(), Card { memory: 68702699520, node: Some(3), minor: Some(129) })]
        );
    }
}
