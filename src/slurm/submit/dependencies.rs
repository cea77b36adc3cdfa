//! Submits a job with its `--dependency`.

use crate::failure::{Result, usage};
use crate::slurm::request::Request;
use crate::slurm::status::{Query, select};
use space_client::{BatchOptions, Client, JobSpec};
use space_model::workflow::When;
use std::collections::BTreeSet;

/// The caller's unfinished jobs of this name.
async fn namesakes(client: &Client, name: &str) -> Result<BTreeSet<u64>> {
    let batches = Query { name: Some(name), without_jobs: true, ..Query::default() }.batches(client).await?;
    Ok(batches
        .iter()
        .filter(|batch| batch.is_own && batch.request.name == name)
        .map(|batch| batch.id)
        .collect())
}

async fn add(
    client: &Client,
    request: &Request,
    dependency: &str,
    mut batch: BatchOptions,
) -> Result<BatchOptions> {
    let (kind, ids) = dependency.split_once(':').unwrap_or(("afterany", dependency));
    let when = match kind {
        "afterok" | "aftercorr" => When::Success,
        "afternotok" => When::NoSuccess,
        "afterany" => When::Always,
        _ => usage!(
            "the option --dependency={kind} is not supported by Jobspace; use afterok, afterany, afternotok, aftercorr or singleton"
        ),
    };
    let ids: Vec<_> = ids.split(':').collect();
    for (id, selected) in ids.iter().zip(select(client, &ids).await?) {
        let Some(selected) = selected else {
            usage!("Batch job submission failed: Job dependency problem; there is no job {id}")
        };
        let (ours, theirs) = (
            request.array().map(|array| array.tasks),
            selected.batch.array.as_ref().map(|array| &array.tasks),
        );
        if kind != "aftercorr" || ours.is_none() || theirs.is_none() {
            batch = selected.ids().into_iter().fold(batch, |batch, id| batch.after(id, when.clone()));
        } else if ours.as_ref() == theirs && selected.indexes.is_none() {
            batch = batch.after_each(selected.batch.id, when.clone());
        } else {
            usage!(
                "the option --dependency=aftercorr is supported by Jobspace only between arrays with the same task ids"
            );
        }
    }
    Ok(batch)
}

/// Returns the job's id.
pub async fn submit(
    client: &Client,
    request: &Request,
    spec: &JobSpec,
    mut batch: BatchOptions,
    is_held: bool,
) -> Result<u64> {
    let all = request.dependency.as_deref().unwrap_or_default();
    if all.contains('?') {
        usage!(
            "the option --dependency with ? is not supported by Jobspace; wait for all the jobs, with commas"
        );
    }
    let mut is_singleton = false;
    for dependency in all.split(',').filter(|dependency| !dependency.is_empty()) {
        match dependency {
            "singleton" => is_singleton = true,
            _ => batch = add(client, request, dependency, batch).await?,
        }
    }
    if is_held || is_singleton {
        batch = batch.held();
    }
    if !is_singleton {
        return Ok(client.submit_with(&batch, [spec.clone()]).await?.batch);
    }
    // A namesake may be submitted at the same moment, so the job is held until it is known to wait for all earlier ones.
    loop {
        let earlier = namesakes(client, &request.name).await?;
        let waiting = earlier.iter().fold(batch.clone(), |batch, id| batch.after(*id, When::Always));
        let id = client.submit_with(&waiting, [spec.clone()]).await?.batch;
        if namesakes(client, &request.name).await?.range(..id).all(|other| earlier.contains(other)) {
            if !is_held {
                client.release_held(id).await?;
            }
            return Ok(id);
        }
        client.cancel(id).await?;
    }
}
