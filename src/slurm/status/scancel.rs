//! Implements `scancel`.

use super::CLUSTERS;
use super::jobs;
use super::query::{Query, Selected, select, split_ids};
use crate::failure::{Result, usage};
use crate::slurm::options::Syntax;
use crate::slurm::{connection, values};

const FILTERS: [&str; 8] = ["user", "me", "name", "partition", "account", "qos", "nodelist", "state"];

const SYNTAX: Syntax = Syntax {
    usage: "scancel [OPTIONS] [JOB_ID[_TASK_ID]...]",
    honoured: &[
        "u:user= me n:name= jobname>name= p:partition= A:account= q:qos= w:nodelist= t:state= s:signal= h:help",
    ],
    ignored: &[CLUSTERS, "Q:quiet H:hurry b:batch f:full ctld"],
    refused: &[("i:interactive", "list the jobs with squeue first")],
    has_command: false,
};

pub async fn scancel(words: &[String]) -> Result {
    let options = SYNTAX.read(words)?;
    if let Some(signal) =
        options.get("signal").filter(|signal| values::signal(signal) != values::signal("KILL"))
    {
        usage!(
            "the option --signal={signal} is not supported by Jobspace; without it, a job gets SIGTERM and later SIGKILL"
        );
    }
    let (ids, has_filter) =
        (split_ids(options.operands.iter().map(String::as_str)), options.last_of(&FILTERS).is_some());
    if ids.is_empty() && !has_filter {
        usage!("No job identification provided");
    } else if options.operands.iter().any(|word| split_ids([word.as_str()]).is_empty()) {
        // An unset variable must not turn into all the jobs that the filters match.
        usage!("Invalid job id \"\"");
    } else if let Some(step) = ids.iter().find(|id| id.contains('.')) {
        usage!("cancelling the step {step} is not supported by Jobspace; cancel its job");
    }
    let client = connection::client()?;
    let mut selected: Vec<Selected> = select(&client, &ids).await?.into_iter().flatten().collect();
    if has_filter {
        let named = (!ids.is_empty()).then(|| selected.iter().flat_map(Selected::ids).collect());
        let mut jobs =
            Query { ids: named, without_done_jobs: true, ..Query::default() }.jobs(&client, false).await?;
        let states = jobs::wanted_states(&options, "state")?;
        // A filter reaches other users' jobs only if it names them.
        let may_cancel = options.has("user") || !ids.is_empty();
        jobs.retain(|job| {
            (job.batch.is_own || may_cancel)
                && states.as_ref().is_none_or(|states| states.contains(&job.state))
        });
        jobs::filter(&mut jobs, &options)?;
        // Waiting jobs go first, so that none starts on the cores that the others free, or because they have ended.
        jobs.sort_by_key(|job| (job.started.is_some(), std::cmp::Reverse(job.batch.id)));
        selected =
            jobs.into_iter().map(|job| Selected { batch: job.batch, indexes: Some(job.indexes) }).collect();
    } else {
        selected.sort_by_key(|selected| std::cmp::Reverse(selected.batch.id));
    }
    for id in selected.iter().flat_map(Selected::ids) {
        client.cancel(id).await?;
    }
    Ok(())
}
