//! Names the folders for a workflow's results: `STEP` for a single job, and `STEP/N` for the Nth job of a sweep.

use super::body::wait;
use super::stale;
use crate::failure::Result;
use space_client::{Client, Id, JobInfo};
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

#[derive(Clone)]
struct Step {
    /// The indexes of its jobs in the batch. None until the step has fanned out, and if it has no jobs.
    jobs: Option<RangeInclusive<u64>>,
    sweeps: bool,
}

impl Step {
    /// The index of the job with this number in the step.
    fn index(&self, number: u64) -> Option<u64> {
        let jobs = self.jobs.as_ref()?;
        jobs.start().checked_add(number.checked_sub(1)?).filter(|index| jobs.contains(index))
    }
}

#[derive(Clone)]
pub struct StepFolders {
    batch: u64,
    steps: HashMap<String, Step>,
}

impl StepFolders {
    /// The steps are read from the server when they are first needed.
    pub fn new(batch: u64) -> Self {
        Self { batch, steps: HashMap::new() }
    }

    pub async fn read(&mut self, client: &Client) -> Result {
        for step in client.steps(self.batch).await?.steps {
            let jobs = match step.id.filter(|_| !step.fans_out).map(|id| id.parse()).transpose()? {
                Some(Id::Range(_, jobs)) => Some(jobs),
                Some(Id::Job(_, index)) => Some(index..=index),
                _ => None,
            };
            self.steps.insert(step.name, Step { jobs, sweeps: step.sweeps || step.fans_out });
        }
        Ok(())
    }

    /// None for the job that stands for a step until it fans out, which has no output. This blocks.
    pub fn folder_of(&mut self, client: &Client, job: &JobInfo) -> Result<Option<String>> {
        let Some(name) = &job.step else { return Ok(None) };
        let find = |steps: &HashMap<String, Step>| {
            let step = steps.get(name)?;
            let first = step.jobs.as_ref().filter(|jobs| jobs.contains(&job.index))?.start();
            Some(if step.sweeps { format!("{name}/{}", job.index - first + 1) } else { name.clone() })
        };
        if find(&self.steps).is_none() {
            wait(self.read(client))?;
        }
        Ok(find(&self.steps))
    }

    pub fn has_step(&self, folder: &Path) -> bool {
        folder.file_name().and_then(|name| name.to_str()).is_some_and(|name| self.steps.contains_key(name))
    }

    /// The results in the steps' folders that belong to no job, or to one whose index fails `is_current`.
    pub fn stale(&self, root: &Path, is_current: impl Fn(u64) -> bool) -> Vec<PathBuf> {
        let mut found = Vec::new();
        for folder in stale::entries(root) {
            let Some(step) = folder.file_name().and_then(|name| self.steps.get(name.to_str()?)) else {
                continue;
            };
            let is_current = |number| step.index(number).is_some_and(&is_current);
            let is_ours = stale::is_marked_step(&folder);
            if !step.sweeps && is_current(1) {
                continue;
            } else if !step.sweeps && is_ours {
                found.extend(stale::has_entries(&folder).then_some(folder));
                continue;
            } else if !is_ours {
                found.extend(stale::streams_in(&folder));
            }
            // Its own streams show that the step was a single job before.
            let was_single = is_ours && stale::has_streams(&folder);
            found.extend(stale::entries(&folder).filter(|entry| match stale::number_of(entry) {
                Some(number) if entry.is_dir() => {
                    !is_current(number) && stale::holds_step_results(&folder, entry)
                }
                _ => was_single,
            }));
        }
        found.sort();
        found
    }
}
