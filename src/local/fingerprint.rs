//! Sums up a command's jobs, so that `--resume` can tell whether they are those of an earlier run, and what differs if not.

use serde::{Deserialize, Serialize};
use space_client::submission::Work;
use space_client::{JobSpec, Limit, Values};
use space_model::spec::GivenPart;
use std::collections::BTreeMap;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

/// The most parts that have a name. The others count among the rest.
const NAMED: usize = 10_000;

/// What a resumed run may change, since a job often fails for lack of it.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    memory: Option<u64>,
    auto_memory: bool,
    /// Only where it is enforced, as after `--disk`.
    disk: Option<u64>,
    time_seconds: Option<f64>,
    retries: Option<u32>,
}

impl Limits {
    fn of(spec: &JobSpec) -> Self {
        Self {
            memory: spec.requires.memory,
            auto_memory: spec.requires.auto_memory,
            disk: spec.requires.limits.get(&Limit::Disk).copied(),
            time_seconds: spec.requires.time_seconds,
            retries: spec.recovery.retries,
        }
    }

    fn set(self, spec: &mut JobSpec) {
        (spec.requires.memory, spec.requires.time_seconds) = (self.memory, self.time_seconds);
        (spec.recovery.retries, spec.requires.auto_memory) = (self.retries, self.auto_memory);
        if spec.requires.limits.remove(&Limit::Disk).is_some() || self.disk.is_some() {
            spec.requires.disk = self.disk;
            spec.requires.limits.extend(self.disk.map(|bytes| (Limit::Disk, bytes)));
        }
        match self.memory {
            Some(bytes) => spec.requires.limits.insert(Limit::Memory, bytes),
            None => spec.requires.limits.remove(&Limit::Memory),
        };
    }

    /// The changes of a retry that gives jobs these limits.
    pub fn changes(self) -> JobSpec {
        let mut changes = JobSpec::default();
        self.set(&mut changes);
        changes
    }

    /// A retry can replace a limit, but not take one away.
    fn can_replace(self, earlier: Self) -> bool {
        let is_set = |limits: Self| {
            [
                limits.memory.is_some() || limits.auto_memory,
                limits.disk.is_some(),
                limits.time_seconds.is_some(),
                limits.retries.is_some(),
            ]
        };
        is_set(self).into_iter().zip(is_set(earlier)).all(|(now, before)| now || !before)
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fingerprint {
    /// A hash of each part, by its name in messages.
    parts: BTreeMap<String, u64>,
    /// A hash of everything but `limits`.
    whole: u64,
    /// A hash of the descriptions without their sweeps, inputs and `limits`.
    options: u64,
    /// By step, if all its jobs have the same. A batch that is no workflow has one step without a name.
    pub limits: BTreeMap<String, Limits>,
}

/// Plain data with text keys, for which writing JSON cannot fail.
fn json(value: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&value).unwrap_or_default()
}

fn hash_cells<'a>(cells: impl IntoIterator<Item = &'a String>) -> [u8; 8] {
    let mut hasher = Xxh3::new();
    cells.into_iter().flat_map(|cell| [cell.as_bytes(), b"\0"]).for_each(|bytes| hasher.update(bytes));
    hasher.digest().to_be_bytes()
}

impl Fingerprint {
    /// `work` is as it was afterwards. It is borrowed mutably so that its sweeps need not be copied.
    pub fn of(work: &mut Work, max_running: Option<u64>) -> Self {
        let mut all = Self::default();
        all.add("", "limit on running jobs", &json(max_running));
        all.add("", "use of --reuse", &json(work.specs().iter().any(|spec| spec.caching.reuse)));
        match work {
            Work::Jobs(specs) => all.add_step("", specs),
            Work::Workflow(workflow) => {
                for step in &mut workflow.steps {
                    let edges = (&step.after, &step.after_each, &step.first_of, &step.inputs, &step.fan);
                    let repeat = step.repeat.as_ref().map(|repeat| format!("{repeat:?}"));
                    all.add(&step.name, "place in the workflow", &json((&step.name, edges, repeat)));
                    all.add_step(&step.name, &mut step.jobs);
                }
            }
        }
        all
    }

    /// Covers only what one job is given.
    pub fn of_job(spec: &JobSpec) -> Self {
        let mut given = Self::default();
        spec.each_given(|part, bytes| given.add("", part, bytes));
        given
    }

    /// What differs from an earlier run whose fingerprint covers only its first jobs, leaving aside the sweep.
    pub fn differences_from_stream(&self, earlier: &Self) -> Vec<String> {
        let common = |all: &Self, other: &Self| {
            let is_common = |name: &String| name != "the sweep" && other.parts.contains_key(name);
            let parts = all.parts.clone().into_iter().filter(|(name, _)| is_common(name)).collect();
            Self { parts, whole: all.options, ..all.clone() }
        };
        common(self, earlier).differences(&common(earlier, self))
    }

    fn add(&mut self, step: &str, part: impl std::fmt::Display, bytes: &[u8]) {
        self.whole = xxh3_64_with_seed(bytes, self.whole);
        if self.parts.len() < NAMED {
            let name =
                if step.is_empty() { format!("the {part}") } else { format!("the {part} of step {step}") };
            let hash = self.parts.entry(name).or_default();
            *hash = xxh3_64_with_seed(bytes, *hash);
        }
    }

    fn add_step(&mut self, step: &str, specs: &mut [JobSpec]) {
        let common =
            specs.first().map(Limits::of).filter(|first| specs.iter().all(|spec| Limits::of(spec) == *first));
        self.limits.extend(common.map(|limits| (step.into(), limits)));
        for spec in specs {
            spec.each_given(|part, bytes| self.add(step, part, bytes));
            let sweep = std::mem::take(&mut spec.sweep);
            let mut rest = spec.clone();
            common.iter().for_each(|_| Limits::default().set(&mut rest));
            self.whole = xxh3_64_with_seed(&json((&rest, sweep.len())), self.whole);
            rest.files.inputs.clear();
            self.options = xxh3_64_with_seed(&json(rest), self.options);
            for axis in &sweep {
                let Values::List(cells) = &axis.values else {
                    self.add(step, "sweep", &json(axis));
                    continue;
                };
                // Hidden columns hold the contents of files.
                let is_visible = |(_, name): &(&String, &String)| !name.starts_with('#');
                let visible = cells.iter().zip(axis.names.iter().cycle()).filter(is_visible);
                self.add(step, "sweep", &hash_cells(axis.names.iter().chain(visible.map(|(cell, _)| cell))));
                let has_files = axis.names.iter().any(|name| name.starts_with('#'));
                for row in cells.chunks(axis.names.len().max(1)).filter(|_| has_files) {
                    let part = match axis.names[..] {
                        [_, ref file] if file.starts_with("#file") => GivenPart::Input(&row[0]).to_string(),
                        _ => format!("input for {}", space_model::text::excerpt(&row[0])),
                    };
                    self.add(step, part, &hash_cells(row));
                }
            }
            spec.sweep = sweep;
        }
    }

    /// What keeps these jobs from going on with an earlier run.
    pub fn differences(&self, earlier: &Self) -> Vec<String> {
        let changed =
            self.parts.iter().filter(|(name, hash)| earlier.parts.get(*name).is_some_and(|old| old != *hash));
        let mut names: Vec<_> = changed.map(|(name, _)| name.clone()).collect();
        let only = |one: &Self, other: &Self| {
            one.parts.keys().find(|name| !other.parts.contains_key(*name)).cloned()
        };
        names.extend(only(self, earlier).map(|name| format!("{name}, which is new")));
        names.extend(only(earlier, self).map(|name| format!("{name}, which is gone")));
        let is_lifted =
            |(step, old): (&String, &Limits)| self.limits.get(step).is_some_and(|new| !new.can_replace(*old));
        if earlier.limits.iter().any(is_lifted) {
            names.push(
                "a memory size, disk size, time limit or number of retries, which can be changed but not left out"
                    .into(),
            );
        } else if names.is_empty() && self.whole != earlier.whole {
            names.push("an option or input of the jobs".into());
        }
        names
    }
}
