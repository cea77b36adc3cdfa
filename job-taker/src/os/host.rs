//! Detects this machine's resources, within the taker's cgroup limits.

use std::io::{BufRead, BufReader};
use std::path::Path;

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

pub fn memory() -> u64 {
    let info = rustix::system::sysinfo();
    let installed = (info.totalram as u64).saturating_mul(info.mem_unit.into());
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_memory(&groups, Path::new("/sys/fs/cgroup")).map_or(installed, |limit| limit.min(installed))
}

/// The lowest memory limit of the taker's cgroup and its ancestors, for cgroup v1 or v2.
fn cgroup_memory(groups: &str, mount: &Path) -> Option<u64> {
    let files = groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some((mount.to_owned(), group, "memory.max")),
        [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
            Some((mount.join("memory"), group, "memory.limit_in_bytes"))
        }
        _ => None,
    });
    let limits = files.flat_map(|(root, group, file)| {
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(move |group| {
            std::fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok()
        })
    });
    limits.min()
}

pub fn cpu_type() -> String {
    let mut lines = std::fs::File::open("/proc/cpuinfo")
        .into_iter()
        .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let model =
        lines.find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim().to_owned()));
    model.unwrap_or_else(|| std::env::consts::ARCH.into())
}

pub fn load() -> Option<f64> {
    std::fs::read_to_string("/proc/loadavg").ok()?.split(' ').next()?.parse().ok()
}

pub fn free_memory() -> Option<u64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kilobytes = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(kilobytes.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}

/// How many processes the kernel has killed for lack of memory since it started.
pub fn oom_kills() -> Option<u64> {
    let counts = std::fs::read_to_string("/proc/vmstat").ok()?;
    counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

pub fn free_disk(folder: &Path) -> Option<u64> {
    rustix::fs::statvfs(folder).ok().map(|space| space.f_bavail.saturating_mul(space.f_frsize))
}

/// What the umask leaves of a new folder's mode.
pub fn usual_folder_mode() -> u32 {
    static MODE: std::sync::LazyLock<u32> = std::sync::LazyLock::new(|| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let umask =
            status.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok());
        0o777 & !umask.unwrap_or(0o022)
    });
    *MODE
}

/// An id that changes whenever the machine starts.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_above_the_taker_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in
            [("a/b/memory.max", "max"), ("a/memory.max", "4096\n"), ("memory/c/memory.limit_in_bytes", "512")]
        {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        assert_eq!(cgroup_memory("0::/a/b\n", mount.path()), Some(4096));
        assert_eq!(cgroup_memory("5:cpu:/x\n4:memory:/c\n", mount.path()), Some(512));
        assert_eq!(cgroup_memory("0::/\n", mount.path()), None);
    }
}
