//! Implements `space fetch`, which saves jobs' output and files in a folder.

use super::Context;
use crate::failure::Result;
use crate::ids::{Ids, jobs};
use crate::results::{
    MissingResults, Options, Parts, Pattern, Saver, StepFolders, await_kept_files, check_not_replaced,
    intermediate_steps, note_left_at_sites, parse_pattern, remove_part_files_at_signal, run_blocking, wait,
    warn_if_cut,
};
use crate::terminal::{last_failure, note, warn};
use clap::Args;
use futures_util::TryStreamExt;
use serde_json::json;
use space_client::{Id, Stream};
use space_model::text::counted;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

#[derive(Args)]
pub struct Fetch {
    #[command(flatten)]
    ids: Ids,
    /// Save each job's files, stdout and stderr in DIR/INDEX, or for a workflow in DIR/STEP
    #[arg(long, value_name = "DIR")]
    into: PathBuf,
    /// Name the saved files after the jobs' values: '{/.}' is a folder for each job, '{file}' one folder for all
    #[arg(long = "as", value_name = "PATTERN", value_parser = parse_pattern)]
    pattern: Option<String>,
    /// Replace existing files; other files in the jobs' folders are moved to a hidden folder
    #[arg(long)]
    overwrite: bool,
}

impl Fetch {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        let (ids, undecided) = self.ids.so_far(&client).await?;
        let mut gaps = MissingResults::new(undecided);
        let (mut batches, mut count, mut is_workflow, mut keeping) = (BTreeSet::new(), 0, false, Vec::new());
        let mut left_out = BTreeMap::new();
        for id in &ids {
            let status = client.status(id.clone()).await?;
            batches.insert(status.batch);
            count += status.jobs;
            gaps.expect(id, &status)?;
            is_workflow |= status.steps > 0;
            if status.keeps {
                // Of a whole workflow, the files that only its own steps read are left at their sites, or may be gone for good reason.
                let steps = if matches!(id, Id::Batch(_)) {
                    intermediate_steps(&client, status.batch).await?
                } else {
                    BTreeSet::new()
                };
                keeping.push(await_kept_files(&client, id, &steps).await?);
                left_out.insert(status.batch, steps);
            }
        }
        let many_batches = batches.len() > 1;
        // Job indexes are unique only within a batch, so with several batches the folder names include the batch.
        let pattern = Pattern::new(self.pattern.or_else(|| many_batches.then(|| "{batch}.{#}".into())));
        let last = match batches.first() {
            Some(batch) => client.status(*batch).await.map(|status| status.jobs + status.purged)?,
            None => u64::MAX,
        };
        let mut steps = batches
            .first()
            .filter(|_| is_workflow && pattern.is_default)
            .map(|batch| StepFolders::new(*batch));
        if let Some(steps) = &mut steps {
            steps.read(&client).await?;
        }
        let options = Options {
            steps,
            pattern,
            overwrite: self.overwrite,
            many_jobs: count > 1,
            many_batches,
            is_only_copy: false,
            withdraws: false,
            is_part: many_batches || count < last,
        };
        remove_part_files_at_signal()?;
        let mut saver = Saver::new(client.clone(), self.into, options);
        let mut jobs = jobs(&client, Some(ids.clone()), None);
        let (saver, gaps) = run_blocking(move || {
            let mut left = BTreeMap::<_, BTreeSet<_>>::new();
            let mut unfinished = BTreeSet::new();
            while let Some(mut job) = wait(jobs.try_next())? {
                if let Some(step) = job
                    .step
                    .clone()
                    .filter(|step| left_out.get(&job.batch).is_some_and(|steps| steps.contains(step)))
                    && job.files.extract_if(.., |_, file| file.kept_at.is_some()).count() > 0
                {
                    left.entry(job.batch).or_default().insert(step);
                }
                if gaps.note(&job) {
                    saver.save(&job, Parts::All)?;
                    [Stream::Stdout, Stream::Stderr].into_iter().for_each(|stream| warn_if_cut(&job, stream));
                } else {
                    unfinished.insert(job.index);
                }
            }
            saver.clear_stale(|index| index <= last && !unfinished.contains(&index));
            left.iter().for_each(|(batch, steps)| note_left_at_sites(*batch, steps));
            Ok((saver, gaps))
        })
        .await?;
        let folder = &saver.folder;
        if context.json {
            context.out.json(&json!({ "into": folder.root.to_string_lossy(), "written": folder.written, "unchanged": folder.unchanged }))?;
        } else {
            note(format_args!(
                "{} saved in {}, and {} already there",
                counted(folder.written, "file"),
                folder.root.display(),
                folder.unchanged
            ));
        }
        let mut verdict = last_failure(gaps.verdict(&client, &ids).await, saver.verdict());
        for status in &keeping {
            if status.replacements > 0 {
                warn(format_args!(
                    "a lost file of batch {0} has come out differently, so what you have saved of it earlier is out of date; `space fetch {0}` with --overwrite renews it",
                    status.batch
                ));
            }
            verdict = last_failure(verdict, check_not_replaced(&client, status).await);
        }
        verdict
    }
}
