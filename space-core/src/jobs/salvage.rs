//! Makes a space's batches and jobs consistent again after some of their records were lost.
//!
//! A job whose result is lost shows as FAILED. A batch that lacks a part of its description is removed, and what is left of it is
//! set aside. Unfinished jobs are put on hold, since a record of their cancellation may be lost too.

use super::append::Appended;
use crate::error::Result;
use crate::repair::{Repair, runs};
use crate::store::{Key, Table, decode, encode};
use crate::table::{
    BY_BATCH, Batch, Bulk, Done, Finished, Header, Kept, Live, PageInfo, Purged, Reopening, StoredPage,
    job_key, partition, result_key, run,
};
use crate::tuples::{Rank, Ranks, age_of};
use crate::workflow::listed_jobs;
use serde::de::DeserializeOwned;
use space_model::job::{Cause, Content, JobResult, Outcome, Status};
use std::collections::{BTreeMap, BTreeSet};

fn batch_ids(repair: &Repair<'_>) -> Result<BTreeSet<u64>> {
    let mut ids = BTreeSet::new();
    for table in [Table::Batch].into_iter().chain(BY_BATCH) {
        let mut keys = Key::new(table).all();
        while let Some((key, _)) = repair.store.scan(&keys, 1)?.pop() {
            ids.insert(key.part(0)?);
            keys.start = Key::new(table).number(key.part(0)?).all().end;
        }
    }
    Ok(ids)
}

/// A batch's records in one table, keyed by the number that follows the batch's id in the key.
fn numbered<T: DeserializeOwned>(repair: &Repair<'_>, table: Table, id: u64) -> Result<BTreeMap<u64, T>> {
    let mut records = BTreeMap::new();
    repair.store.each(&Key::new(table).number(id), |key, record| {
        key.part(1).map(|number| _ = records.insert(number, record))
    })?;
    Ok(records)
}

/// The number of a batch's jobs. None if it was not published or its description is incomplete.
fn count_jobs(repair: &Repair<'_>, id: u64, header: &Header) -> Result<Option<u64>> {
    let infos = numbered::<PageInfo>(repair, Table::PageInfo, id)?;
    let pages = numbered::<serde::de::IgnoredAny>(repair, Table::Page, id)?;
    let jobs = |first_page| infos.values().skip(first_page).map(PageInfo::jobs).sum::<u64>();
    let mut last_index = 0;
    repair.store.each(&Key::new(Table::Result).number(id), |_, finished: Finished| {
        last_index = last_index.max(finished.index);
        Ok(())
    })?;
    let is_whole = header.first_rank.is_some()
        && (!infos.is_empty() || header.rare.opening.is_some())
        && infos.keys().eq(pages.keys())
        && infos.keys().copied().eq(0..infos.len() as u64)
        && last_index <= jobs(0)
        && (header.rare.opening.is_some()
            || listed_jobs(repair.store, id)? == header.rare.uploaded_pages.map_or(0, jobs));
    Ok(is_whole.then(|| jobs(0)))
}

fn remove_batch(repair: &mut Repair<'_>, id: u64) -> Result<()> {
    let (store, mut results) = (repair.store, 0);
    store.each(&Key::new(Table::Page).number(id), |_, StoredPage { page, .. }| {
        repair.set_aside(serde_json::json!({"batch": id, "page": page}))
    })?;
    store.each(&Key::new(Table::Result).number(id), |_, Finished { index, outcome, result, .. }| {
        results += 1;
        repair.set_aside(
            serde_json::json!({"job": format!("{id}.{index}"), "outcome": outcome, "result": result}),
        )
    })?;
    repair.report(format_args!(
        "batch {id} lacks a part of its description, so it is removed, and its pages and results ({results}) are set aside"
    ));
    repair.delete(Batch::key(id))?;
    BY_BATCH.into_iter().try_for_each(|table| repair.delete_all(&Key::new(table).number(id)))
}

/// Loads a batch's reopenings, and renumbers them without gaps.
fn load_reopenings(repair: &mut Repair<'_>, batch: &mut Batch) -> Result<()> {
    let table = Key::new(Table::Reopening).number(batch.id);
    let reopenings = numbered::<Reopening>(repair, Table::Reopening, batch.id)?;
    // The next reopening uses their count as its number, so a gap would make it overwrite one.
    repair.delete_all(&table)?;
    for (number, mut reopening) in (0..).zip(reopenings.into_values()) {
        reopening.ranks &= run(batch.ranks());
        repair.put(table.clone().number(number), &reopening)?;
        batch.results = batch.results.max(reopening.position);
        batch.details.reopened |= &reopening.ranks;
        batch.details.reopenings.push(reopening);
    }
    Ok(())
}

/// Adds the missing DONE record for each result, and a failed result for each DONE record that has none. Returns
/// the positions that have a result.
fn repair_results(repair: &mut Repair<'_>, batch: &Batch) -> Result<Ranks> {
    let (store, id, mut positions, mut lost) = (repair.store, batch.id, Ranks::new(), Ranks::new());
    store.each(&Key::new(Table::Result).number(id), |key, mut finished: Finished| {
        let (position, rank) = (key.part(1)?, batch.rank(finished.index));
        if finished.earlier.take_if(|earlier| !positions.contains(*earlier)).is_some() {
            repair.put(key.clone(), &finished)?;
        }
        positions.insert(position);
        if repair.get::<Done>(&job_key(Status::Done, rank))?.is_none_or(|done| done.0 < position) {
            let (taker, size) = (finished.taker().map(String::from), encode(&finished)?.len() as u64);
            let done = Done(position, finished.outcome, taker, size, finished.result.exception);
            repair.put(job_key(Status::Done, rank), &done)?;
        }
        Ok(())
    })?;
    repair.commit()?;
    let (first, last) = batch.ranks().into_inner();
    store.each_in(job_key(Status::Done, first)..job_key(Status::Done, last + 1), |key, done| {
        let (rank, Done(position, ..)) = (key.part(1)?, decode(done)?);
        if positions.insert(position) {
            let reason = "its result was lost when the store was damaged; run it again with `space retry`";
            let (index, outcome, result) =
                (batch.index(rank), Outcome::Failed, JobResult::failure(Cause::Lost, reason));
            let ended = Some(repair.now);
            let finished = Finished {
                index,
                outcome,
                attempts: 0,
                last: None,
                ended,
                result,
                earlier: None,
                reused_from: None,
            };
            repair.put(result_key(id, position), &finished)?;
            repair.put(key.clone(), &Done(position, outcome, None, encode(&finished)?.len() as u64, None))?;
            lost.extend(
                (!batch.is_outdated(rank, position) && !batch.details.purged.ranks.contains(rank))
                    .then_some(index),
            );
        }
        Ok(())
    })?;
    if !lost.is_empty() {
        let jobs = runs(&lost, |index| index.to_string());
        repair.report(format_args!(
            "the results of the jobs {jobs} of batch {id} are lost, so those show as FAILED"
        ));
    }
    repair.commit().map(|()| positions)
}

/// Repairs the records of a batch's jobs. Returns the jobs that have not finished.
fn repair_jobs(repair: &mut Repair<'_>, batch: &mut Batch) -> Result<Ranks> {
    let (store, id) = (repair.store, batch.id);
    batch.details.purged = repair.get::<Purged>(&Key::new(Table::Purged).number(id))?.unwrap_or_default();
    load_reopenings(repair, batch)?;
    let mut positions = repair_results(repair, batch)?;
    let (mut unfinished, (first, last)) =
        (run(batch.ranks()) - &batch.details.purged.ranks, batch.ranks().into_inner());
    store.each_in(job_key(Status::Done, first)..job_key(Status::Done, last + 1), |key, done| {
        if !batch.is_outdated(key.part(1)?, decode::<Done>(done)?.0) {
            unfinished.remove(key.part(1)?);
        }
        Ok(())
    })?;
    for (position, bulk) in numbered::<Bulk>(repair, Table::Bulk, id)? {
        positions.insert_range(position..position + bulk.ranks.len());
        let later = batch.details.reopenings.iter().filter(|reopening| reopening.position >= position);
        unfinished -= later.fold(bulk.ranks, |ranks, reopening| ranks - &reopening.ranks);
    }
    if positions.len() < batch.results.max(batch.details.purged.results).max(positions.max().unwrap_or(0)) {
        batch.details.purged.has_gaps = true;
        repair.put(Key::new(Table::Purged).number(id), &batch.details.purged)?;
    }
    let mut seen = Ranks::new();
    for status in [Status::Submitted, Status::New] {
        store.each_in(job_key(status, first)..job_key(status, last + 1), |key, live| {
            let (rank, mut live) = (key.part(1)?, decode::<Live>(live)?);
            if !unfinished.contains(rank) || !seen.insert(rank) {
                return repair.delete(key.clone());
            }
            live.earlier = repair.get::<Done>(&job_key(Status::Done, rank))?.map(|done| done.0);
            // The attempt may have ended, and the record of that may be lost.
            live.runs.clear();
            repair.delete(key.clone())?;
            repair.put(live.key(rank), &live)
        })?;
    }
    Ok(unfinished)
}

fn repair_batch(repair: &mut Repair<'_>, mut batch: Batch, kept: &BTreeMap<u64, Ranks>) -> Result<()> {
    let (id, unfinished) = (batch.id, repair_jobs(repair, &mut batch)?);
    let is_finished = unfinished.is_empty() && !batch.is_open();
    if batch.header.rare.opening.is_some() {
        repair.report(format_args!(
            "batch {id} was submitted open, so its last appends may be lost; it has {} jobs now",
            batch.count()
        ));
    }
    let header = &mut batch.header;
    if header
        .rare
        .waits
        .iter_mut()
        .fold(false, |was_cut, wait| wait.cut_unless(|id| kept.contains_key(&id)) | was_cut)
    {
        header.rare.barred |= &unfinished;
        repair.report(format_args!(
            "batch {id} waited for a batch that is lost, so none of its jobs can start"
        ));
    }
    header.finished = is_finished.then(|| header.finished.unwrap_or(repair.now));
    if !unfinished.is_empty() {
        let count = unfinished.len();
        repair.report(format_args!("the jobs of batch {id} that have no result ({count}) are on hold; `space release {id}` lets them run"));
    }
    repair.put(Batch::key(id), header)?;
    repair.put(Key::new(Table::Held).number(id), &unfinished)?;
    // An append whose pages are lost must not count as made.
    repair.store.each(&Key::new(Table::Append).number(id), |key, appended: Appended| {
        if *appended.indexes.end() > batch.count() { repair.delete(key.clone()) } else { Ok(()) }
    })?;
    // The digest is rebuilt from the results when it is needed.
    repair.delete(Key::new(Table::Digest).number(id))
}

/// Repairs all batches. Returns the highest age (the sequence part of a rank) that any job has.
pub fn repair_batches(repair: &mut Repair<'_>) -> Result<u64> {
    let (ids, mut kept, mut erased) = (batch_ids(repair)?, BTreeMap::new(), Ranks::new());
    // The index for reuse is rebuilt from the results when it is needed.
    [Table::Reuse, Table::Keyed].into_iter().try_for_each(|table| repair.delete_all(&Key::new(table)))?;
    let batch = |id, header, jobs| {
        let mut batch = Batch::new(id, header);
        batch.extents.push(crate::table::Extent { jobs, values: 0, digest: [0; 2], first_value: 0 });
        batch
    };
    for id in ids.iter().copied() {
        match repair.get::<Header>(&Batch::key(id))? {
            Some(Header { rare, first_rank, .. }) if let Some(jobs) = rare.erasing => {
                let first_rank = first_rank.map(Rank::from);
                first_rank.into_iter().for_each(|first| _ = erased.insert_range(first..first + jobs));
            }
            Some(header) if let Some(jobs) = count_jobs(repair, id, &header)? => {
                kept.insert(id, run(batch(id, header, jobs).ranks()));
            }
            _ => remove_batch(repair, id)?,
        }
    }
    for (id, ranks) in &kept {
        if let Some(header) = repair.get(&Batch::key(*id))? {
            repair_batch(repair, batch(*id, header, ranks.len()), &kept)?;
        }
    }
    repair.commit()?;
    let (store, all) = (repair.store, kept.into_values().fold(Ranks::new(), |all, ranks| all | ranks));
    let mut age = (&all | &erased).iter().map(age_of).max().unwrap_or(0);
    let mut orphans = Ranks::new();
    let by_rank = [Table::Attempt, Table::Checkpoint, Table::Hidden].map(|table| (Key::new(table), 0));
    for (table, part) in [Status::New, Status::Submitted, Status::Done]
        .map(|status| (partition(status), 1))
        .into_iter()
        .chain(by_rank)
    {
        store.each_raw(&table, |key, _| match key.part(part)? {
            rank if all.contains(rank) => Ok(()),
            rank => {
                age = age.max(age_of(rank));
                orphans.extend((!erased.contains(rank)).then_some(rank));
                repair.delete(key.clone())
            }
        })?;
    }
    if !orphans.is_empty() {
        repair.report(format_args!(
            "jobs that had started are gone with their batches (at least {})",
            orphans.len()
        ));
    }
    store.each(&Key::new(Table::JobName), |key, rank: Rank| {
        if all.contains(rank) { Ok(()) } else { repair.delete(key.clone()) }
    })?;
    let mut webhooks = 0;
    store.each_raw(&Key::new(Table::Webhook), |key, _| key.part(0).map(|number| webhooks = number))?;
    repair.raise("webhooks", webhooks)?;
    repair.raise("batches", ids.last().copied().unwrap_or(0))?;
    Ok(age)
}

/// Turns each result that names a lost file into a failure, so that its job can be retried.
pub fn fail_jobs_without_outputs(
    repair: &mut Repair<'_>,
    is_stored: impl Fn(&str) -> Result<bool>,
) -> Result<()> {
    let store = repair.store;
    store.each(&Key::new(Table::Batch), |key, header: Header| {
        let (id, mut failed) = (key.part(0)?, Ranks::new());
        let (is_erased, batch) = (header.rare.erasing.is_some(), Batch::new(id, header));
        store.each(&Key::new(Table::Result).number(id), |key, mut finished: Finished| {
            let mut lost = 0;
            let kept = repair.get::<Kept>(&Kept::key(id, finished.index))?;
            let exists = |hash: &str| {
                if kept.as_ref().is_some_and(|kept| kept.lacks(hash)) { Ok(true) } else { is_stored(hash) }
            };
            for content in finished.result.contents_mut().filter(|_| !is_erased) {
                if !content.hash.as_deref().map_or(Ok(true), exists)? {
                    (*content, lost) = (Content::inline(Vec::new()), lost + 1);
                }
            }
            if lost == 0 {
                return Ok(());
            }
            let reason =
                "an output of it was lost when the store was damaged; run it again with `space retry`";
            finished.result.fail(Cause::Lost, reason);
            if finished.outcome == Outcome::Succeeded {
                finished.outcome = Outcome::Failed;
            }
            let (done_key, position) = (job_key(Status::Done, batch.rank(finished.index)), key.part(1)?);
            if let Some(mut done) = repair.get::<Done>(&done_key)?.filter(|done| done.0 == position) {
                done.1 = finished.outcome;
                failed.insert(finished.index);
                repair.put(done_key, &done)?;
            }
            repair.delete(Key::new(Table::Digest).number(id))?;
            repair.put(key.clone(), &finished)
        })?;
        if !failed.is_empty() {
            let jobs = runs(&failed, |index| index.to_string());
            repair.report(format_args!(
                "outputs of the jobs {jobs} of batch {id} are lost, so those show as FAILED"
            ));
        }
        Ok(())
    })
}
