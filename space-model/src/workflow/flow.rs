//! How one step's outputs become another's inputs, or the values of its sweep.

use crate::job::{Content, JobInfo};
use crate::spec::{Axis, Bindings, Input, JobSpec, is_default};
use crate::{Invalid, invalid, text::excerpt};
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
    /// A file, a folder, a glob, `stdout` or `stderr`. Empty for all.
    #[serde(skip_serializing_if = "is_default")]
    pub path: String,
    /// Its place in the job's folder. A workflow gives it one if this is empty.
    pub name: String,
    /// The job runs without it if it was not made.
    #[serde(skip_serializing_if = "is_default")]
    pub optional: bool,
    /// It comes from the round before, of a repeat.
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
            // A placeholder such as {/.} has a slash of its own.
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

/// A sweep whose first values come from an earlier step's outputs, as `{}`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Fan {
    pub step: String,
    pub path: String,
    pub over: Over,
    /// Of lines that are neither UTF-8 nor marked by a byte order mark.
    #[serde(skip_serializing_if = "is_default")]
    pub encoding: Option<String>,
    /// What runs for each value.
    pub job: JobSpec,
}

impl Fan {
    /// Without a path, the lines are those of `stdout` and the files are all.
    pub fn new(step: impl Into<String>, path: &str, over: Over) -> Self {
        let usual = if over == Over::Lines { "stdout" } else { "**" };
        Self {
            step: step.into(),
            path: if path.is_empty() { usual } else { path }.into(),
            over,
            encoding: None,
            job: JobSpec::default(),
        }
    }

    /// `cells` are the values, and for files each is followed by its source.
    pub fn sweep(&self, cells: Vec<String>) -> JobSpec {
        let (mut spec, mut names) = (self.job.clone(), vec![String::new()]);
        if self.over == Over::Files {
            names.push("#output".into());
            spec.inputs.push(Input::new("{}", "{#output}"));
        }
        spec.sweep.insert(0, Axis::table(names, cells));
        spec
    }
}

fn is_pattern(path: &str) -> bool {
    path.contains(['*', '?', '['])
}

/// Selects among a job's files and streams.
#[derive(Clone)]
pub enum Pick {
    /// Empty for all.
    Path(String),
    Pattern(GlobMatcher),
}

impl Pick {
    /// Placeholders in `path` get the `values`, each of which matches only itself.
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
            Err(error) => invalid!("\"{}\" is no pattern: {}", excerpt(pattern), error.kind()),
        }
    }

    /// What the names that [`Self::from`] gives start behind.
    pub fn base(&self) -> &str {
        if let Self::Path(path) = self { path } else { "" }
    }

    /// None unless this is a file that is picked. What lies at the path is named from there on, so a file's own name is empty.
    pub fn name_of(&self, file: &str) -> Option<String> {
        match self {
            _ if file.ends_with('/') => None,
            Self::Path(path) if path.is_empty() => Some(file.to_owned()),
            Self::Path(path) if file == path => Some(String::new()),
            Self::Path(path) => Some(file.strip_prefix(path)?.strip_prefix('/')?.to_owned()),
            Self::Pattern(glob) => glob.is_match(file).then(|| file.to_owned()),
        }
    }

    /// Does not look into the job's archive.
    pub fn from(&self, job: JobInfo) -> BTreeMap<String, Content> {
        let streams = [("stdout", job.stdout), ("stderr", job.stderr)]
            .map(|(name, content)| (name.to_owned(), content.unwrap_or_default()));
        (streams.into_iter().filter(|_| matches!(self, Self::Path(_))))
            .chain(job.files.into_iter().filter(|(_, content)| content.packed == 0))
            .filter_map(|(name, content)| Some((self.name_of(&name)?, content)))
            .collect()
    }

    /// Where a picked file arrives in an input called `input`. A lone file keeps its name if that is a folder's.
    pub fn destination(&self, input: &str, picked: &str) -> String {
        let is_into = picked.is_empty() && (input.ends_with('/') || input == ".");
        join(&[input, if is_into { self.base().rsplit('/').next().unwrap_or_default() } else { picked }])
    }
}

/// What a step's taker unpacks of an earlier job's archive.
#[derive(Serialize, Deserialize)]
pub struct Selection {
    path: String,
    is_pattern: bool,
    /// The name of the step's input.
    pub input: String,
    /// Why the step cannot run if nothing is picked.
    pub if_empty: Option<String>,
}

impl Selection {
    pub fn new(pick: &Pick, input: String, if_empty: Option<String>) -> Self {
        let (path, is_pattern) = match pick {
            Pick::Path(path) => (path.clone(), false),
            Pick::Pattern(glob) => (glob.glob().glob().into(), true),
        };
        Self { path, is_pattern, input, if_empty }
    }

    pub fn pick(&self) -> Result<Pick, Invalid> {
        if self.is_pattern { Pick::pattern(&self.path) } else { Ok(Pick::Path(self.path.clone())) }
    }
}

/// Joins the parts of a path, any of which may be empty.
pub fn join(parts: &[&str]) -> String {
    let parts = parts.iter().flat_map(|part| part.split('/')).filter(|part| !matches!(*part, "" | "."));
    parts.collect::<Vec<_>>().join("/")
}
