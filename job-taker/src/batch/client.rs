//! Makes all calls to the batch system, with a rate limit and a timeout. One query covers all jobs.
//!
//! Batch jobs are identified by name, since a failed submission may still have created one. A stray, which is a batch job that
//! has this taker's name prefix but is not tracked, is cancelled.

use super::scheduler::{BatchError, End, Entry, Refusal, Request, Scheduler, State, classify};
use super::submitter;
use crate::os::account::Account;
use crate::os::tool;
use crate::site::Batch;
use space_client::Backoff;
use space_model::wire::Pending;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::process::Command;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until};

const MINUTE: Duration = Duration::from_secs(60);
/// How long after a submission has timed out its batch job may still appear in the queue.
const LATE_SUBMISSION_WINDOW: Duration = Duration::from_secs(180);

/// Why the taker's batch jobs currently do not get into the queue.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Notice {
    #[error("its submissions wait, since the batch system says: {0}")]
    SubmissionsWait(String),
    #[error("its pilots fail: {0}")]
    PilotsFail(String),
}

pub struct Listing {
    began: Instant,
    entries: Vec<Entry>,
}

impl Listing {
    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Entry> {
        self.entries.iter().filter(move |entry| entry.name == name)
    }

    /// Whether any job of our accounts is running whose name starts with `prefix`.
    pub fn any_runs(&self, prefix: &str) -> bool {
        self.entries.iter().any(|entry| entry.state == State::Running && entry.name.starts_with(prefix))
    }
}

impl Entry {
    pub fn is_active(&self) -> bool {
        !matches!(self.state, State::Ended(_))
    }

    pub fn waits(&self) -> bool {
        matches!(self.state, State::Waiting | State::Stuck)
    }
}

#[derive(Default)]
struct TrackedJobs {
    /// The tracked batch jobs by name. The value is the job's lease in direct mode, and None for a pilot.
    followed: HashMap<String, Option<String>>,
    /// The ids of our untracked batch jobs at the last query.
    strays: HashSet<String>,
    /// The names of the batch jobs to cancel.
    to_cancel: HashSet<String>,
    /// Messages that explain why pilots are sized differently from what the demand asks for.
    resizing: Vec<String>,
    /// Queries continue until one that starts after this time finds no stray batch job.
    sweep_until: Option<Instant>,
}

pub struct BatchClient {
    pub scheduler: Box<dyn Scheduler>,
    pub prefix: String,
    pub notice: watch::Sender<Option<Notice>>,
    /// Why this taker's batch jobs are waiting in the queue.
    pub pending: watch::Sender<Vec<Pending>>,
    settings: Batch,
    accounts: String,
    /// The times of the most recent calls, for the rate limit.
    calls: tokio::sync::Mutex<VecDeque<Instant>>,
    /// Locked during a submission. Holds the earliest time for the next one, and the backoff.
    submissions: tokio::sync::Mutex<(Instant, Backoff)>,
    listing: watch::Sender<Option<Arc<Listing>>>,
    tracked: Mutex<TrackedJobs>,
    has_work: Notify,
    has_cancellations: Notify,
}

impl BatchClient {
    pub fn new(scheduler: Box<dyn Scheduler>, settings: Batch, prefix: String, accounts: String) -> Self {
        Self {
            scheduler,
            prefix,
            notice: watch::Sender::default(),
            pending: watch::Sender::default(),
            settings,
            accounts,
            calls: Default::default(),
            submissions: (Instant::now(), Backoff::up_to(MINUTE)).into(),
            listing: watch::Sender::default(),
            tracked: Mutex::default(),
            has_work: Notify::new(),
            has_cancellations: Notify::new(),
        }
    }

    fn tracked(&self) -> MutexGuard<'_, TrackedJobs> {
        self.tracked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn run(&self, mut command: Command) -> Result<String, BatchError> {
        submitter::clean(&mut command);
        let mut calls = self.calls.lock().await;
        if calls.len() >= self.settings.calls_per_minute.get() as usize {
            sleep_until(calls[0] + MINUTE).await;
            calls.pop_front();
        }
        calls.push_back(Instant::now());
        drop(calls);
        tracing::debug!(command = ?command.as_std().get_args().collect::<Vec<_>>(), "calling {:?}", command.as_std().get_program());
        Ok(tool::run(command, b"", self.settings.timeout).await?)
    }

    /// Whether less than half of the rate limit is used. Calls that can be left out keep the rest for submissions and queries.
    pub async fn has_calls_to_spare(&self) -> bool {
        let recent = self.calls.lock().await.iter().filter(|call| call.elapsed() < MINUTE).count();
        2 * recent < self.settings.calls_per_minute.get() as usize
    }

    pub async fn call(&self, words: &[String]) -> Result<String, BatchError> {
        self.run(tool::command(words)).await
    }

    /// Runs the commands and joins their outputs with empty lines. Only the first command must succeed.
    pub async fn call_all(&self, commands: &[Vec<String>]) -> Result<String, BatchError> {
        let mut printed = Vec::new();
        for command in commands {
            match self.call(command).await {
                Err(error) if printed.is_empty() => return Err(error),
                answer => printed.push(answer.unwrap_or_default().trim_end().to_owned()),
            }
        }
        Ok(printed.join("\n\n"))
    }

    /// Fetches the reasons why jobs wait, on batch systems where that takes a separate command.
    async fn explain(&self, entries: &mut [Entry]) {
        let is_unexplained =
            |entry: &Entry| entry.waits() && entry.reason.is_none() && entry.name.starts_with(&self.prefix);
        let ids: Vec<_> =
            entries.iter().filter(|entry| is_unexplained(entry)).map(|entry| &*entry.id).collect();
        let Some(command) = self.scheduler.reasons(&ids).filter(|_| !ids.is_empty()) else { return };
        let printed = self.call(&command).await.unwrap_or_default();
        for entry in entries.iter_mut().filter(|entry| is_unexplained(entry)) {
            entry.reason = self.scheduler.read_reason(&printed, &entry.id);
        }
    }

    fn show_pending(&self) {
        let (listing, tracked) = (self.listing.borrow().clone(), self.tracked());
        let (mut jobs, mut pilots) = (BTreeMap::<&str, Vec<String>>::new(), BTreeMap::<&str, u64>::new());
        for entry in listing.iter().flat_map(|listing| &listing.entries).filter(|entry| entry.waits()) {
            let reason = entry.reason.as_deref().unwrap_or("no reason is given yet");
            match tracked.followed.get(&entry.name) {
                Some(Some(lease)) => jobs.entry(reason).or_default().push(lease.clone()),
                Some(None) => *pilots.entry(reason).or_default() += 1,
                None => {}
            }
        }
        let pilots = pilots.into_iter().map(|(reason, count)| match count {
            1 => format!("a pilot waits in the batch system: {reason}"),
            _ => format!("{count} pilots wait in the batch system: {reason}"),
        });
        let of_pilots =
            pilots.chain(tracked.resizing.clone()).map(|reason| Pending { reason, leases: Vec::new() });
        let of_jobs = jobs.into_iter().map(|(reason, leases)| Pending { reason: reason.into(), leases });
        let now: Vec<_> = of_pilots.chain(of_jobs).collect();
        self.pending.send_if_modified(|shown| std::mem::replace(shown, now) != *shown);
    }

    /// Publishes why some jobs get no pilot, and why pilots are sized differently from what the demand asks for.
    pub fn note_pilots(&self, failure: Option<&str>, resizing: Vec<String>) {
        match failure {
            Some(_) if matches!(*self.notice.borrow(), Some(Notice::SubmissionsWait(_))) => {}
            Some(why) => self.set_notice(Notice::PilotsFail(why.into())),
            None => self.clear_notice(|notice| matches!(notice, Notice::PilotsFail(_))),
        }
        self.tracked().resizing = resizing;
        self.show_pending();
    }

    pub async fn query(&self) -> Result<Arc<Listing>, BatchError> {
        let (began, command) = (Instant::now(), self.scheduler.list(&self.accounts));
        let printed = self.call(&command).await?;
        let unreadable = || {
            format!(
                "{} printed {:?}, which is not a list of jobs",
                command[0],
                space_model::text::excerpt(&printed)
            )
        };
        let mut entries =
            self.scheduler.read_list(&printed).ok_or_else(|| BatchError::Failed(unreadable()))?;
        self.explain(&mut entries).await;
        let listing = Arc::new(Listing { began, entries });
        self.listing.send_replace(Some(listing.clone()));
        self.show_pending();
        Ok(listing)
    }

    /// Waits for the result of a query that started after `time`. Keeps waiting while queries fail.
    pub async fn listing_after(&self, time: Instant) -> Arc<Listing> {
        let mut listings = self.listing.subscribe();
        loop {
            if let Some(listing) = listings.borrow_and_update().clone().filter(|listing| listing.began > time)
            {
                return listing;
            }
            listings.changed().await.ok();
        }
    }

    /// The numbers of waiting and of running jobs of our accounts at a recent query, whoever submitted them.
    pub async fn counts(&self) -> (usize, usize) {
        if self
            .listing
            .borrow()
            .as_ref()
            .is_none_or(|listing| listing.began.elapsed() > 2 * self.settings.poll)
        {
            self.query().await.ok();
        }
        let listing = self.listing.borrow();
        let entries = || listing.iter().flat_map(|listing| &listing.entries);
        (
            entries().filter(|entry| entry.waits()).count(),
            entries().filter(|entry| entry.state == State::Running).count(),
        )
    }

    pub fn ours<'a>(&'a self, listing: &'a Listing) -> impl Iterator<Item = &'a Entry> {
        listing.entries.iter().filter(|entry| entry.is_active() && entry.name.starts_with(&self.prefix))
    }

    /// Whether any of this taker's batch jobs may still be in the batch system.
    pub fn has_submitted(&self) -> bool {
        let tracked = self.tracked();
        !tracked.followed.is_empty() || !tracked.strays.is_empty() || tracked.sweep_until.is_some()
    }

    pub fn follow(&self, name: &str, lease: Option<&str>) {
        self.tracked().followed.insert(name.into(), lease.map(String::from));
        self.has_work.notify_one();
    }

    pub fn forget(&self, name: &str) {
        self.tracked().followed.remove(name);
        self.show_pending();
        self.start_sweeping();
    }

    /// Starts tracking all adopted batch jobs in one step, so that a sweep cannot cancel some of them as strays.
    pub fn take_over<'a>(&self, names: impl Iterator<Item = &'a String>) {
        self.tracked().followed.extend(names.map(|name| (name.clone(), None)));
        self.start_sweeping();
    }

    fn start_sweeping(&self) {
        let mut tracked = self.tracked();
        tracked.sweep_until = tracked.sweep_until.max(Some(Instant::now()));
        self.has_work.notify_one();
    }

    /// Cancels what the queue lists under this name. The id from the submission is not used: a site's wrapper may print any
    /// number.
    pub fn cancel(&self, name: &str) {
        self.tracked().to_cancel.insert(name.into());
        self.has_cancellations.notify_one();
    }

    /// Errors are ignored, since the next sweep tries again. Some batch systems also report an error for a job that has just
    /// ended.
    pub async fn cancel_now(&self, ids: Vec<String>) {
        for ids in ids.chunks(500) {
            self.call(&[&self.scheduler.cancel(), ids].concat())
                .await
                .inspect_err(|error| tracing::debug!("{error}"))
                .ok();
        }
    }

    /// Raises the time limit of the running batch job with this name. As for cancelling, its id comes from the queue.
    pub async fn extend(&self, name: &str, time: Duration) -> Result<(), BatchError> {
        let listing = self.query().await?;
        let command = listing
            .named(name)
            .find(|entry| entry.is_active())
            .and_then(|entry| self.scheduler.extend(&entry.id, time))
            .ok_or_else(|| BatchError::Failed("the batch system has no command for that".into()))?;
        self.call(&command).await.map(drop)
    }

    pub async fn query_end(&self, id: &str, is_stuck: bool) -> Option<End> {
        self.scheduler.parse_end(&self.call_all(&self.scheduler.query_end(id, is_stuck)).await.ok()?)
    }

    /// Checks a job that looks stuck. Returns Ok if it could start after all, the reason if it cannot, and None if that is
    /// unknown.
    pub async fn check_stuck(&self, entry: &Entry, request: &Request) -> Option<Result<(), Refusal>> {
        let printed = self.call_all(&self.scheduler.check_stuck(&entry.id)).await.ok()?;
        self.scheduler.parse_stuck_check(&printed, entry.reason.as_deref().unwrap_or_default(), request)
    }

    async fn call_in(
        &self,
        words: &[String],
        folder: &Path,
        account: Option<&Account>,
    ) -> Result<String, BatchError> {
        let mut command = tool::command(words);
        submitter::place(&mut command, folder, account)?;
        self.run(command).await
    }

    /// Asks whether the batch system would accept this request, and returns what it prints. None if it has no dry run.
    pub async fn dry_run(
        &self,
        request: &Request,
        account: Option<&Account>,
    ) -> Option<Result<String, BatchError>> {
        let request = Request { name: "trial".into(), ..request.clone() };
        Some(self.call_in(&self.scheduler.dry_run(&request)?, "/".as_ref(), account).await)
    }

    /// Whether a request is refused because of its size, which is assumed if a minimal request passes a dry run.
    async fn is_too_large(&self, request: &Request, account: Option<&Account>) -> bool {
        matches!(self.dry_run(&Request::smallest(request.options.clone()), account).await, Some(Ok(_)))
            && self
                .dry_run(request, account)
                .await
                .is_some_and(|asked| asked.is_err_and(|why| why.is_vague()))
    }

    /// Makes one submission, from the folder with the script. After a temporary refusal, all submissions back off.
    pub async fn submit(&self, request: &Request, account: Option<&Account>) -> Result<String, BatchError> {
        let mut turn = self.submissions.lock().await;
        sleep_until(turn.0).await;
        let earlier = self
            .tracked()
            .sweep_until
            .replace(Instant::now() + self.settings.timeout + LATE_SUBMISSION_WINDOW);
        let no_id = |printed: &str| {
            format!(
                "the submission printed no job's id, but {:?}",
                space_model::text::excerpt(printed.trim())
            )
        };
        let mut submitted = self
            .call_in(&self.scheduler.submit(request), &request.folder, account)
            .await
            .and_then(|printed| self.scheduler.read_id(&printed).ok_or_else(|| classify(&no_id(&printed))));
        if let Err(error @ BatchError::QueueFull(message)) = &submitted
            && error.is_vague()
            && self.is_too_large(request, account).await
        {
            submitted = Err(Refusal::from(message.as_str()).into());
        }
        if !matches!(submitted, Err(BatchError::Unreachable(_))) {
            self.tracked().sweep_until = earlier.max(Some(Instant::now()));
        }
        match &submitted {
            Err(BatchError::QueueFull(message) | BatchError::Unreachable(message)) => {
                turn.0 = Instant::now() + self.settings.poll / 5 + turn.1.pause();
                self.set_notice(Notice::SubmissionsWait(message.clone()));
            }
            _ => self.clear_notice(|notice| matches!(notice, Notice::SubmissionsWait(_))),
        }
        if submitted.is_ok() {
            turn.1 = Backoff::up_to(MINUTE);
        }
        submitted
    }

    fn set_notice(&self, complaint: Notice) {
        if self.notice.send_if_modified(|notice| notice.replace(complaint.clone()) != *notice) {
            tracing::warn!("{complaint}");
        }
    }

    fn clear_notice(&self, is_over: fn(&Notice) -> bool) {
        self.notice.send_if_modified(|notice| notice.take_if(|notice| is_over(notice)).is_some());
    }

    /// Cancels stray batch jobs. A running one may be about to exit, so it is cancelled only if the next query still lists it.
    fn sweep(&self, listing: &Listing) {
        let mut tracked = self.tracked();
        let strays: Vec<_> =
            self.ours(listing).filter(|entry| !tracked.followed.contains_key(&entry.name)).collect();
        let earlier =
            std::mem::replace(&mut tracked.strays, strays.iter().map(|entry| entry.id.clone()).collect());
        tracked.sweep_until.take_if(|until| strays.is_empty() && *until < listing.began);
        drop(tracked);
        strays
            .iter()
            .filter(|entry| entry.state != State::Running || earlier.contains(&entry.id))
            .for_each(|entry| self.cancel(&entry.name));
    }

    /// Polls the queue and carries out cancellations, for as long as the taker runs.
    pub async fn serve(self: Arc<Self>) {
        let querying = async {
            let mut failure = None;
            loop {
                sleep(self.settings.poll).await;
                while !self.has_submitted() {
                    self.has_work.notified().await;
                }
                let outcome = self
                    .query()
                    .await
                    .map(|listing| self.sweep(&listing))
                    .err()
                    .map(|error| error.to_string());
                if let Some(error) = outcome.as_ref().filter(|_| outcome != failure) {
                    tracing::warn!("the state of the batch jobs is unknown: {error}");
                }
                failure = outcome;
            }
        };
        let cancelling = async {
            loop {
                self.has_cancellations.notified().await;
                sleep(Duration::from_millis(100)).await;
                let names = std::mem::take(&mut self.tracked().to_cancel);
                let Ok(listing) = self.query().await else { continue };
                let to_cancel = self.ours(&listing).filter(|entry| names.contains(&entry.name));
                self.cancel_now(to_cancel.map(|entry| entry.id.clone()).collect()).await;
            }
        };
        tokio::join!(querying, cancelling);
    }
}
