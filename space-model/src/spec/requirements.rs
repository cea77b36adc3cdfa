//! Checks the amounts that a job asks for.

use super::{Amount, JobSpec, Limit, parallel};
use crate::{Invalid, invalid, limits, text::excerpt};

/// The resources that have options of their own.
const BUILT_IN: [(&str, &str); 8] = [
    ("cpu", "--cpus"),
    ("cpus", "--cpus"),
    ("cores", "--cpus"),
    ("gpu", "--gpus"),
    ("gpus", "--gpus"),
    ("gpu_memory", "--gpu-memory"),
    ("memory", "--memory"),
    ("disk", "--disk"),
];

/// Checks the name of a site's resource or of a space's limit. It must fit into the name of a variable.
pub fn check_resource_name(name: &str) -> Result<(), Invalid> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_-".contains(c);
    if !name.starts_with(|c: char| c.is_ascii_lowercase()) || !name.chars().all(is_allowed) || name.len() > 64
    {
        invalid!(
            "\"{}\" cannot name a resource; use up to 64 of a-z, 0-9, _ and -, starting with a letter",
            excerpt(name)
        );
    } else if let Some((_, option)) = BUILT_IN.iter().find(|(built_in, _)| *built_in == name) {
        invalid!("{name} is built in, and jobs ask for it with {option}");
    }
    Ok(())
}

/// The variable that tells a job what it has of a named resource.
pub fn resource_variable(name: &str) -> String {
    format!("SPACE_RESOURCE_{}", name.to_ascii_uppercase().replace('-', "_"))
}

impl JobSpec {
    /// Whether it asks for anything that a taker of version 0.1.0 cannot book or enforce.
    pub(super) fn has_fine_amounts(&self) -> bool {
        let requires = &self.requires;
        requires.cpus.iter().chain(&requires.gpus).any(|amount| !amount.is_whole())
            || requires.gpu_memory.is_some()
            || requires.auto_memory
            || !requires.resources.is_empty()
            || requires.limits.contains_key(&Limit::Disk)
    }

    pub(super) fn check_amounts(&self) -> Result<(), Invalid> {
        let requires = &self.requires;
        let [cpus, gpus] = [requires.cpus, requires.gpus].map(Option::unwrap_or_default);
        if requires.cpus == Some(Amount::ZERO) || requires.nodes == Some(0) {
            invalid!("a job needs at least one node, and at least 0.001 of a core");
        } else if gpus > Amount::ONE && !gpus.is_whole() {
            invalid!(
                "a part of a GPU lies on one card, so ask for at most 1 or for a whole number, and not for {gpus}"
            );
        } else if requires.gpu_memory == Some(0) || requires.limits.get(&Limit::Disk) == Some(&0) {
            invalid!("a job's disk and GPU memory must be above zero");
        } else if requires.gpu_memory.is_some() && requires.gpus == Some(Amount::ZERO) {
            invalid!("a job without GPUs can have no GPU memory; leave out one of the two");
        } else if parallel::Shape::of(self).is_some() && !cpus.is_whole() {
            invalid!("a parallel job needs whole cores");
        } else if requires.auto_memory && parallel::Shape::of(self).is_some() {
            invalid!("the memory of a parallel job cannot be learned; give its size");
        } else if requires.auto_memory && self.recovery.at_most_once {
            invalid!(
                "a job whose memory is learned may have to run again, which at-most-once forbids; give its size"
            );
        } else if requires.resources.len() > limits::RESOURCES_PER_JOB {
            invalid!("a job asks for at most {} named resources", limits::RESOURCES_PER_JOB);
        } else if let Some((name, _)) = requires.resources.iter().find(|(_, amount)| **amount == Amount::ZERO)
        {
            invalid!("the amount of {} is 0; leave that resource out", excerpt(name));
        }
        requires.resources.keys().try_for_each(|name| check_resource_name(name))
    }
}
