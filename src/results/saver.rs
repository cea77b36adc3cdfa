//! Gives jobs' streams and files their names in a folder.

use super::{Folder, bindings};
use crate::failure::{Exit, Result, usage};
use crate::terminal::{counted, warn};
use space_client::{Client, Content, JobInfo};
use space_model::id::check_inside;
use space_model::spec::{Bindings, mentions};
use std::collections::HashMap;
use std::path::PathBuf;

/// Reads `--as`, so that a pattern which can never work is refused before anything runs.
pub fn parse_pattern(text: &str) -> Result<String, space_model::Invalid> {
    check_inside(text).map(|()| text.into())
}

/// Saves jobs' results under names made from a pattern.
pub struct Saver {
    pub folder: Folder,
    pattern: String,
    /// Under a user's pattern, which job each name went to.
    taken: Option<HashMap<String, String>>,
    /// Why the first file that got no name from the pattern did not.
    misnamed: Option<String>,
    /// How many files the server has lost or damaged.
    lost: u64,
}

impl Saver {
    /// The default pattern gives each job a folder named by its index.
    pub fn new(root: PathBuf, pattern: Option<String>) -> Self {
        let taken = pattern.is_some().then(HashMap::new);
        let pattern = pattern.unwrap_or_else(|| "{#}".into());
        let pattern = if mentions(&pattern, "file") {
            pattern
        } else {
            format!("{}/{{file}}", pattern.trim_end_matches('/'))
        };
        Self { folder: Folder::new(root), pattern, taken, misnamed: None, lost: 0 }
    }

    /// Trouble with one file is no reason to do without the others, so this comes last.
    pub fn verdict(&self) -> Result {
        if self.lost > 0 {
            self.misnamed
                .iter()
                .for_each(|problem| warn(format_args!("{problem}; such files are saved as job-ID/FILE")));
            return Err(Exit::Server.because(format_args!(
                "{} could not be saved; all others are in {}",
                counted(self.lost, "file"),
                self.folder.root.display()
            )));
        }
        match &self.misnamed {
            Some(problem) => usage!(
                "{problem}; such files are saved as job-ID/FILE instead. Put more of the values, {{/}} or {{#}} into --as"
            ),
            None => Ok(()),
        }
    }

    fn name(&self, job: &JobInfo, file: &str) -> String {
        let values = bindings(job);
        let mut all: Vec<(String, String)> =
            values.visible().map(|(name, value)| (name.into(), value.into())).collect();
        // With `file` among them, a lone value would no longer answer to `{}`. The sweep's own come first.
        all.extend(values.get("").map(|value| (String::new(), value.into())));
        all.insert(0, ("file".into(), file.into()));
        all.push(("batch".into(), job.batch.to_string()));
        Bindings::new(job.index, all).fill(&self.pattern) + if file.ends_with('/') { "/" } else { "" }
    }

    async fn save_as(
        &mut self,
        client: &Client,
        name: &str,
        job: &JobInfo,
        file: &str,
        content: &Content,
    ) -> Result {
        if let Some(error) = self.folder.save_if_intact(client, name, content).await? {
            // The server's words for a missing file are meant for somebody who submits it as an input.
            let why =
                if error.status() == Some(404) { "the server has lost it".into() } else { error.to_string() };
            warn(format_args!("{file} of job {} cannot be saved: {why}", job.id));
            self.lost += 1;
        }
        Ok(())
    }

    /// Returns why not, if the pattern gives the file no name that it can have.
    async fn save_by_pattern(
        &mut self,
        client: &Client,
        job: &JobInfo,
        file: &str,
        content: &Content,
    ) -> Result<Option<String>> {
        let (name, this) = (self.name(job, file), format!("{file} of job {}", job.id));
        if let Err(error) = check_inside(&name) {
            return Ok(Some(format!("for {this}, {error}")));
        }
        let holder =
            self.taken.as_mut().map(|taken| taken.entry(name.clone()).or_insert_with(|| this.clone()));
        if let Some(other) = holder.filter(|holder| **holder != this) {
            return Ok(Some(format!("{other} and {this} would both be saved as {name}")));
        }
        match self.save_as(client, &name, job, file, content).await {
            // A value can make a name that is too long, or that a folder has.
            Err(failure) if failure.exit == Exit::Usage && self.taken.is_some() => Ok(Some(failure.message)),
            saved => saved.map(|()| None),
        }
    }

    pub async fn save(&mut self, client: &Client, job: &JobInfo, with_streams: bool) -> Result {
        let mut files = job.files.clone();
        for (name, stream) in
            [("stdout", &job.stdout), ("stderr", &job.stderr)].into_iter().filter(|_| with_streams)
        {
            let folder = format!("{name}/");
            let clashes = files.keys().any(|file| file == name || file.starts_with(&folder));
            match stream.clone() {
                None if clashes || self.taken.is_some() => {}
                Some(stream) if clashes => {
                    warn(format_args!(
                        "job {} has a file named {name}, so its stream is saved as {name}.stream",
                        job.id
                    ));
                    files.insert(format!("{name}.stream"), stream);
                }
                stream => drop(files.insert(name.into(), stream.unwrap_or_default())),
            }
        }
        for (file, content) in &files {
            if let Some(problem) = self.save_by_pattern(client, job, file, content).await? {
                self.misnamed.get_or_insert(problem);
                let name = format!("job-{}.{}/{file}", job.batch, job.index);
                self.save_as(client, &name, job, file, content).await?;
            }
        }
        Ok(())
    }
}
