//! Builder methods for a job's description.

use super::{Amount, Axis, Command, Input, JobSpec, Limit, Output, SHELL};
use std::time::Duration;

impl JobSpec {
    /// A job that starts `program` without a shell.
    pub fn program(program: impl Into<String>) -> Self {
        Self {
            command: Command { executable: Some(program.into()), ..Command::default() },
            ..Self::default()
        }
    }

    /// A job that runs the program that each site has configured for this application name.
    pub fn application(name: impl Into<String>) -> Self {
        Self { command: Command { application: Some(name.into()), ..Command::default() }, ..Self::default() }
    }

    /// A job that runs shell code in Bash. A sweep's values are quoted in it.
    pub fn shell(code: impl Into<String>) -> Self {
        let mut spec = Self::program(SHELL).arg("-c").arg(code);
        (spec.command.quote, spec.command.bash) = (true, true);
        spec
    }

    pub fn arg(self, argument: impl Into<String>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<String>>) -> Self {
        self.command.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.labels.name = Some(name.into());
        self
    }

    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.command.env.insert(name.into(), value.into());
        self
    }

    /// Sets the deadline of the job's whole batch, counted from its submission.
    pub fn deadline(mut self, time: Duration) -> Self {
        self.goal.deadline = Some(format!("{}ms", time.as_millis()));
        self
    }

    /// Sets the most that the job's whole batch may cost.
    pub fn budget(mut self, budget: f64) -> Self {
        self.goal.budget = Some(budget);
        self
    }

    /// Whole cores, or a part such as 0.25.
    pub fn cpus(mut self, cpus: impl Into<Amount>) -> Self {
        self.requires.cpus = Some(cpus.into());
        self
    }

    /// Asks for so much of a site's resource, or of a limit of the space.
    pub fn resource(mut self, name: impl Into<String>, amount: impl Into<Amount>) -> Self {
        self.requires.resources.insert(name.into(), amount.into());
        self
    }

    /// Reserves this many bytes of disk, and ends the job if its folder grows larger.
    pub fn disk(mut self, bytes: u64) -> Self {
        self.requires.disk = Some(bytes);
        self.requires.limits.insert(Limit::Disk, bytes);
        self
    }

    /// Reserves this many bytes, and ends the job if it uses more.
    pub fn memory(mut self, bytes: u64) -> Self {
        (self.requires.memory, self.requires.auto_memory) = (Some(bytes), false);
        self.requires.limits.insert(Limit::Memory, bytes);
        self
    }

    pub fn time(mut self, limit: Duration) -> Self {
        self.requires.time_seconds = Some(limit.as_secs_f64());
        self
    }

    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.requires.tags.push(tag.into());
        self
    }

    /// Puts a file into the job's folder. The source is an upload's hash or a URI.
    pub fn input(mut self, name: impl Into<String>, source: impl ToString) -> Self {
        self.files.inputs.push(Input::new(name, source.to_string()));
        self
    }

    /// Brings back the files that match a pattern, and fails the job if none does.
    pub fn output(mut self, pattern: impl Into<String>) -> Self {
        self.files.outputs.push(Output::matching(pattern));
        self
    }

    /// Tries again this many times after the job's own failures.
    pub fn retries(mut self, retries: u32) -> Self {
        self.recovery.retries = Some(retries);
        self
    }

    /// Periodically saves the files that match a pattern, for the next attempt to start from.
    pub fn checkpoint(mut self, pattern: impl Into<String>) -> Self {
        self.recovery.checkpoint.push(pattern.into());
        self
    }

    /// Adds an axis to the sweep. There is one job for each combination of values of all axes.
    pub fn sweep(mut self, axis: Axis) -> Self {
        self.sweep.push(axis);
        self
    }
}
