//! Moves aside what `run` has saved of jobs that are about to run again. It takes only files that still hold exactly those
//! results, so anything else in their place is as safe from the new results as on a first run.

use super::body::{run_blocking, wait};
use super::{Options, Parts, Pattern, Saver, StepFolders};
use crate::failure::Result;
use crate::terminal::note;
use futures_util::TryStreamExt;
use space_client::{BatchStatus, Client, Items, JobInfo};
use std::path::Path;

pub struct Withdrawal(Saver);

impl Withdrawal {
    /// `root` and `pattern` are the `--into` and `--as` of the run.
    pub fn new(client: &Client, batch: &BatchStatus, root: &Path, pattern: Option<&str>) -> Self {
        let (pattern, is_workflow) = (Pattern::new(pattern.map(String::from)), batch.steps > 0);
        let options = Options {
            steps: (is_workflow && pattern.is_default).then(|| StepFolders::new(batch.batch)),
            pattern,
            overwrite: false,
            many_jobs: batch.jobs > 1 || is_workflow,
            many_batches: false,
            is_only_copy: false,
            is_part: true,
            withdraws: true,
        };
        Self(Saver::new(client.clone(), root.into(), options))
    }

    pub async fn move_aside(mut self, mut jobs: Items<JobInfo>) -> Result<Self> {
        run_blocking(move || {
            while let Some(job) = wait(jobs.try_next())? {
                self.0.save(&job, Parts::All)?;
            }
            Ok(self)
        })
        .await
    }

    pub fn report(self) {
        self.0.folder.aside.iter().for_each(|aside| {
            note(format_args!("the files of the failed tries are now in {}", aside.display()))
        });
    }
}
