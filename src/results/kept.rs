//! Allows for workflows that keep files at their sites, whose results can be replaced when such files are lost.

use crate::failure::{Exit, Result};
use crate::ids::jobs;
use crate::terminal::{note, printable};
use futures_util::TryStreamExt;
use space_client::{BatchStatus, Client, Id, Outcome};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// A wait for files is mentioned after this long.
const QUIET: Duration = Duration::from_secs(3);
const PAUSES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(5));

/// The steps whose files are only for later steps, and stay where they are.
pub async fn intermediate_steps(client: &Client, batch: u64) -> Result<BTreeSet<String>> {
    Ok(client.steps(batch).await?.steps.into_iter().filter(|step| step.keeps).map(|step| step.name).collect())
}

pub fn note_left_at_sites(batch: u64, steps: &BTreeSet<String>) {
    if let Some(step) = steps.first() {
        note(printable(&format!(
            "the files of steps with `keep` stay where they are; to get some, use `space fetch {batch} --step {step} --into DIR`"
        )));
    }
}

/// Has the kept files of these jobs sent all at once, apart from those of some steps. It returns once they are there, and all
/// that had to run again for them has ended. Then it gives the status from which replacements count.
pub async fn await_kept_files(client: &Client, id: &Id, except: &BTreeSet<String>) -> Result<BatchStatus> {
    let (before, began) = (client.status(id.clone()).await?, Instant::now());
    let mut has_told = false;
    loop {
        let (status, mut hashes) = (client.status(id.clone()).await?, BTreeSet::new());
        let mut jobs = jobs(client, Some(vec![id.clone()]), Some(Outcome::Succeeded));
        while let Some(job) = jobs.try_next().await? {
            let files = job
                .files
                .into_values()
                .filter(|_| job.step.as_ref().is_none_or(|step| !except.contains(step)));
            hashes.extend(files.filter(|file| file.kept_at.is_some()).filter_map(|file| file.hash));
        }
        let coming = client.want_files(&Vec::from_iter(hashes)).await?;
        let after = client.status(id.clone()).await?;
        if coming == 0 && (!before.is_done() || status.is_done() && after.is_done()) {
            return Ok(status);
        } else if began.elapsed() > QUIET && !std::mem::replace(&mut has_told, true) {
            let blocked =
                after.blocked.map(|reason| format!(", but cannot start: {reason}")).unwrap_or_default();
            note(printable(&format!(
                "waiting for files that sites keep; the jobs of lost ones run again{blocked}"
            )));
        }
        tokio::time::sleep((began.elapsed() / 8).clamp(PAUSES.0, PAUSES.1)).await;
    }
}

/// Fails if results were replaced since the status `before`, because what was saved meanwhile may mix old and new ones.
pub async fn check_not_replaced(client: &Client, before: &BatchStatus) -> Result {
    let batch = before.batch;
    if before.keeps && client.status(batch).await?.replacements != before.replacements {
        return Err(Exit::Server.because(format_args!(
            "a lost file of batch {batch} was made again and differs, so the results that depend on it are replaced; run `space wait {batch}`, and then `space fetch {batch}` with --overwrite"
        )));
    }
    Ok(())
}
