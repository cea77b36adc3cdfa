//! The description of one job, or of a sweep of jobs.

mod amend;
mod amount;
mod amounts;
mod binding;
mod booking;
mod builder;
mod caching;
mod calls;
mod effort;
mod features;
mod files;
mod flat;
mod folders;
mod goal;
mod needs;
mod offer;

mod parallel;
mod placeholders;
mod recovery;
mod requirements;
mod sensors;
mod shell;
mod software;
mod speedup;
#[doc(hidden)]
pub mod startup;
mod sweep;
mod tuning;
#[doc(hidden)]
pub mod undo;

pub use amount::Amount;
#[doc(hidden)]
pub use amounts::{Amounts, Resource, WHOLE_GPU};
pub use caching::{GivenPart, INDEX_VARIABLES};
pub use calls::{ANSWER, ANSWER_DATA, SHARED_INPUTS};
#[doc(hidden)]
pub use effort::effort_of;
pub use features::Feature;
pub use files::{
    Creation, FileSystem, Input, Output, Source, Tree, TreeEntry, on_file_system, scheme, split_file_system,
};
pub use folders::{SharedFolders, check_shared_folders};
pub use goal::{Goal, MAX_MONEY};
pub use needs::{NamedAmounts, Needs, UnmetRequirement, canonical_arch, runs_on};
pub use offer::{ExpectedStart, Link, Offer, Queue, Resources, SiteStore};

pub use parallel::{Layout, Parallel};
pub use placeholders::{Bindings, braced, mentions, shell_quote};
pub use recovery::{Action, Rule, parse_exit_codes};
pub use requirements::{check_resource_name, resource_variable};
pub use sensors::{
    BUILT_IN_SENSORS, Readings, TakerExpression, check_sensor_name, describe_readings, format_reading,
};
#[doc(hidden)]
pub use software::{ENVIRONMENT_FILES, IMAGE_ARCHIVE, ImageReference, Runtime, SIF_IMAGE, Software};
#[doc(hidden)]
pub use speedup::amdahl;
pub(crate) use sweep::check_values;
pub use sweep::{Axis, Range, Values, locate};
#[doc(hidden)]
pub use tuning::{Tuned, Tuning};

use crate::{Invalid, invalid, limits, text::excerpt, units};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const SHELL: &str = "/bin/sh";

/// The text shown in place of a variable's value that the caller may not read.
pub const HIDDEN: &str = "(hidden)";

/// The applications that every taker knows unless its site says otherwise, and their programs.
pub const DEFAULT_APPLICATIONS: [(&str, &str); 2] = [("Date", "date"), ("Sleep", "sleep")];

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

flat::job_spec! {
    /// What people know a job by.
    labels: Labels {
        name: Option<String>,
        description: Option<String>,
        annotations: Vec<String>,
        projects: Vec<String>,
    }

    /// What a job runs, and in which environment.
    command: Command {
        /// A name that each site maps to a program. If an executable is given too, this is only a label.
        application: Option<String>,
        application_version: Option<String>,
        executable: Option<String>,
        /// The executable to use on each architecture.
        executables: BTreeMap<String, String>,
        arguments: Vec<String>,
        /// The arguments are shell code, so sweep values in them are quoted. In `sh -c CODE ARG…`, this applies only to CODE.
        quote: bool,
        /// Run Bash instead of the executable, if the taker has Bash.
        bash: bool,
        /// Shell lines that run before the program, which inherits the variables that they export.
        setup: Vec<String>,
        env: BTreeMap<String, String>,
        /// Virtualenvs and conda environments to activate before `setup`, in this order.
        activate: Vec<String>,
        /// Files for the three standard streams.
        stdin: Option<String>,
        stdout: Option<String>,
        stderr: Option<String>,
        /// The working directory: a folder that the taker can see, or a path below the job's own new folder.
        cwd: Option<String>,
        /// Makes the job a call: the program is a worker, which the taker keeps running and sends this text.
        call: Option<String>,
        /// The container image to run in: a reference with its digest, or the input `.image.sif` or `.image.tar`.
        image: Option<String>,
        /// The file that describes the environment to run in, such as `requirements.txt`. It is an input in `.environment/`.
        environment: Option<String>,
        /// Makes the job a call of the service that `application` names, with `NAME=VALUE` as its arguments. This is the
        /// service's signature, or empty to have it looked up.
        service: Option<String>,
    }

    /// What a job needs of a taker, and the limits that it runs under.
    requires: Requirements {
        /// Cores on each node; one by default.
        cpus: Option<Amount>,
        /// Bytes of memory to reserve.
        memory: Option<u64>,
        /// Bytes of disk to reserve.
        disk: Option<u64>,
        /// Whole GPUs, or a part of one.
        gpus: Option<Amount>,
        nodes: Option<u32>,
        /// The job is ended after this long.
        time_seconds: Option<f64>,
        /// The taker runs no other job at the same time.
        exclusive: bool,
        arch: Option<String>,
        os: Option<String>,
        /// The taker must have all of these tags.
        tags: Vec<String>,
        /// The taker must have one of these names.
        sites: Vec<String>,
        /// The taker must run on one of these hosts, and on none that is written `!NAME`.
        hosts: Vec<String>,
        /// Paths and fingerprints of folders. The taker must prove that it sees these same folders, and not copies.
        shared_folders: BTreeMap<String, String>,
        /// URI schemes that the taker must support. This is needed for schemes that occur only in a sweep's values.
        schemes: Vec<String>,
        parallel: Option<Parallel>,
        limits: BTreeMap<Limit, u64>,
        /// Bytes to reserve on one GPU, or the least that each whole GPU must have.
        gpu_memory: Option<u64>,
        /// Amounts of what a site lists under `[resources]`, or of the space's limits.
        resources: BTreeMap<String, Amount>,
        /// The server learns the memory from the batch's other jobs, and a job that needs more runs again.
        auto_memory: bool,
    }

    /// What is staged into and out of a job's folder.
    files: Files {
        /// A list of inputs. An object that maps names to sources is also accepted.
        inputs: Vec<Input> => "files::inputs",
        /// An entry may also be a plain pattern. If no output is to be returned with the result, all files that the job created are.
        outputs: Vec<Output> => "files::outputs",
        file_systems: BTreeMap<String, FileSystem>,
    }

    /// What happens when an attempt fails or takes too long.
    recovery: Recovery {
        /// Further tries after the job's own failures.
        retries: Option<u32>,
        /// Retry only these exit codes, and exceeded time or memory limits. A signal counts as 128 plus its number.
        retry_on: Vec<i32>,
        /// The pause before the first retry; a second by default.
        retry_delay_seconds: Option<f64>,
        /// Each pause is this many times the one before; 2 by default.
        retry_backoff: Option<f64>,
        /// If a try exceeds its time or memory limit, that limit is multiplied by this for the next try; 2 by default.
        retry_growth: Option<f64>,
        /// Further tries after failures to start or stage the job; 3 by default.
        site_retries: Option<u32>,
        /// Further tries after lost takers; 5 by default.
        lost_retries: Option<u32>,
        /// Never hand the job out again once it may have started.
        at_most_once: bool,
        /// Attempts to run at once, on different takers. The first success wins.
        replicas: Option<u32>,
        /// Start a duplicate on an idle taker once the job has taken twice as long as the batch's other jobs.
        duplicate_stragglers: bool,
        /// Globs for the restart files that the next attempt starts from.
        checkpoint: Vec<String>,
        /// How often checkpoints are saved; every ten minutes by default.
        checkpoint_seconds: Option<f64>,
        /// The first rule that matches how an attempt ended decides what happens next.
        rules: Vec<Rule>,
        /// Shell code that takes back what a failed attempt has done. The job is not tried again before that has succeeded.
        undo: Option<String>,
    }

    /// Whether an earlier job's result can stand in for this one's. Only the server reads these.
    caching: Caching {
        /// If a job of the same owner in an earlier batch was given the same and has succeeded, take its result and do not run.
        reuse: bool,
        /// No script among the job's uploaded inputs names `SPACE_JOB_INDEX`. Without this, the index of a job with such
        /// inputs must be the same too.
        ignores_index: bool,
        /// Any text that must be the same too, such as a digest of what the job inherits from its taker. If it names
        /// `SPACE_JOB_INDEX`, so must the index.
        reuse_scope: Option<String>,
    }

    /// What guides the order of jobs and the choice of a taker. Only the server reads these.
    hints: Hints {
        /// How much work the job is: an expression of its sweep's values and `input_bytes`, which is the default.
        effort: Option<String>,
        /// An expression on a taker's sensors. Of the takers that have room, the one for which it is highest gets the job.
        rank: Option<String>,
        /// Such an expression that must hold for the taker.
        require: Option<String>,
    }
}

/// A resource limit of a job. Sizes are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Limit {
    FileSize,
    CoreDump,
    DataSegment,
    LockedMemory,
    Memory,
    OpenFiles,
    Stack,
    CpuSeconds,
    Processes,
    VirtualMemory,
    Threads,
    /// The size of the job's own folder and its `TMPDIR` together.
    Disk,
}

impl JobSpec {
    #[doc(hidden)]
    pub fn has_program(&self) -> bool {
        self.command.executable.is_some()
            || self.command.application.is_some()
            || !self.command.executables.is_empty()
    }

    /// Rejects a description that no taker could run.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Invalid> {
        if !self.has_program() && self.files.inputs.is_empty() && self.files.outputs.is_empty() {
            invalid!("the job has nothing to run and nothing to stage; give it a program");
        }
        self.check_fields()?;
        self.check_effort_values()
    }

    fn check_fields(&self) -> Result<(), Invalid> {
        if self.command.executable.as_deref() == Some("") {
            invalid!("the program's name is empty");
        }
        self.check_amounts()?;
        if self
            .requires
            .time_seconds
            .is_some_and(|seconds| !(seconds > 0.0 && seconds <= units::LONGEST.as_secs_f64()))
        {
            invalid!("a time limit must be above zero and below 100 years");
        }
        if let Some(name) = self.command.env.keys().find(|name| name.is_empty() || name.contains(['=', '\0']))
        {
            invalid!("{:?} cannot be the name of a variable", excerpt(name));
        }
        if let Some(text) = self.texts().find(|text| text.contains('\0')) {
            invalid!("{:?} holds a NUL character, which no program can be given", excerpt(text));
        }
        parallel::Shape::of(self).map(parallel::Shape::check).transpose()?;
        self.check_call()?;
        self.check_service_call()?;
        self.check_software()?;
        self.check_folders()?;
        self.check_files()?;
        self.check_recovery()?;
        self.check_caching()?;
        self.check_goal()?;
        self.check_sweep()?;
        self.check_effort()?;
        self.check_taker_expressions()?;
        self.check_undo()?;
        self.check_shell_code()
    }

    /// The approximate size of this description in a message, in bytes.
    #[doc(hidden)]
    pub fn weight(&self) -> usize {
        let labels = self
            .labels
            .description
            .iter()
            .chain(&self.labels.annotations)
            .chain(&self.labels.projects)
            .chain(&self.caching.reuse_scope)
            .chain(&self.hints.effort)
            .chain(&self.hints.rank)
            .chain(&self.hints.require)
            .chain(&self.command.image)
            .chain(&self.command.service)
            .chain(&self.command.environment)
            .chain(self.requires.resources.keys())
            .map(String::as_str);
        let folders = self.requires.shared_folders.iter().flat_map(|(path, fingerprint)| [path, fingerprint]);
        let labels = labels.chain(folders.chain(&self.command.activate).map(String::as_str));
        let texts = self.texts().chain(labels).map(|text| text.len() + 8);
        64 + 4 * self.recovery.retry_on.len()
            + texts.chain(self.recovery.rules.iter().map(Rule::weight)).sum::<usize>()
    }

    /// The size of the texts that [`Self::weight`] leaves out. Pages are cut by weight, and an upload resumes or repeats
    /// only with the same cuts, so the weight cannot include them.
    fn unweighed_bytes(&self) -> usize {
        let (command, requires, files) = (&self.command, &self.requires, &self.files);
        let single = [&command.application, &command.application_version, &requires.arch, &requires.os];
        let lists = [&requires.tags, &requires.sites, &requires.hosts, &requires.schemes];
        let texts = single
            .into_iter()
            .flatten()
            .chain(lists.into_iter().flatten())
            .chain(command.env.keys())
            .chain(command.executables.keys())
            .chain(requires.parallel.iter().map(|parallel| &parallel.variation))
            .chain(files.file_systems.keys())
            .chain(files.file_systems.values().filter_map(|system| system.mount_point.as_ref()))
            .chain(files.inputs.iter().flat_map(|input| input.replace.keys()));
        texts.map(|text| text.len() + 3).chain(self.alternatives().map(Self::unweighed_bytes)).sum()
    }

    /// The size that counts against the limit on one description.
    fn full_size(&self) -> usize {
        self.weight() + self.unweighed_bytes()
    }

    /// Refuses a description that is too large to be submitted.
    #[doc(hidden)]
    pub fn check_spec_size(&self) -> Result<(), Invalid> {
        self.check_size_within(limits::SPEC_BYTES)
    }

    pub(crate) fn check_size_within(&self, limit: usize) -> Result<(), Invalid> {
        if self.full_size() > limit {
            invalid!(
                "a job's description passes the limit of {limit} bytes; pass large data as a file, and many files as a folder"
            );
        }
        Ok(())
    }

    /// The program and its arguments, for a taker that knows only the default applications.
    #[doc(hidden)]
    pub fn default_command(&self) -> Option<Vec<String>> {
        let application =
            DEFAULT_APPLICATIONS.iter().find(|(name, _)| Some(*name) == self.command.application.as_deref());
        let program = self.command.executable.as_deref().or(application.map(|(_, program)| *program))?;
        Some(std::iter::once(program.to_owned()).chain(self.command.arguments.iter().cloned()).collect())
    }

    fn check_sweep(&self) -> Result<(), Invalid> {
        if self.sweep.len() > limits::AXES {
            invalid!("a sweep has at most {} sources", limits::AXES);
        }
        let mut names = std::collections::HashSet::new();
        for axis in &self.sweep {
            axis.check()?;
            if let Some(name) = axis.names.iter().find(|name| !names.insert(name.to_lowercase())) {
                invalid!("two of the sweep's values are named {{{}}}; rename one", excerpt(name));
            }
        }
        if self.count() > limits::JOBS_PER_BATCH {
            let sizes: Vec<String> = self.sweep.iter().map(|axis| axis.len().to_string()).collect();
            invalid!(
                "the sweep makes {} jobs and the limit for a batch is {}; split it",
                sizes.join(" × "),
                limits::JOBS_PER_BATCH
            );
        }
        Ok(())
    }

    /// The number of jobs described.
    pub fn count(&self) -> u64 {
        self.sweep.iter().fold(1, |count, axis| count.saturating_mul(axis.len()))
    }
}
