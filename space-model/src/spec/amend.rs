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
            (self.application, self.application_version) = (with.application, with.application_version);
            (self.executable, self.executables) = (with.executable, with.executables);
            (self.arguments, self.quote, self.bash) = (with.arguments, with.quote, with.bash);
        }
        macro_rules! replace {
            ($($field:ident)*) => {$(
                if !super::is_default(&with.$field) {
                    self.$field = with.$field;
                }
            )*};
        }
        replace! {
            name description annotations projects setup activate stdin stdout stderr cwd
            cpus memory disk gpus nodes time_seconds exclusive arch os tags sites hosts parallel outputs
            retries retry_on retry_delay_seconds retry_backoff retry_growth site_retries lost_retries
            at_most_once replicas duplicate_stragglers checkpoint checkpoint_seconds rules
        }
        self.limits.entry(Limit::Memory).and_modify(|limit| *limit = changes.memory.unwrap_or(*limit));
        self.limits.extend(with.limits);
        self.env.extend(with.env);
        self.file_systems.extend(with.file_systems);
        self.shared_folders.extend(with.shared_folders);
        self.schemes.extend(with.schemes);
        self.inputs.extend(with.inputs);
    }

    /// Checks a description that will be passed to [`Self::amend`] as the changes.
    #[doc(hidden)]
    pub fn check_changes(&self) -> Result<(), Invalid> {
        if !self.sweep.is_empty() {
            invalid!("a change to jobs has no sweep of its own; it can use their values");
        } else if !self.has_program() && !self.arguments.is_empty() {
            invalid!("new arguments need their program; give the whole command");
        } else if self.goal().is_some() {
            invalid!("a deadline or budget holds for a whole batch; change it with `space goal`");
        } else if self.weight() > limits::SPEC_BYTES {
            invalid!("a change to jobs passes the limit of {} bytes", limits::SPEC_BYTES);
        }
        self.check_fields()
    }

    /// Removes each input that a later one overwrites.
    #[doc(hidden)]
    pub fn drop_replaced_inputs(&mut self) {
        let mut overwritten = HashSet::new();
        let mut stay: Vec<bool> = (self.inputs.iter().rev())
            .map(|input| match input.creation {
                Creation::Overwrite => overwritten.insert(input.place()),
                _ => !overwritten.contains(&input.place()),
            })
            .collect();
        self.inputs.retain(|_| stay.pop().unwrap_or(true));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_replace_what_they_name_and_leave_the_rest() {
        let mut spec =
            JobSpec::program("./x").arg("a").memory(1).tag("t").input("x", "old").input("y", "kept");
        spec.amend(&JobSpec { memory: Some(2), ..JobSpec::default() }.input("./x", "new"));
        spec.drop_replaced_inputs();
        let expected =
            JobSpec::program("./x").arg("a").memory(2).tag("t").input("y", "kept").input("./x", "new");
        assert_eq!(spec, expected);
        spec.amend(&JobSpec::application("Date"));
        assert_eq!((spec.default_command(), spec.tags.len()), (Some(vec!["date".into()]), 1));
    }
}
