//! Allows for workflows that keep files at their sites, whose results can be replaced when such files are lost.

use crate::failure::{Exit, Result};
use space_client::{BatchStatus, Client};
use std::collections::BTreeSet;

/// The steps whose files are only for later steps, and stay where they are.
pub async fn intermediate_steps(client: &Client, batch: u64) -> Result<BTreeSet<String>> {
    Ok(client.steps(batch).await?.steps.into_iter().filter(|step| step.keeps).map(|step| step.name).collect())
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
