use super::Context;
use super::jobs::title;
use crate::failure::Result;
use crate::ids::{Ids, jobs};
use crate::progress::summary;
use crate::terminal::{counted, printable};
use clap::Args;
use futures_util::TryStreamExt;
use serde_json::json;
use space_client::Outcome;
use std::collections::BTreeMap;

/// Reasons that are shown. They can name a file each, so there can be as many as jobs.
const REASONS: usize = 20;

#[derive(Args)]
pub struct Why {
    #[command(flatten)]
    ids: Ids,
}

impl Why {
    pub async fn run(self, context: &mut Context) -> Result {
        let (client, out) = (context.connect.client()?, &mut context.out);
        for id in self.ids.required(&client).await? {
            let (status, waiting) = (client.status(id.clone()).await?, client.why(id.clone()).await?);
            let mut failures = BTreeMap::new();
            let mut failed = jobs(&client, Some(vec![id.clone()]), Some(Outcome::Failed));
            while let Some(job) = failed.try_next().await? {
                let reason = job
                    .reason
                    .clone()
                    .filter(|reason| failures.len() < REASONS || failures.contains_key(reason));
                failures
                    .entry(reason.unwrap_or_else(|| "other reasons".into()))
                    .or_insert_with(|| (0, job))
                    .0 += 1;
            }
            let mut failures: Vec<_> = failures.into_iter().collect();
            failures.sort_by_key(|(_, (count, _))| std::cmp::Reverse(*count));
            if context.json {
                let failures: Vec<_> = failures.iter().map(|(reason, (jobs, first))| json!({ "jobs": jobs, "first": first.id, "reason": reason })).collect();
                out.json(&json!({ "id": id.to_string(), "waiting": waiting, "failed": failures }))?;
                continue;
            }
            out.line(format_args!("{id} has {}", summary(&status)))?;
            for group in waiting {
                out.line(printable(&format!(
                    "  {} queued, from {}: {}",
                    counted(group.jobs, "job"),
                    group.first,
                    group.reason
                )))?;
            }
            for (reason, (count, first)) in failures {
                out.line(printable(&format!(
                    "  {} failed, from {}: {reason}",
                    counted(count, "job"),
                    title(&first)
                )))?;
            }
        }
        Ok(())
    }
}
