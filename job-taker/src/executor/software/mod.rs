//! Provides the image or the environment that a job runs in. Each is made once for each owner, and kept for later jobs.

mod build;
mod cache;
mod scripts;

pub use cache::{Provided, SoftwareCache};
pub use scripts::{APPTAINER_IMAGE, ENVIRONMENT, ROOTLESS, variables};

use super::JobContext;
use crate::site::recipe::{BuildFailure, Built, HeadNode, Recipe};
use crate::staging::{Cached, Origin};
use space_model::job::{Cause, Content, JobResult};
use space_model::limits;
use space_model::spec::{Runtime, Source};
use space_model::wire::Assignment;
use std::sync::Arc;

/// None if the job has neither.
pub async fn provide_for(
    context: &JobContext,
    job: &Assignment,
) -> Result<Option<(Runtime, Provided)>, JobResult> {
    let Some(name) = job.spec.command.image.clone().or(job.spec.command.environment.clone()) else {
        return Ok(None);
    };
    let Some(runtime) = job.spec.needs().runtime(&context.policy.offer) else {
        return Err(JobResult::failure(
            Cause::Start,
            "this site allows no runtime for its image or environment",
        ));
    };
    let files = job.spec.files.inputs.iter().filter(|input| job.spec.is_software(input)).cloned().collect();
    let recipe = Recipe { owner: job.owner.clone(), job: job.id.clone(), runtime, name, files };
    provide(context, &recipe, &job.lease).await.map(|provided| Some((runtime, provided))).map_err(|failure| {
        let what =
            if recipe.is_environment() { "environment cannot be built" } else { "image cannot be fetched" };
        let place = failure.log.as_ref().map(|(shown_by, _)| format!("; job {shown_by} shows the log"));
        let reason = format!("its {what}: {}{}", failure.reason, place.unwrap_or_default());
        let mut result = JobResult::failure(Cause::Start, reason);
        result.stderr =
            failure.log.filter(|(shown_by, _)| *shown_by == job.id).map(|(_, log)| Content::inline(log));
        result
    })
}

/// `lease` gives access to the recipe's files, unless they are inline.
pub async fn provide(context: &JobContext, recipe: &Recipe, lease: &str) -> Result<Provided, BuildFailure> {
    // A compute node may have no network. Images in files need none, and Docker and Podman keep theirs on the node.
    let is_for_head_node =
        recipe.is_environment() || recipe.runtime == Runtime::Apptainer && !recipe.is_file();
    let making = async {
        match context.site.head_node.as_ref().filter(|_| is_for_head_node) {
            Some(head_node) => ask(context, head_node, recipe.clone(), lease).await,
            None => build::build(context, recipe, lease).await,
        }
    };
    context.software.get_or_make(recipe, making).await
}

async fn ask(
    context: &JobContext,
    head_node: &HeadNode,
    mut recipe: Recipe,
    lease: &str,
) -> Result<Built, BuildFailure> {
    let client = context.client.for_lease(lease);
    for file in &mut recipe.files {
        if let Ok(Source::File { hash, mode, .. }) = file.source.parse() {
            let read = |cached: Arc<Cached>| {
                crate::os::disk::off_thread(move || cached.read(limits::ENVIRONMENT_BYTES as usize))
            };
            file.source = Source::inline(
                context.staging.cache.with(Origin::Space(&client), (&recipe.owner, &hash), read).await?,
                mode,
            )
            .to_string();
        }
    }
    let (answer, answered) = tokio::sync::oneshot::channel();
    head_node.send((recipe, answer))?;
    answered.await?
}
