//! Reads which nodes serve a queue, from `pbsnodes -a`, `qstat -Qf` and `qstat -Bf`.

use crate::batch::scheduler::text::{read_clock, value};
use space_model::spec::Resources;
use std::collections::BTreeSet;

const AVAILABLE: &str = "resources_available.";

/// The settings in a block whose keys have the prefix `start`, with that prefix removed.
fn settings<'a>(block: &'a str, start: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    block.lines().filter_map(move |line| line.trim().strip_prefix(start)?.split_once(" = "))
}

fn nodes(printed: &str) -> impl Iterator<Item = &str> {
    let is_node =
        |block: &&str| !["Queue: ", "Server: "].iter().any(|start| block.trim_start().starts_with(start));
    printed.split("\n\n").filter(is_node)
}

fn resources(node: &str) -> Option<Resources> {
    let count = |keys: [&str; 2]| keys.into_iter().find_map(|key| value(node, key)?.parse().ok());
    let in_status = || value(node, "status")?.split(',').find_map(|part| part.strip_prefix("physmem="));
    let memory = value(node, "resources_available.mem").or_else(in_status);
    let memory = memory.and_then(|size| space_model::units::parse_size(size).ok()).unwrap_or(0);
    let (cpus, gpus) =
        (count(["resources_available.ncpus", "np"])?, count(["resources_available.ngpus", "gpus"]));
    // Memory is asked for in whole megabytes.
    Some(Resources { cpus, memory: memory >> 20 << 20, gpus: gpus.unwrap_or(0) })
}

/// A queue's name and its settings. Without a name it is the server's default.
fn queue<'a>(printed: &'a str, name: Option<&'a str>) -> (Option<&'a str>, &'a str) {
    let name = name.and_then(|name| name.split('@').next()).or_else(|| value(printed, "default_queue"));
    (
        name,
        printed
            .split("\n\n")
            .find(|block| name.is_some() && value(block, "Queue:") == name)
            .unwrap_or_default(),
    )
}

/// The queue's time limit, or else the server's.
pub fn longest(printed: &str, name: Option<&str>) -> Option<u64> {
    let server = printed.split_once("Server: ").map_or("", |(_, server)| server);
    [queue(printed, name).1, server]
        .into_iter()
        .find_map(|block| read_clock(value(block, "resources_max.walltime")?))
}

/// The resources of a queue's nodes. These are the nodes assigned to the queue or, if there are none, those assigned to no queue.
/// They must also have the properties that the queue requests by default. A routing queue may use any node.
pub fn of_queue(printed: &str, name: Option<&str>) -> Vec<Resources> {
    let (name, queue) = queue(printed, name);
    let has_own = nodes(printed).any(|node| name.is_some() && value(node, "queue") == name);
    let has = |node: &str, key: &str, word: &str| {
        value(node, key).is_some_and(|list| list.split(',').any(|entry| entry == word))
    };
    let is_word = |text: &&str| !text.starts_with(|c: char| c.is_ascii_digit()) && *text != "False";
    let serves = |node: &&str| {
        value(node, "queue") == name.filter(|_| has_own)
            && settings(queue, "default_chunk.")
                .filter(|(_, wanted)| is_word(wanted))
                .all(|(key, wanted)| has(node, &format!("{AVAILABLE}{key}"), wanted))
            && value(queue, "resources_default.neednodes")
                .filter(is_word)
                .is_none_or(|wanted| has(node, "properties", wanted))
    };
    let routes = value(queue, "route_destinations").is_some();
    nodes(printed).filter(|node| routes || serves(node)).filter_map(resources).collect()
}

/// The names of the resources that belong to a node, and not to a whole job.
pub fn resource_names(printed: &str) -> BTreeSet<String> {
    nodes(printed).flat_map(|node| settings(node, AVAILABLE)).map(|(name, _)| name.to_lowercase()).collect()
}
