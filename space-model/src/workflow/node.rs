//! A step in the form that is uploaded and stored. Repeats are unrolled, and the jobs are in the batch's pages.

use super::{Edge, Fan, Flow, OutputSelector};
use crate::id::{check_inside, check_name};
use crate::spec::{Bindings, Values, is_default};
use crate::{Invalid, invalid, limits, text::excerpt, units};
use serde::{Deserialize, Serialize};

/// A compiled workflow step. The batch's jobs belong to its steps in order: each step has the next `jobs` of them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Node {
    pub name: String,
    /// The number of jobs. A step with `fan` has one, in which the server lists the values. A step with `first_of` has none.
    pub jobs: u64,
    /// The step is a sweep, so its outputs are passed on in one folder for each job, even if there is only one job.
    #[serde(skip_serializing_if = "is_default")]
    pub sweeps: bool,
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    #[serde(skip_serializing_if = "is_default")]
    pub after: Vec<Edge>,
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    #[serde(skip_serializing_if = "is_default")]
    pub after_each: Vec<Edge>,
    /// The step takes the result of the first of these edges to be satisfied. The other options are then stopped.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    #[serde(skip_serializing_if = "is_default")]
    pub first_of: Vec<Edge>,
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Vec<Flow>,
    #[serde(skip_serializing_if = "is_default")]
    pub fan: Option<Box<Fan>>,
    /// A job fails if it ends without this exception. This is used for the last round of a repeat.
    #[serde(skip_serializing_if = "is_default")]
    pub must_raise: Option<String>,
    /// The key under which the server learns the step's run times.
    #[serde(skip_serializing_if = "is_default")]
    pub task: String,
    #[serde(skip_serializing_if = "is_default")]
    pub estimate_seconds: Option<f64>,
    /// The step's time limit, which serves as its estimated run time until one is known.
    #[serde(skip_serializing_if = "is_default")]
    pub time_seconds: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub keep: Keep,
}

/// Where the files that a step's jobs make are stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub enum Keep {
    /// They are on the server before the job is DONE.
    #[default]
    Server,
    /// They stay at the site that made them until they are needed elsewhere, and are made again if they are lost.
    Site,
}

impl std::str::FromStr for Keep {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match &*text.trim().to_ascii_lowercase() {
            "server" => Ok(Self::Server),
            "site" => Ok(Self::Site),
            _ => invalid!(
                "outputs are kept at the \"site\" or on the \"server\", and not \"{}\"",
                excerpt(text)
            ),
        }
    }
}

/// A step's name without a suffix in brackets, so `fit[3]` gives `fit`.
pub fn stem(name: &str) -> &str {
    name.split_once('[').map_or(name, |(stem, _)| stem)
}

impl Node {
    pub fn edges(&self) -> impl Iterator<Item = &Edge> {
        self.after.iter().chain(&self.after_each).chain(&self.first_of)
    }

    pub fn weight(&self) -> usize {
        let edges = self.edges().map(|edge| 4 + edge.from.len() + edge.when.exception().map_or(0, str::len));
        let flows = self.inputs.iter().map(|flow| 24 + flow.step.len() + flow.path.len() + flow.name.len());
        let fan = self.fan.iter().map(|fan| fan.step.len() + fan.path.len() + fan.job.size_with_values());
        48 + self.name.len() + self.task.len() + edges.chain(flows).chain(fan).sum::<usize>()
    }

    /// Makes the checks that do not depend on other steps.
    pub fn check(&self) -> Result<(), Invalid> {
        check_name("step's name", &self.name)?;
        if self.name.contains([':', '/', '=', '{', '}']) || self.name.starts_with('.') {
            invalid!("the step's name {:?} must not hold : / = {{ or }}, nor start with a dot", self.name);
        }
        self.check_parts().map_err(|error| error.within(format_args!("step {}", self.name)))
    }

    fn check_parts(&self) -> Result<(), Invalid> {
        let waits = !self.after.is_empty() || !self.after_each.is_empty() || !self.inputs.is_empty();
        let mut times = self.estimate_seconds.iter().chain(&self.time_seconds);
        if !self.first_of.is_empty() && (self.jobs > 0 || waits || self.fan.is_some()) {
            invalid!("with first-of it only stands for another step, so it has no command, inputs or edges");
        } else if self.first_of.len() > limits::ROUNDS {
            invalid!("it is the first of at most {} steps", limits::ROUNDS);
        } else if self.inputs.len() > limits::FILES_PER_JOB {
            invalid!("it takes at most {} inputs from other steps", limits::FILES_PER_JOB);
        } else if times.any(|seconds| !(0.0..=units::LONGEST.as_secs_f64()).contains(seconds)) {
            invalid!("its run time lies between zero and 100 years");
        } else if self.weight() > 2 * limits::SPEC_BYTES || self.task.len() > 2 * limits::NAME_BYTES + 1 {
            invalid!("it passes the limit of {} bytes; join its parents in groups", 2 * limits::SPEC_BYTES);
        } else if self.fan.is_some() && self.jobs != 1 {
            invalid!("until it has fanned out it has one job");
        }
        self.must_raise.iter().try_for_each(|name| check_name("exception's name", name))?;
        for path in self.inputs.iter().map(|flow| &flow.path).chain(self.fan.iter().map(|fan| &fan.path)) {
            if path.len() > limits::OUTPUT_PATH_BYTES || path.split('/').any(|part| part == "..") {
                invalid!(
                    "{} names no output; that is a path inside a job's folder, of at most {} bytes",
                    excerpt(path),
                    limits::OUTPUT_PATH_BYTES
                );
            }
        }
        if let Some(fan) = &self.fan {
            fan.sweep(Vec::new()).check()?;
            fan.encoding.as_ref().map(|name| crate::text::encoding(name.as_bytes())).transpose()?;
            if fan.job.sweep.iter().any(|axis| matches!(axis.values, Values::Paged { .. })) {
                invalid!("a step that fans out lists its other values itself");
            }
            OutputSelector::new(&fan.path, &Bindings::default())?;
        }
        for flow in &self.inputs {
            let within =
                |error: Invalid| error.within(format_args!("the input from {}", excerpt(&flow.step)));
            OutputSelector::new(&flow.path.replace(['{', '}'], "x"), &Bindings::default()).map_err(within)?;
            if !matches!(&*flow.name, "." | "./") {
                check_inside(&flow.name).map_err(within)?;
            }
        }
        Ok(())
    }
}
