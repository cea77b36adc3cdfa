//! Decides when each space's unused files are removed.

use crate::blocking::blocking;
use crate::registry::{NamedSpace, Registry};
use space_core::error::Result;
use space_core::state_machine::{BackgroundTask, GetInfo, IsCleanupDone, RemoveGrants};
use space_store::{Key, Purpose, Table};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// All spaces are collected this often, because pins expire and failed attempts leave files without any signal.
const ROUND: Duration = Duration::from_secs(3600);
/// A collection reads all records, so the collector then sleeps this many times as long as that took. The time for removing
/// files does not count, or each pause would leave more to remove and make the next one longer.
const REST: u32 = 50;

/// The most grants that one commit removes.
const SLICE: usize = 1024;

/// Removes the grants of files that no longer exist, including those left by a crash after a file's removal.
async fn forget_grants(registry: &Arc<Registry>, space: &Arc<NamedSpace>) -> Result<()> {
    let mut keys = Key::new(Table::Grant).all();
    loop {
        let _granting = space.granting.write().await;
        let (store, files, span) = (registry.database.space(space.number), space.files.clone(), keys.clone());
        let (last, gone) = blocking(move || {
            let (records, mut gone) = (store.scan(&span, SLICE)?, Vec::new());
            for (key, _) in &records {
                gone.extend((!files.is_listed(key.name_and_owner()?.0)?).then(|| key.clone()));
            }
            Ok((records.last().map(|(key, _)| key.clone()), gone))
        })
        .await?;
        let Some(last) = last else { return Ok(()) };
        keys.start = last.successor();
        if !gone.is_empty() {
            space.engine.call_after_pending(RemoveGrants(gone)).await?;
        }
    }
}

/// Removes a space's unused files. With `thorough`, it also scans the blob store for what a crash has left there.
/// Returns how long the removal took.
async fn collect(registry: &Arc<Registry>, space: &Arc<NamedSpace>, thorough: bool) -> Result<Duration> {
    let _collecting = space.collecting.lock().await;
    let files = space.files.clone();
    let is_due = blocking(move || files.mark_candidates()).await?;
    if !is_due && !thorough {
        return Ok(Duration::ZERO);
    }
    space.engine.call_after_pending(GetInfo).await?;
    let files = space.files.clone();
    blocking(move || if is_due { files.keep_referenced() } else { Ok(()) }).await?;
    loop {
        let (registry, space) = (registry.clone(), space.clone());
        let remove = move || {
            let lock_files = if is_due { Some(registry.lock_files(Purpose::RemovingFiles)?) } else { None };
            let began = Instant::now();
            let (files, took) = (space.files.remove_candidates()?, began.elapsed());
            tracing::debug!(space = space.name, files, "removed unused files");
            drop(lock_files);
            if thorough { space.files.sweep().map(|()| took) } else { Ok(took) }
        };
        match blocking(remove).await {
            Err(error) if error.is_busy() => tokio::time::sleep(Duration::from_secs(1)).await,
            removed => return removed,
        }
    }
}

/// Waits until what was purged is deleted, and removes the files that this leaves unused.
pub async fn collect_now(registry: &Arc<Registry>) -> Result<()> {
    for space in registry.all() {
        while !space.engine.call_after_pending(IsCleanupDone).await? {}
        collect(registry, &space, false).await?;
        forget_grants(registry, &space).await?;
    }
    Ok(())
}

/// Runs for ever.
pub async fn run(registry: &Arc<Registry>) {
    let mut next_round = Instant::now();
    loop {
        let (began, all) = (Instant::now(), next_round <= Instant::now());
        let mut removing = Duration::ZERO;
        if all {
            next_round = began + ROUND;
        }
        for space in registry
            .all()
            .into_iter()
            .filter(|space| space.engine.take(BackgroundTask::FileCollection) || all)
        {
            let collected = collect(registry, &space, all).await.map(|took| removing += took);
            if let Err(error) = collected.and(forget_grants(registry, &space).await) {
                tracing::warn!("unused files were not removed: {error}");
            }
        }
        tokio::time::sleep((began.elapsed().saturating_sub(removing) * REST).min(ROUND)).await;
        tokio::time::timeout_at(
            next_round.into(),
            registry.signals.wait_for_work(BackgroundTask::FileCollection),
        )
        .await
        .ok();
    }
}
