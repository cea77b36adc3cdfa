//! Expands the `--as` pattern into the paths where jobs' files are saved.

use space_model::id::check_inside;
use space_model::spec::{Bindings, mentions};

/// Reads `--as`, so that a pattern which can never work is refused before anything runs.
pub fn parse_pattern(text: &str) -> Result<String, space_model::Invalid> {
    check_inside(text).map(|()| text.into())
}

#[derive(Clone)]
pub struct Pattern {
    /// The pattern, which always contains `{file}`.
    text: String,
    /// The part before a final `/{file}`, if that is the only one.
    folder: Option<String>,
    pub is_default: bool,
}

impl Pattern {
    /// The default gives each job a folder named by its index. A workflow has `StepFolders` in its place.
    pub fn new(pattern: Option<String>) -> Self {
        let (is_default, text) = (pattern.is_none(), pattern.unwrap_or_else(|| "{#}".into()));
        let text =
            if mentions(&text, "file") { text } else { format!("{}/{{file}}", text.trim_end_matches('/')) };
        let folder = text.strip_suffix("/{file}").filter(|folder| !mentions(folder, "file"));
        Self { folder: folder.map(String::from), text, is_default }
    }

    /// Whether each job has a folder that is named by its index.
    pub fn has_numbered_folders(&self) -> bool {
        self.folder.as_ref().is_some_and(|folder| mentions(folder, "#"))
    }

    pub fn for_job(&self, batch: u64, step: Option<&str>, job: &Bindings) -> Names {
        let mut values: Vec<(String, String)> =
            job.visible().map(|(name, value)| (name.into(), value.into())).collect();
        let varies = |text: &str| {
            let names = values.iter().map(|(name, _)| name.as_str()).filter(|name| *name != "file");
            names.chain(["", "#"]).any(|name| mentions(text, name))
        };
        let (is_unique_per_job, has_own_folder) =
            (varies(&self.text), self.folder.as_deref().is_some_and(varies));
        // Bind `{}` explicitly, since it stands for a sweep's only value and `file` and `batch` add more. The sweep's own
        // values come first, so they win over `batch` and `step`.
        values.extend(job.get("").map(|value| (String::new(), value.into())));
        values.push(("batch".into(), batch.to_string()));
        values.extend(step.map(|step| ("step".into(), step.into())));
        let index = job.index();
        let folder = self.folder.as_ref().map(|folder| Bindings::new(index, values.clone()).fill(folder));
        Names { text: self.text.clone(), index, values, folder, has_own_folder, is_unique_per_job }
    }
}

/// A pattern with one job's values.
pub struct Names {
    text: String,
    index: u64,
    values: Vec<(String, String)>,
    folder: Option<String>,
    has_own_folder: bool,
    /// Whether the job's index or values are a part of its names.
    pub is_unique_per_job: bool,
}

impl Names {
    /// The names of a job whose files all go into this folder.
    pub fn in_folder(folder: String) -> Self {
        let (text, index, values) = Default::default();
        Self { text, index, values, folder: Some(folder), has_own_folder: true, is_unique_per_job: true }
    }

    /// The folder for the job's files, if it is named after the job.
    pub fn own_folder(&self) -> Option<&str> {
        self.folder.as_deref().filter(|folder| self.has_own_folder && check_inside(folder).is_ok())
    }

    /// A hash that is equal for jobs whose files get the same names. It is stored on files, so it must be stable across
    /// versions.
    pub fn identity(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(self.of("\0").as_bytes())
    }

    pub fn of(&self, file: &str) -> String {
        if let Some(folder) = &self.folder {
            return [folder, "/", file].concat();
        }
        let values = [("file".into(), file.into())].into_iter().chain(self.values.iter().cloned());
        Bindings::new(self.index, values.collect()).fill(&self.text)
            + if file.ends_with('/') { "/" } else { "" }
    }
}
