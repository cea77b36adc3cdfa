//! Submits 100,000 jobs and reads their results as they finish.
//!
//!     cargo run --release --example submit_many [JOBS]
//!
//! Stop it at any point and run it again: its key finds the same batch, and the cursor that it
//! keeps in `factors.cursor` skips the results that it has printed.

use futures_util::StreamExt;
use space_client::{BatchOptions, Client, JobSpec};
use std::io::Write;

const CURSOR: &str = "factors.cursor";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let count: u64 = std::env::args().nth(1).map_or(Ok(100_000), |count| count.parse())?;
    let client = Client::discover()?;

    let jobs = (1..=count).map(|number| JobSpec::program("factor").arg(number.to_string()));
    let status = client.submit_with(&BatchOptions::default().key(format!("factors-{count}")), jobs).await?;
    eprintln!("batch {} has {} jobs", status.batch, status.jobs);

    let stored = std::fs::read_to_string(CURSOR).unwrap_or_default();
    let prefix = format!("{} ", status.batch);
    let mut cursor = stored.strip_prefix(&prefix).map_or(Ok(0), str::parse)?;
    let mut results = client.results(status.batch, cursor).ready_chunks(1000);
    while let Some(results) = results.next().await {
        for finished in results {
            let finished = finished?;
            match &finished.job.reason {
                None => std::io::stdout().write_all(&client.bytes(finished.job.stdout.as_ref()).await?)?,
                Some(reason) => eprintln!("job {}: {reason}", finished.job.id),
            }
            cursor = finished.cursor;
        }
        std::fs::write(CURSOR, format!("{prefix}{cursor}"))?;
    }
    Ok(())
}
