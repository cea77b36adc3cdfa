//! Resumes a run that started while its pipe still flowed. Its record cannot sum up jobs that came later, so they are compared
//! in its store.

use super::fingerprint::Fingerprint;
use crate::failure::{Result, usage};
use crate::ids::jobs;
use crate::results::title;
use crate::terminal::printable;
use futures_util::TryStreamExt;
use space_client::submission::Submission;
use space_client::{Cause, Client, Id};
use space_model::text::counted;

const FIX: &str = "Undo that to resume it, or leave out --resume to start anew";

/// Whether the batch was closed as failed because its input was broken. Its last job then stands for the rest of the input.
pub async fn is_cut_short(client: &Client, batch: u64) -> Result<bool> {
    let last = client.job(Id::Job(batch, client.status(batch).await?.jobs)).await?;
    Ok(last.attempts == 0 && last.cause == Some(Cause::Staging))
}

/// Refuses a submission that does not start with the batch's jobs, and adds its other jobs.
pub async fn complete(client: &Client, batch: u64, submission: Submission) -> Result {
    let status = client.status(batch).await?;
    let [spec] = submission.specs() else {
        usage!("the unfinished run had one command, and read a pipe\n{FIX}")
    };
    if is_cut_short(client, batch).await? {
        usage!(
            "the unfinished run was ended before all its input was read, as `space why --local` shows; leave out --resume to start anew"
        );
    } else if spec.count() < status.jobs || !status.open && spec.count() > status.jobs {
        usage!(
            "the unfinished run has {}, and this input gives {}\n{FIX}",
            counted(status.jobs, "job"),
            spec.count()
        );
    }
    // Jobs without files of their own differ only in their values, which a listing has.
    let has_files = spec.sweep.iter().flat_map(|axis| &axis.names).any(|name| name.starts_with('#'));
    let mut stored = jobs(client, Some(vec![batch.into()]), None);
    for (values, now) in spec.jobs(1) {
        let Some(job) = stored.try_next().await? else { break };
        let mut differences = Vec::new();
        if !job.values.iter().all(|(name, value)| values.get(name) == Some(value)) {
            differences.push("the values".into());
        } else if has_files || job.index == 1 {
            let earlier = client.spec(Id::Job(batch, job.index)).await?;
            differences = Fingerprint::of_job(&now).differences(&Fingerprint::of_job(&earlier));
        }
        if !differences.is_empty() {
            let (job, differences) = (title(&job), differences.join("; "));
            usage!(
                "{}\n{FIX}",
                printable(&format!("this differs from job {job} of the unfinished run in: {differences}"))
            );
        }
    }
    if status.open {
        submission.complete_stream(client, batch, status.jobs).await?;
    }
    Ok(())
}
