//! Parses sites and their outages, in our own short format or in that of the Alea simulator.

use super::reading::{each_line, milliseconds, number, read_text};
use crate::failure::{Result, usage};
use space_core::replay::Site;
use space_model::text::excerpt;
use std::collections::BTreeMap;
use std::path::Path;

const MOST_CPUS: f64 = 1e9;
const MOST_SITES: usize = 256;

pub struct Cluster {
    pub site: Site,
    machines: u64,
    megahertz: Option<f64>,
}

fn count(word: &str, what: &str) -> Result<u64, String> {
    match number(word, what)? {
        count @ 1.0..=MOST_CPUS if count.fract() == 0.0 => Ok(count as u64),
        count => Err(format!("{what} is {count}, and must be a whole number from 1 to {MOST_CPUS}")),
    }
}

fn cluster(name: &str, cpus: &str, speed: Option<&str>) -> Result<Cluster, String> {
    let (cpus, speed) =
        (count(cpus, "the number of CPUs")?, speed.map_or(Ok(1.0), |speed| number(speed, "the speed"))?);
    if !(0.1..=1000.0).contains(&speed) {
        return Err(format!("the speed is {speed}, and must lie between 0.1 and 1000, where 1 is usual"));
    }
    Ok(Cluster {
        site: Site { name: name.into(), cpus, speed, changes: Vec::new() },
        machines: cpus,
        megahertz: None,
    })
}

fn from_line(line: &str) -> Result<Cluster, String> {
    if let [_, name, megahertz, _, _, _, _, machines, cpus, ..] = line.split('\t').collect::<Vec<_>>()[..] {
        let (machines, megahertz) =
            (count(machines, "the number of machines")?, count(megahertz, "the clock rate")?);
        return Ok(Cluster { machines, megahertz: Some(megahertz as f64), ..cluster(name, cpus, None)? });
    }
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, cpus] => cluster(name, cpus, None),
        [name, cpus, speed] => cluster(name, cpus, Some(speed)),
        _ => Err("a site is NAME CPUS [SPEED], or a line of Alea's machines with at least nine tab-separated fields".into()),
    }
}

fn from_list(list: &str) -> Result<Vec<Cluster>> {
    let site = |(number, cpus)| match cluster(&format!("site{number}"), cpus, None) {
        Ok(cluster) => Ok(cluster),
        Err(error) => usage!("--sites, site {number}: {error}; write a list as in 8,16,64"),
    };
    (1usize..).zip(list.split(',')).map(site).collect()
}

pub fn from_file(path: &Path, text: &str) -> Result<Vec<Cluster>> {
    let mut clusters = Vec::<Cluster>::new();
    each_line(path, text, |line| {
        let cluster = from_line(line)?;
        if clusters.iter().take(MOST_SITES).any(|other| other.site.name == cluster.site.name) {
            return Err(format!("an earlier site is named {:?} too", excerpt(&cluster.site.name)));
        }
        clusters.push(cluster);
        Ok(())
    })?;
    Ok(clusters)
}

/// `given` is a list of CPU counts or a file. With `clocked`, speeds are proportional to the machines' clock rates.
pub fn read(given: &str, clocked: bool) -> Result<Vec<Cluster>> {
    let path = Path::new(given);
    let is_list = given != "-"
        && !path.exists()
        && (given.contains(',') || given.split_whitespace().all(|word| word.parse::<f64>().is_ok()));
    let mut clusters = if is_list { from_list(given)? } else { from_file(path, &read_text(path)?)? };
    if !(1..=MOST_SITES).contains(&clusters.len()) {
        usage!("--sites has {} sites, and needs from 1 to {MOST_SITES}", clusters.len());
    } else if clocked {
        let cycles: Option<f64> =
            clusters.iter().map(|cluster| Some(cluster.megahertz? * cluster.site.cpus as f64)).sum();
        let Some(cycles) = cycles else {
            usage!("--clock-speeds needs a file of Alea's machines, which has clock rates")
        };
        let mean = cycles / clusters.iter().map(|cluster| cluster.site.cpus as f64).sum::<f64>();
        clusters.iter_mut().for_each(|cluster| {
            cluster.site.speed = cluster.megahertz.map_or(1.0, |own| (own / mean).max(0.1))
        });
    }
    Ok(clusters)
}

/// Each line is `START SITE SECONDS [MACHINE...]`. `zero` is the START at which the replay begins.
pub fn add_outages(clusters: &mut [Cluster], (path, text): (&Path, &str), zero: f64, density: f64) -> Result {
    // For each site and time, the outages that begin (1) or end (-1). Each is of one machine, or with None of all.
    let mut edges = vec![BTreeMap::<u64, Vec<(Option<u64>, i64)>>::new(); clusters.len()];
    each_line(path, text, |line| {
        let [start, name, seconds, machines @ ..] = &line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err("an outage is START SITE SECONDS [MACHINE...]".into());
        };
        let site = clusters.iter().position(|cluster| cluster.site.name == *name);
        let site = site.ok_or_else(|| format!("no site is named {:?}", excerpt(name)))?;
        let (start, seconds) = (number(start, "the start")? - zero, number(seconds, "the duration")?);
        milliseconds(seconds, "the duration")?;
        let since_zero =
            |seconds: f64| milliseconds(seconds.max(0.0) / density, "the time since the first job");
        let hint =
            |error| format!("{error}; if these are Unix times, give that of the trace's 0 with --epoch");
        let times = [(since_zero(start).map_err(hint)?, 1), (since_zero(start + seconds)?, -1)];
        let machine = |word: &&str| match word.parse::<u64>() {
            Ok(machine) if machine < clusters[site].machines => Ok(Some(machine)),
            _ => Err(format!(
                "the machines of {name} are 0 to {}, without {:?}",
                clusters[site].machines - 1,
                excerpt(word)
            )),
        };
        for machine in machines.iter().map(machine).chain(machines.is_empty().then_some(Ok(None))) {
            let machine = machine?;
            times
                .into_iter()
                .for_each(|(time, step)| edges[site].entry(time).or_default().push((machine, step)));
        }
        Ok(())
    })?;
    if edges.iter().flat_map(BTreeMap::keys).all(|time| *time == 0) {
        usage!(
            "{} has no outage after the first job's submission at {zero}; if it counts in the trace's seconds, add --epoch 0",
            path.display()
        );
    }
    for (Cluster { site, machines, .. }, edges) in clusters.iter_mut().zip(edges) {
        let mut down = BTreeMap::<Option<u64>, i64>::new();
        for (time, steps) in edges {
            steps.into_iter().for_each(|(machine, step)| *down.entry(machine).or_default() += step);
            down.retain(|_, outages| *outages > 0);
            let up = if down.contains_key(&None) { 0 } else { *machines - down.len() as u64 };
            site.changes.push((time, site.cpus * up / *machines));
        }
    }
    Ok(())
}
