//! Prints the ways to run a batch.

use crate::failure::Result;
use crate::progress::format_estimate;
use crate::terminal::{PROCESS, Table, note};
use crate::verbs::Context;
use space_client::submission::{JobOptions, Submission};
use space_model::units::format_amount;
use space_model::wire::Quote;

fn percent(quote: &Quote) -> String {
    // Rounding down never promises too much.
    format!("{}%", (100.0 * quote.probability + 0.05).floor().min(99.0))
}

fn verdict(quote: &Quote) -> String {
    if quote.shortfalls.is_empty() { "as asked".into() } else { quote.shortfalls.join(", ") }
}

/// The options of `space submit` and `space goal` that ask for this.
fn options(quote: &Quote) -> String {
    let budget = (quote.cost > 0.0).then(|| format!(" --budget {}", format_amount(quote.budget)));
    // A deadline at the very finish would be out of reach by the time it is typed.
    let minutes = (1.01 * quote.finish_seconds / 60.0 + 0.5).ceil();
    let deadline = format_estimate(60.0 * minutes);
    format!("--deadline {deadline} --probability {}{}", percent(quote), budget.unwrap_or_default())
}

fn protection(quote: &Quote) -> String {
    let parts = [
        (quote.retries > 0).then(|| format!("retries {}", quote.retries)),
        (quote.replicas > 1).then(|| format!("replicas {}", quote.replicas)),
        quote.checkpoint_seconds.map(|seconds| format!("checkpoints every {}", format_estimate(seconds))),
    ];
    parts.into_iter().flatten().reduce(|all, part| format!("{all}, {part}")).unwrap_or("-".into())
}

/// An alternative to the goal of a batch, in one line.
pub fn alternative(quote: &Quote, batch: u64) -> String {
    let cost = (quote.cost > 0.0).then(|| format!(", for about {}", format_amount(quote.cost)));
    format!("{}{}: `space goal {batch} {}`", verdict(quote), cost.unwrap_or_default(), options(quote))
}

pub async fn print(jobs: &JobOptions, context: &mut Context) -> Result {
    // Only the server knows what a service needs.
    let client = jobs.service.as_ref().map(|_| context.connect.client()).transpose()?;
    let submission = Submission::read(jobs, &PROCESS, client.as_ref()).await?;
    let quotes = submission.quote(&context.connect.client()?).await?;
    if quotes.is_empty() && !context.json {
        note("no way has a chance of even 1%; allow more --retries, or let the jobs save a --checkpoint");
    }
    let mut table = Table::new(["WAY", "FINISH", "PROBABILITY", "COST", "SITES", "PROTECTION", "OPTIONS"]);
    context.out.list(context.json, &quotes, &mut table, |quote| {
        let finish = format_estimate(quote.finish_seconds);
        [
            verdict(quote),
            finish,
            percent(quote),
            format_amount(quote.cost),
            quote.sites.join(","),
            protection(quote),
            options(quote),
        ]
    })
}
