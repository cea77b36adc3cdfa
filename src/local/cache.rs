//! Keeps the cache of `--local --reuse` within its bounds, and its other runs from going on.

use super::records::Record;
use super::server::LocalServer;
use super::stores::{KEPT, Store};
use crate::failure::{ErrorContext, Exit, Result};
use futures_util::TryStreamExt;
use space_client::{BatchStatus, Client};
use space_model::units::parse_size;
use std::time::SystemTime;

const BYTES: u64 = 10 << 30;
/// Each run loads the states of the cache's jobs, and reads the records of its runs.
const JOBS: u64 = 1_000_000;
const RUNS: usize = 200;

/// The most bytes that a cache holds after a run.
pub fn size_limit() -> Result<u64> {
    let Some(size) = std::env::var_os("SPACE_CACHE_SIZE").filter(|size| !size.is_empty()) else {
        return Ok(BYTES);
    };
    parse_size(&size.to_string_lossy()).within("SPACE_CACHE_SIZE")
}

/// Holds the jobs that earlier runs have left unfinished, so that this run's taker does not start them.
pub async fn hold_unfinished(client: &Client) -> Result {
    let batches: Vec<BatchStatus> = client.batches().try_collect().await?;
    for batch in
        batches.iter().filter(|batch| batch.new + batch.submitted > 0 || batch.waiting > 0 || batch.open)
    {
        client.hold(batch.batch).await?;
    }
    Ok(())
}

async fn purge(client: &Client, batch: u64) -> Result {
    client.cancel(batch).await?;
    Ok(client.purge(batch).await.map(drop)?)
}

/// The size of the cache's records and files.
async fn size(client: &Client, store: &Store) -> Result<u64> {
    let files = walkdir::WalkDir::new(Store::data(&store.path).join("files")).into_iter().flatten();
    let files = files.filter_map(|file| file.metadata().ok().filter(|file| file.is_file()));
    // The account has the records and the outputs, but not the inputs.
    Ok(files.map(|file| file.len()).sum::<u64>().max(client.account(None).await?.usage.bytes))
}

/// Purges what is of no use any more, and then the oldest runs until the cache is within its bounds. Complete runs go before
/// those that could be resumed. The `current` run goes last, and only if it is complete.
pub async fn trim(server: &LocalServer, store: &Store, current: &Record, most_bytes: u64) -> Result {
    let client = &server.client;
    let (mut records, mut batches) = (Record::all_in(&store.path, None), client.batches());
    let is_outdated = |record: &Record| {
        let has_expired = SystemTime::from(record.started).elapsed().is_ok_and(|age| age > KEPT);
        has_expired || record.is_replaced_by(current)
    };
    records.extract_if(.., |record| is_outdated(record)).for_each(|record| record.remove());
    let (mut kept, mut has_purged) = (Vec::new(), false);
    while let Some(status) = batches.try_next().await? {
        match records.iter().rfind(|record| record.batch == status.batch) {
            Some(record) => kept.push((record, status.jobs)),
            None => has_purged = purge(client, status.batch).await.map(|()| true)?,
        }
    }
    kept.retain(|(record, _)| record.batch != current.batch || record.is_complete && record.key.is_none());
    kept.sort_by_key(|(record, _)| {
        (record.batch == current.batch, !record.is_complete || record.key.is_some())
    });
    let (mut jobs, mut runs) = (kept.iter().map(|(_, jobs)| jobs).sum::<u64>(), kept.len());
    let mut oldest_first = kept.into_iter();
    while (runs > RUNS || jobs > JOBS && runs > 1)
        && let Some((record, count)) = oldest_first.next()
    {
        record.remove();
        purge(client, record.batch).await?;
        (has_purged, jobs, runs) = (true, jobs - count, runs - 1);
    }
    while size(client, store).await? > most_bytes {
        // The files of what was purged above may make enough room.
        if !std::mem::take(&mut has_purged) {
            let Some((record, _)) = oldest_first.next() else { break };
            record.remove();
            purge(client, record.batch).await?;
        }
        server.service.remove_unused_files().await.map_err(|error| Exit::Server.because(error))?;
    }
    Ok(())
}
