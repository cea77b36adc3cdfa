//! Presents the log as a history of events: jobs' changes of Status, and remarks on batches and takers.

use crate::caller::Caller;
use crate::error::Result;
use crate::store::{Tx, decode, encode};
use crate::table::{Finished, JobTable, Note, Selection, result_key};
use crate::tuples::{Budget, Change, Event, EventKinds, Log, Rank, Space};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::job::{Outcome, Status};
use space_model::wire::{History, HistoryEvent};

/// The most bytes that an event keeps of a reason or a name.
const DETAIL_BYTES: usize = 300;

#[derive(Serialize, Deserialize)]
pub struct Remark {
    pub event: HistoryEvent,
    /// The owners who may see it. None means everybody.
    audience: Option<Vec<String>>,
}

/// Which events to show.
#[derive(Default)]
pub struct Wanted {
    pub after: u64,
    pub since: Timestamp,
    pub batch: Option<u64>,
    /// Leaves out the jobs' changes of Status.
    pub notable: bool,
    /// Returns the latest events instead of the earliest.
    pub latest: bool,
    pub max: usize,
}

fn detail(text: &str) -> String {
    text[..text.floor_char_boundary(DETAIL_BYTES)].into()
}

impl Remark {
    pub fn on_taker(kind: &str, taker: &str, audience: Option<Vec<String>>) -> Self {
        Self {
            event: HistoryEvent { kind: kind.into(), taker: Some(taker.into()), ..HistoryEvent::default() },
            audience,
        }
    }

    pub fn on_batch(kind: &str, batch: u64, owner: &str) -> Self {
        let (batch, audience) = (Some(batch), Some(vec![owner.into()]));
        let event =
            HistoryEvent { kind: kind.into(), batch, owner: Some(owner.into()), ..HistoryEvent::default() };
        Self { event, audience }
    }

    pub fn because(mut self, text: Option<&str>) -> Self {
        self.event.detail = text.map(detail);
        self
    }

    pub fn of_jobs(mut self, jobs: u64) -> Self {
        self.event.jobs = Some(jobs);
        self
    }

    pub fn log(self, space: &mut Space) -> Result<()> {
        if !space.log.is_off {
            space.log.append(Event::Remark(encode(&self)?));
        }
        Ok(())
    }
}

/// Makes a remark on a batch. If only some of its jobs are selected, the remark names the first.
pub fn remark_on(table: &JobTable, kind: &str, selection: &Selection) -> Result<Remark> {
    let batch = table.batch(selection.batch)?;
    let mut remark = Remark::on_batch(kind, batch.id, &batch.header.owner);
    remark.event.job = (selection.ranks != batch.ranks()).then(|| batch.job_id(*selection.ranks.start()));
    Ok(remark)
}

/// Makes an event about a job. None if the job is purged, hidden from the caller, or filtered out.
fn about(table: &JobTable, rank: Rank, caller: &Caller, wanted: &Wanted, kind: &str) -> Option<HistoryEvent> {
    let batch = table.find_batch(rank).filter(|_| table.status(rank).is_some())?;
    (caller.sees(&batch.header.owner) && wanted.batch.is_none_or(|id| id == batch.id)).then(|| HistoryEvent {
        kind: kind.into(),
        owner: Some(batch.header.owner.clone()),
        batch: Some(batch.id),
        job: Some(batch.job_id(rank)),
        ..HistoryEvent::default()
    })
}

fn tell_note(
    table: &JobTable,
    tx: &Tx<'_>,
    note: Note,
    (caller, wanted): (&Caller, &Wanted),
    budget: &mut Budget,
) -> Result<Option<HistoryEvent>> {
    let about = |rank, status| {
        let kind = match status {
            Status::Waiting => "job-waiting",
            Status::New => "job-queued",
            Status::Submitted => "job-taken",
            Status::Done => "job-done",
        };
        about(table, rank, caller, wanted, kind)
    };
    let ended = |outcome: Outcome, reason: Option<&str>, event| HistoryEvent {
        outcome: Some(outcome),
        detail: reason.map(detail),
        ..event
    };
    Ok(match note {
        Note::New(_) => None,
        Note::Many(status, ranks) => ranks.min().and_then(|rank| about(rank, status)),
        Note::Live(rank, status, attempts, taker) => about(rank, status).map(|event| HistoryEvent {
            attempt: taker.is_some().then_some(attempts),
            taker,
            ..event
        }),
        Note::Results(id, position) => {
            let batch = table.batches.get(&id).filter(|batch| caller.sees(&batch.header.owner));
            let Some(batch) = batch.filter(|_| wanted.batch.is_none_or(|wanted| wanted == id)) else {
                return Ok(None);
            };
            if let Some(bulk) = batch.details.bulks.get(&position) {
                let event = bulk.ranks.min().and_then(|rank| about(rank, Status::Done));
                return Ok(event.map(|event| ended(bulk.outcome, Some(&bulk.reason), event)));
            }
            let Some(bytes) = tx.bytes(&result_key(id, position))? else { return Ok(None) };
            budget.spend(10 + bytes.len() / 64);
            let finished: Finished = decode(&bytes)?;
            about(batch.rank(finished.index), Status::Done).map(|event| HistoryEvent {
                taker: finished.taker().map(String::from),
                attempt: finished.last.as_ref().map(|(attempt, _)| attempt.number),
                ..ended(finished.outcome, finished.result.reason.as_deref(), event)
            })
        }
    })
}

pub fn list_events(
    table: &JobTable,
    tx: &Tx<'_>,
    log: &Log,
    caller: &Caller,
    wanted: &Wanted,
) -> Result<History> {
    log.check_id(wanted.after)?;
    let least = if wanted.notable { EventKinds::Remarks } else { EventKinds::Others };
    let mut records = log.history(wanted.after, wanted.since).filter(|extent| extent.interest >= least);
    let (mut events, mut cursor, mut budget) = (Vec::new(), log.last_id(), Budget::slices(8));
    let mut has_given_up = false;
    while let Some(extent) = if wanted.latest { records.next_back() } else { records.next() } {
        let ((mut id, logged), mut told) = (extent.read(tx)?, Vec::new());
        budget.spend(20 + logged.len());
        for event in logged {
            id += event.count();
            let event = match event {
                _ if id <= wanted.after => None,
                Event::Remark(bytes) => {
                    let Remark { event, audience } = decode(&bytes)?;
                    let is_seen = audience.is_none_or(|owners| owners.iter().any(|owner| caller.sees(owner)));
                    Some(event)
                        .filter(|event| is_seen && (wanted.batch.is_none() || wanted.batch == event.batch))
                }
                Event::Others(Change::Update, count, note) if !wanted.notable => {
                    tell_note(table, tx, decode(&note)?, (caller, wanted), &mut budget)?
                        .map(|event| HistoryEvent { jobs: (count > 1).then_some(count), ..event })
                }
                _ => None,
            };
            told.extend(event.map(|event| HistoryEvent { id, time: extent.time, ..event }));
        }
        if wanted.latest {
            told.reverse();
        }
        events.extend(told);
        if events.len() >= wanted.max || !budget.spend(1) {
            let reached = events.get(wanted.max - 1).map_or(extent.last, |event| event.id);
            cursor = if wanted.latest { cursor } else { reached };
            has_given_up = wanted.latest && events.len() < wanted.max;
            break;
        }
    }
    events.truncate(wanted.max);
    events.sort_by_key(|event| event.id);
    let missed = (1..log.history_floor()).contains(&wanted.after);
    Ok(History { events, cursor, complete: cursor == log.last_id() && !has_given_up, missed })
}
