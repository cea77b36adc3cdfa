//! Applies changes to a job's description, for a rerun, a rule's alternative, or a restart from a checkpoint.

use super::{Creation, JobSpec, Limit};
use crate::{Invalid, invalid, limits};
use std::collections::HashSet;

impl JobSpec {
    /// Copies every field that `changes` sets. A new program replaces the arguments too, and a list replaces the old list. Inputs
    /// are appended, so call [`Self::drop_replaced_inputs`] once the placeholders in their names are filled.
    #[doc(hidden)]
    pub fn amend(&mut self, changes: &Self) {
        let with = changes.clone();
        if with.has_program() {
            (self.command.application, self.command.application_version) =
                (with.command.application, with.command.application_version);
            (self.command.executable, self.command.executables) =
                (with.command.executable, with.command.executables);
            (self.command.arguments, self.command.quote, self.command.bash) =
                (with.command.arguments, with.command.quote, with.command.bash);
            // The new program is no worker, unless the changes have a call for it.
            (self.command.call, self.command.service) = (None, with.command.service);
        }
        if changes.software().is_some() {
            self.clear_software();
        }
        if with.requires.auto_memory {
            self.requires.memory = None;
            self.requires.limits.remove(&Limit::Memory);
        }
        self.requires.auto_memory &= with.requires.memory.is_none();
        macro_rules! replace {
            ($($group:ident { $($field:ident)* })*) => {$($(
                if !super::is_default(&with.$group.$field) {
                    self.$group.$field = with.$group.$field;
                }
            )*)*};
        }
        replace! {
            labels { name description annotations projects }
            command { setup activate stdin stdout stderr cwd call image environment }
            requires { cpus memory auto_memory disk gpus gpu_memory nodes time_seconds exclusive arch os tags sites hosts parallel }
            files { outputs }
            caching { reuse reuse_scope }
            hints { effort rank require }
            recovery {
                retries retry_on retry_delay_seconds retry_backoff retry_growth site_retries lost_retries
                at_most_once replicas duplicate_stragglers checkpoint checkpoint_seconds rules undo
            }
        }
        self.requires
            .limits
            .entry(Limit::Memory)
            .and_modify(|limit| *limit = changes.requires.memory.unwrap_or(*limit));
        self.requires.limits.extend(with.requires.limits);
        self.requires.resources.extend(with.requires.resources);
        self.command.env.extend(with.command.env);
        self.files.file_systems.extend(with.files.file_systems);
        self.requires.shared_folders.extend(with.requires.shared_folders);
        self.requires.schemes.extend(with.requires.schemes);
        self.caching.ignores_index &= with.files.inputs.is_empty() || with.caching.ignores_index;
        self.files.inputs.extend(with.files.inputs);
    }

    /// Checks a description that will be passed to [`Self::amend`] as the changes.
    #[doc(hidden)]
    pub fn check_changes(&self) -> Result<(), Invalid> {
        if !self.sweep.is_empty() {
            invalid!("a change to jobs has no sweep of its own; it can use their values");
        } else if !self.has_program() && !self.command.arguments.is_empty() {
            invalid!("new arguments need their program; give the whole command");
        } else if self.goal().is_some() {
            invalid!("a deadline or budget holds for a whole batch; change it with `space goal`");
        } else if self.full_size() > limits::SPEC_BYTES {
            invalid!("a change to jobs passes the limit of {} bytes", limits::SPEC_BYTES);
        }
        self.check_fields()
    }

    /// Removes each input that a later one overwrites.
    #[doc(hidden)]
    pub fn drop_replaced_inputs(&mut self) {
        let mut overwritten = HashSet::new();
        let mut stay: Vec<bool> = (self.files.inputs.iter().rev())
            .map(|input| match input.creation {
                Creation::Overwrite => overwritten.insert(input.place()),
                _ => !overwritten.contains(&input.place()),
            })
            .collect();
        self.files.inputs.retain(|_| stay.pop().unwrap_or(true));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_replace_what_they_name_and_leave_the_rest() {
        let mut spec =
            JobSpec::program("./x").arg("a").memory(1).tag("t").input("x", "old").input("y", "kept");
        let mut changes = JobSpec::default().input("./x", "new");
        changes.requires.memory = Some(2);
        spec.amend(&changes);
        spec.drop_replaced_inputs();
        let expected =
            JobSpec::program("./x").arg("a").memory(2).tag("t").input("y", "kept").input("./x", "new");
        assert_eq!(spec, expected);
        spec.amend(&JobSpec::application("Date"));
        assert_eq!((spec.default_command(), spec.requires.tags.len()), (Some(vec!["date".into()]), 1));
    }
}
