//! Passes one step's outputs to another step, as its inputs or as the values of its sweep.

use crate::job::{Content, JobInfo};
use crate::spec::{Axis, Bindings, Input, JobSpec, is_default};
use crate::text::{excerpt, is_pattern};
use crate::{Invalid, invalid};
use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Outputs of an earlier step that a job gets as inputs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Flow {
    pub step: String,
    /// A file, a folder, a glob, `stdout` or `stderr`. An empty path selects all outputs.
    #[serde(skip_serializing_if = "is_default")]
    pub path: String,
    /// The input's path in the job's folder. If it is empty, a default is chosen when the workflow is compiled.
    pub name: String,
    /// The job runs even if the earlier step did not create this output.
    #[serde(skip_serializing_if = "is_default")]
    pub optional: bool,
    /// The output comes from the previous round of a repeat.
    #[serde(skip)]
    pub previous: bool,
}

impl Flow {
    pub fn new(step: impl Into<String>, path: impl Into<String>, name: impl Into<String>) -> Self {
        Self { step: step.into(), path: path.into(), name: name.into(), ..Self::default() }
    }

    pub(super) fn default_name(&self, from_many: bool) -> String {
        match self.path.trim_end_matches('/').rsplit('/').next() {
            _ if from_many || self.path.is_empty() => self.step.clone(),
            Some(last) if !is_pattern(&self.path) && !self.path.contains('{') => last.into(),
            // A placeholder such as {/.} contains a slash, so the path cannot be split at its last slash.
            _ if !is_pattern(&self.path) => self.path.clone(),
            _ => ".".into(),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Over {
    #[default]
    Lines,
    Files,
    /// The names of files, which are not staged in.
    Names,
}

/// A fan-out: a sweep whose first axis, `{}`, gets its values from an earlier step's outputs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Fan {
    pub step: String,
    pub path: String,
    pub over: Over,
    /// The encoding of the lines, if they are not UTF-8 and have no byte order mark.
    #[serde(skip_serializing_if = "is_default")]
    pub encoding: Option<String>,
    /// The values end in NUL, and not at the ends of lines.
    #[serde(skip_serializing_if = "is_default")]
    pub null: bool,
    /// What runs for each value.
    pub job: JobSpec,
}

impl Fan {
    /// An empty `path` means `stdout` for lines, and all files otherwise.
    pub fn new(step: impl Into<String>, path: &str, over: Over) -> Self {
        let usual = if over == Over::Lines { "stdout" } else { "**" };
        Self {
            step: step.into(),
            path: if path.is_empty() { usual } else { path }.into(),
            over,
            encoding: None,
            null: false,
            job: JobSpec::default(),
        }
    }

    /// Builds the sweep. `cells` are the values. In a fan-out over files, each file's name is followed by its source.
    pub fn sweep(&self, cells: Vec<String>) -> JobSpec {
        let (mut spec, mut names) = (self.job.clone(), vec![String::new()]);
        if self.over == Over::Files {
            names.push("#output".into());
            spec.files.inputs.push(Input::new("{}", "{#output}"));
        }
        spec.sweep.insert(0, Axis::table(names, cells));
        spec
    }
}

/// Selects among a job's files and streams.
#[derive(Clone)]
pub enum OutputSelector {
    /// A file, folder or stream. An empty path selects everything.
    Path(String),
    Pattern(GlobMatcher),
}

impl OutputSelector {
    /// Placeholders in `path` are filled from `values`. Glob characters inside a value match literally.
    pub fn new(path: &str, values: &Bindings) -> Result<Self, Invalid> {
        let path = path.trim_start_matches("./").trim_end_matches('/');
        if !is_pattern(path) {
            return Ok(Self::Path(values.fill(path).trim_start_matches("./").into()));
        }
        Self::pattern(&values.fill_pattern(path))
    }

    fn pattern(pattern: &str) -> Result<Self, Invalid> {
        match GlobBuilder::new(pattern).literal_separator(true).backslash_escape(true).build() {
            Ok(glob) => Ok(Self::Pattern(glob.compile_matcher())),
            Err(error) => invalid!("\"{}\" is not a pattern: {}", excerpt(pattern), error.kind()),
        }
    }

    /// The path that the names from [`Self::from`] are relative to.
    pub fn base(&self) -> &str {
        if let Self::Path(path) = self { path } else { "" }
    }

    /// The name of `file` relative to the selected path, or `None` if it is a folder or is not selected. For
    /// example, the path `out` gives `a.txt` for `out/a.txt`, and the empty name for a file called `out`.
    pub fn name_of(&self, file: &str) -> Option<String> {
        match self {
            _ if file.ends_with('/') => None,
            Self::Path(path) if path.is_empty() => Some(file.to_owned()),
            Self::Path(path) if file == path => Some(String::new()),
            Self::Path(path) => Some(file.strip_prefix(path)?.strip_prefix('/')?.to_owned()),
            Self::Pattern(glob) => glob.is_match(file).then(|| file.to_owned()),
        }
    }

    /// The job's selected files and streams, by relative name. Files inside the job's archive are not included.
    pub fn from(&self, job: JobInfo) -> BTreeMap<String, Content> {
        let streams = [("stdout", job.stdout), ("stderr", job.stderr)]
            .map(|(name, content)| (name.to_owned(), content.unwrap_or_default()));
        (streams.into_iter().filter(|_| matches!(self, Self::Path(_))))
            .chain(job.files.into_iter().filter(|(_, content)| content.packed == 0))
            .filter_map(|(name, content)| Some((self.name_of(&name)?, content)))
            .collect()
    }

    /// The path that a selected file gets in the input called `input`. A single file keeps its own name if
    /// `input` is `.` or ends in `/`.
    pub fn destination(&self, input: &str, picked: &str) -> String {
        let is_into = picked.is_empty() && (input.ends_with('/') || input == ".");
        join(&[input, if is_into { self.base().rsplit('/').next().unwrap_or_default() } else { picked }])
    }
}

/// The files that a step's taker unpacks from an earlier job's archive.
#[derive(Serialize, Deserialize)]
pub struct Selection {
    path: String,
    is_pattern: bool,
    /// The name of the step's input.
    pub input: String,
    /// The error to report if no file is selected.
    pub if_empty: Option<String>,
}

impl Selection {
    pub fn new(pick: &OutputSelector, input: String, if_empty: Option<String>) -> Self {
        let (path, is_pattern) = match pick {
            OutputSelector::Path(path) => (path.clone(), false),
            OutputSelector::Pattern(glob) => (glob.glob().glob().into(), true),
        };
        Self { path, is_pattern, input, if_empty }
    }

    pub fn pick(&self) -> Result<OutputSelector, Invalid> {
        if self.is_pattern {
            OutputSelector::pattern(&self.path)
        } else {
            Ok(OutputSelector::Path(self.path.clone()))
        }
    }
}

/// Joins the parts of a path, any of which may be empty.
pub fn join(parts: &[&str]) -> String {
    let parts = parts.iter().flat_map(|part| part.split('/')).filter(|part| !matches!(*part, "" | "."));
    parts.collect::<Vec<_>>().join("/")
}
