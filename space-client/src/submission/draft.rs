//! Defines a draft: a job description whose inputs are still paths on this machine.

use super::context::Context;
use crate::error::{ErrorContext, Result};
use crate::{Axis, JobSpec, Source};
use space_model::spec::braced;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// A description whose inputs may still lie on this machine.
#[derive(Default, Clone)]
pub struct Draft {
    pub spec: JobSpec,
    /// Where it came from, such as a file name, for error messages.
    pub origin: String,
    /// The inputs that have no source yet, with their positions in `spec.files.inputs`.
    pub unresolved: Vec<(usize, UnresolvedInput)>,
    /// Programs to stage in if they lie on this machine.
    pub programs: Vec<String>,
    /// The variables that `--env NAME` passes on. Braces in their values are not placeholders.
    pub passed_on: Vec<String>,
    pub later_values: LaterValues,
    /// True if the sweep comes from a JSDL file or `--commands`, and not from sweep options. Braces are then not checked for
    /// typos.
    pub has_own_values: bool,
    /// True if `--cwd` has placeholders, and so has not been made absolute yet.
    pub has_typed_cwd: bool,
    /// The names that inputs from other steps may have.
    pub step_inputs: Vec<String>,
    /// For calls, their service, and the arguments that only a sweep can still give.
    pub service: Option<(Arc<crate::Service>, Vec<String>)>,
}

/// Whether a description gets more placeholder values later, in addition to those of its own sweep.
#[derive(Default, Clone, Copy, PartialEq)]
pub enum LaterValues {
    #[default]
    None,
    /// It is a step that fans out.
    Certain,
    /// It is a change to other descriptions, or may be part of a repeat.
    Possible,
}

impl Draft {
    /// Makes a draft from a JSDL description, whose relative paths are resolved against the folder `beside`.
    pub fn of_jsdl(mut spec: JobSpec, beside: &Path, origin: &str, context: &Context) -> Self {
        let program = spec
            .command
            .executable
            .as_deref()
            .and_then(|program| program.strip_prefix("./"))
            .filter(|name| context.locate(beside.join(name)).is_file());
        if let Some(name) = program.filter(|name| {
            spec.command.cwd.is_none()
                && !spec.files.inputs.iter().any(|input| Path::new(name).starts_with(&input.name))
        }) {
            spec.files.inputs.push(space_model::spec::Input::new(name, name));
        }
        let relative = spec.files.inputs.iter().enumerate().filter(|(_, input)| {
            input.source.parse::<Source>().is_err() && space_model::spec::scheme(&input.source).is_none()
        });
        let unresolved = relative
            .map(|(number, input)| {
                (
                    number,
                    UnresolvedInput {
                        text: input.source.clone(),
                        beside: Some(beside.into()),
                        found_as: None,
                        resolved: Arc::default(),
                    },
                )
            })
            .collect();
        Self {
            has_own_values: !spec.sweep.is_empty(),
            spec,
            origin: origin.into(),
            unresolved,
            ..Self::default()
        }
    }

    /// All texts in which placeholders are expanded, including the paths of inputs.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.spec.texts().chain(self.unresolved.iter().filter_map(|(_, wanted)| wanted.template()))
    }

    /// Turns on shell quoting for values inside `bash -c 'CODE'`. In `bash -c {}` the value is the code, and stays unquoted.
    pub fn quote_code(&mut self) {
        let code = self.spec.code_argument().map(|position| &self.spec.command.arguments[position]);
        let holds_values =
            |code: &String| braced(code).next().is_some_and(|(_, name)| name.len() + 2 < code.trim().len());
        self.spec.command.quote |= !self.has_own_values && code.is_some_and(holds_values);
    }

    /// Checks the sweep's names and size, so that an oversized sweep is refused before its input files are read.
    pub fn check(&self) -> Result<()> {
        let mut shape = JobSpec::program("x");
        shape.sweep = self
            .spec
            .sweep
            .iter()
            .map(|axis| {
                Axis::range(
                    axis.names[0].clone(),
                    crate::Range::new(1, axis.len().min(i64::MAX as u64) as i64, 1),
                )
            })
            .collect();
        shape.check().within(&self.origin)
    }
}

/// What the user gave for an input. It may hold placeholders.
#[derive(Clone)]
pub struct UnresolvedInput {
    pub text: String,
    /// For a path in a JSDL file, that file's folder.
    pub beside: Option<PathBuf>,
    /// For a path found by a glob, the end of the input's name that comes from this path. Braces in both are literal.
    pub found_as: Option<String>,
    /// The source and the default name of an input without placeholders. The copies of a draft share it, so that all jobs of a
    /// stream get the same bytes, and the file is hashed once.
    pub resolved: Arc<OnceLock<(String, Result<String>)>>,
}

impl UnresolvedInput {
    /// The text, unless a glob found it, in which case its braces are not placeholders.
    pub fn template(&self) -> Option<&str> {
        self.found_as.is_none().then_some(&self.text)
    }
}
