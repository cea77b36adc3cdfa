//! Detects this machine's resources, within the taker's CPU affinity and cgroup limits, and builds the taker's offer.

use crate::Site;
use space_model::spec::{DEFAULT_APPLICATIONS, Feature, Offer, Resources};
use std::io::{BufRead, BufReader};
use std::path::Path;

pub fn host() -> String {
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

fn cpu_type() -> String {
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

pub fn free_disk(folder: &Path) -> Option<u64> {
    rustix::fs::statvfs(folder).ok().map(|space| space.f_bavail.saturating_mul(space.f_frsize))
}

pub fn offer(site: &Site, gpus: usize) -> Offer {
    let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let mut offer = Offer::default();
    offer.resources = Resources {
        cpus: site.cpus.map_or_else(cores, u64::from),
        memory: site.memory.unwrap_or_else(memory),
        gpus: gpus as u64,
    };
    (offer.arch, offer.os, offer.host) = (std::env::consts::ARCH.into(), std::env::consts::OS.into(), host());
    // `applications_only` excludes even the default applications, since `date -f` can print any file.
    offer.applications = DEFAULT_APPLICATIONS
        .iter()
        .filter(|_| !site.applications_only)
        .map(|(name, _)| ((*name).into(), None))
        .collect();
    offer
        .applications
        .extend(site.applications.iter().map(|(name, application)| (name.clone(), application.version())));
    let staging = &site.staging;
    let files = site.folders().is_none_or(|folders| !folders.is_empty());
    let web = staging.hosts.as_ref().is_none_or(|hosts| !hosts.is_empty());
    let s3 = space_bucket::has_credentials() && site.buckets().is_none_or(|buckets| !buckets.is_empty());
    let built_in = [("file", files), ("http", web), ("https", web), ("s3", s3)]
        .into_iter()
        .filter(|(_, allowed)| *allowed);
    offer.schemes =
        built_in.map(|(scheme, _)| scheme.into()).chain(staging.schemes.keys().cloned()).collect();
    offer.features = Feature::all_names();
    (offer.tags, offer.prefetch) = (site.tags.clone(), site.prefetch.unwrap_or(true));
    (offer.nodes, offer.site) = ((!site.launcher().is_empty()).into(), site.pilot_of.clone());
    (offer.template, offer.batches) = (site.template.clone(), (!site.plugin.is_empty()).then(Vec::new));
    (offer.many_owners, offer.applications_only) = (site.serves_many(), site.applications_only);
    offer.owners = match &site.accounts {
        Some(accounts) => Some(
            accounts
                .keys()
                .filter(|owner| site.owners.as_ref().is_none_or(|owners| owners.contains(*owner)))
                .cloned()
                .collect(),
        ),
        None => site.owners.clone(),
    };
    // A head node does not see the processors that its jobs get.
    let detected = || if site.uses_batch_system() { format!("nodes behind {}", host()) } else { cpu_type() };
    offer.cpu_type = site.cpu_type.clone().unwrap_or_else(detected);
    (offer.speed, offer.price, offer.bandwidth) = (site.speed, site.price, site.bandwidth);
    let limits = &site.limits;
    (offer.job_cpus, offer.job_memory, offer.job_seconds) =
        (limits.cpus, limits.memory, limits.time.map(|time| time.as_secs_f64()));
    offer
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
