//! Runs a job as a batch job of its own (direct mode). The head node stages its files in a folder that the compute nodes see.

use super::allocation::Allocation;
use super::folder::Purpose;
use super::mailbox::{Mailbox, NodeTask, OUTCOME, Outcome, STREAMS, WITHDRAWN, WRITING};
use super::scheduler::{BatchError, End, Request};
use super::tuner::{self, Turn};
use super::{AdoptableJob, Cluster, hostfile};
use crate::executor::messages::{Captured, Ended, Launch, Update, spill_path};
use crate::executor::{Backend, JobContext, Staging};
use crate::os::processes::FileId;
use crate::site::policy::Policy;
use crate::staging::Staged;
use futures_util::future::BoxFuture;
use space_client::{Stop, Stream};
use space_model::job::{Cause, JobResult};
use space_model::spec::{Offer, Tuned};
use space_model::wire::Assignment;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

const FOLDER: &str = "job";
/// The job's run number in the spawner on the compute node, which runs only this job.
pub const RUN: u64 = 1;
/// How long after the grace period a batch job may take to obey a stop order before it is cancelled.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Intent {
    Run,
    Withdraw,
    Stop,
}

#[derive(Clone)]
pub struct BatchJob {
    allocation: Arc<Allocation>,
    assignment: Arc<Assignment>,
    policy: Arc<Policy>,
    /// Set after staging, if the job has a range of processes.
    tuned: OnceLock<Tuned>,
    turn: Arc<Mutex<Option<Turn>>>,
    /// Set if an earlier taker has already staged the job's inputs.
    staged: Option<Arc<Staged>>,
    intent: watch::Sender<Intent>,
}

fn stream_file(stream: Stream) -> String {
    spill_path(Path::new(STREAMS), RUN, stream.name()).to_string_lossy().into()
}

fn unstarted(cause: Cause, reason: impl Into<String>) -> Ended {
    Ended::unstarted(JobResult::failure(cause, reason), true)
}

/// What the batch system is asked for.
pub fn request_for(cluster: &Cluster, job: &Assignment, offer: &Offer, tuned: Option<Tuned>) -> Request {
    let needs = job.spec.needs().with_processes(tuned.map(|tuned| tuned.processes));
    let (site, layout) = (&cluster.site, needs.layout(offer));
    let limit = site.time_limit(needs.time, tuned);
    Request {
        nodes: layout.map_or(1, |layout| layout.nodes),
        share: needs.share(offer),
        per_node: layout.map(|layout| layout.per_node),
        is_exclusive: needs.exclusive,
        time: limit.map(|limit| limit + site.grace() + Tuned::MARGIN).or(site.batch.time),
        options: cluster.options(&needs.tags),
        ..Request::default()
    }
}

impl BatchJob {
    fn new(
        cluster: &Arc<Cluster>,
        adopted: Option<(String, Staged)>,
        job: &Assignment,
        policy: &Arc<Policy>,
    ) -> Self {
        let (name, staged) = adopted.unzip();
        let allocation = Allocation::new(cluster, name, policy.account(&job.owner));
        cluster.client.follow(&allocation.folder.name, Some(&job.lease));
        Self {
            allocation,
            assignment: job.clone().into(),
            policy: policy.clone(),
            tuned: OnceLock::new(),
            turn: Arc::default(),
            staged: staged.map(Arc::new),
            intent: watch::Sender::new(Intent::Run),
        }
    }

    pub fn adopt(
        AdoptableJob(cluster, name, job, staged, tuned): AdoptableJob,
        policy: &Arc<Policy>,
    ) -> (Assignment, Self) {
        let mut adopted = Self::new(&cluster, Some((name, staged)), &job, policy);
        adopted.tuned = tuned.map(OnceLock::from).unwrap_or_default();
        (*job, adopted)
    }

    fn request(&self) -> Request {
        request_for(&self.allocation.cluster, &self.assignment, &self.policy.offer, self.tuned())
    }

    /// Picks the number of processes, if the job has a range of them.
    async fn tune(&self) {
        let (job, offer) = (&*self.assignment, &self.policy.offer);
        let Some(widest) = Tuned::widest(job, offer) else { return };
        let tuning =
            tuner::tune(&self.allocation.cluster, job, (offer, self.allocation.folder.account.as_ref()));
        let (tuned, turn) = Box::pin(tuning).await.unwrap_or((widest, None));
        self.tuned.get_or_init(|| tuned);
        self.set_turn(turn);
    }

    fn set_turn(&self, turn: Option<Turn>) {
        *self.turn.lock().unwrap_or_else(PoisonError::into_inner) = turn;
    }

    /// Hands the job back if a reduced request may be why it failed. It then runs again with all that it asked for.
    fn excuse(&self, result: &mut JobResult) {
        let is_excused = self.tuned().is_some_and(|tuned| match result.cause {
            Some(Cause::Time | Cause::Start) => tuned.is_reduced(),
            Some(Cause::Memory | Cause::Limit) => tuned.is_narrowed,
            _ => false,
        });
        if is_excused {
            let (job, reason) = (&self.assignment.id, &result.reason);
            tracing::info!(job, reason, "its tuned request has failed, so it goes back for a full one");
            self.allocation.cluster.tuner.note_failure(&self.assignment);
            result.cause = Some(Cause::Released);
        }
    }

    /// Completes if the job is withdrawn or stopped before it has started.
    async fn withdrawal(&self) -> Ended {
        if self.intent.subscribe().wait_for(|intent| *intent > Intent::Run).await.is_err()
            || !self.allocation.folder.withdraw().await
        {
            std::future::pending().await
        }
        self.allocation.cancel();
        unstarted(Cause::Released, "it had not started")
    }

    /// Waits for a stop request, passes it to the batch job, and then cancels that repeatedly. Never completes.
    async fn stopping(&self) -> Ended {
        self.intent.subscribe().wait_for(|intent| *intent == Intent::Stop).await.ok();
        self.allocation.folder.order(Stop::Now).await;
        loop {
            tokio::time::sleep(self.allocation.cluster.site.grace() + STOP_TIMEOUT).await;
            self.allocation.cancel();
        }
    }

    /// Reads the outcome from the mailbox. Any files that it names are dropped, since only the taker's staging may add those.
    async fn outcome(&self) -> io::Result<Outcome> {
        let mut outcome: Outcome =
            self.allocation.folder.with_mailbox(|mailbox| mailbox.get(OUTCOME)).await?;
        let result = &mut outcome.ended.result;
        (result.stdout, result.stderr, result.files, result.site_job_id) = Default::default();
        outcome.ended.folder_left = true;
        Ok(outcome)
    }

    /// Waits for the job's outcome in the mailbox. If the batch system may have killed the job, this keeps waiting, so that the
    /// batch system's own report decides the cause.
    async fn reports(&self, id: &str, updates: &mpsc::UnboundedSender<Update>) -> Ended {
        let (began, mut is_announced) = (Instant::now(), false);
        loop {
            let listing = self.allocation.folder.look().await;
            if listing.claim.as_deref() == Some(WITHDRAWN) {
                return unstarted(Cause::Released, "it had not started");
            } else if let Some(claim) = listing.claim.clone().filter(|_| !is_announced) {
                is_announced = updates
                    .send(Update::Dispatched(if claim == "unknown" { id.into() } else { claim }))
                    .is_ok();
            }
            if listing.has(OUTCOME)
                && let Ok(Outcome { ended, was_interrupted }) = self.outcome().await
                && (!was_interrupted
                    && (ended.result.signal != Some(libc::SIGKILL) || ended.result.cause.is_some())
                    || *self.intent.borrow() == Intent::Stop)
            {
                return ended;
            }
            tokio::time::sleep(
                (began.elapsed() / 10).clamp(Duration::from_millis(100), Duration::from_secs(2)),
            )
            .await;
        }
    }

    /// Adds the requested time to a refusal. It includes our margin, which explains why a job at exactly the queue's limit is
    /// refused.
    fn explained(&self, error: BatchError) -> String {
        match (&error, self.request().time) {
            (BatchError::Refused(refusal), Some(time)) if refusal.may_be_about_time() => format!(
                "{refusal}; with the time to end the job, it asked for {}",
                space_model::units::format_duration(time)
            ),
            _ => error.to_string(),
        }
    }

    /// Derives the job's result from the way its batch job ended.
    async fn result_from_end(&self, id: &str, end: End) -> Ended {
        let (said, has_started) =
            (self.allocation.folder.log_tail().await, !self.allocation.folder.withdraw().await);
        let ended_by_itself = matches!(end, End::Exited | End::Unknown);
        let (cause, what) = match end {
            _ if *self.intent.borrow() == Intent::Stop => (Cause::Cancelled, "was cancelled".into()),
            End::Unstarted(why) => (Cause::Start, format!("cannot start: {}", self.explained(why.into()))),
            End::Exited if !has_started => {
                let folder = self.allocation.cluster.site.work();
                (
                    Cause::Start,
                    format!(
                        "ended before its job began; the compute nodes must see {} and job-taker",
                        folder.display()
                    ),
                )
            }
            End::Time if has_started => (Cause::Time, end.to_string()),
            End::Memory if has_started => (Cause::Memory, end.to_string()),
            End::Limit(_) if has_started => (Cause::Limit, end.to_string()),
            End::Unknown | End::Lost(_) => (Cause::Lost, end.to_string()),
            _ => (Cause::Lost, End::Exited.to_string()),
        };
        let mut reason = format!(
            "its batch job {id} {what}{}",
            said.map(|said| format!("; it printed: {said}")).unwrap_or_default()
        );
        if !has_started {
            return unstarted(cause, reason);
        }
        let mut ended = match self.outcome().await {
            Ok(Outcome { ended, was_interrupted: false })
                if ended.result.signal != Some(libc::SIGKILL) || ended_by_itself =>
            {
                return ended;
            }
            Ok(outcome) => outcome.ended,
            Err(error) => {
                if self.allocation.folder.look().await.has(OUTCOME) {
                    reason = format!("{reason}; {error}");
                }
                let written = self.allocation.folder.with_mailbox(|mailbox| {
                    Ok([Stream::Stdout, Stream::Stderr]
                        .map(|stream| mailbox.open(&stream_file(stream)).is_ok()))
                });
                let [stdout, stderr] = written
                    .await
                    .unwrap_or_default()
                    .map(|is_there| Captured { bytes: (!is_there).then(Default::default), dropped: 0 });
                Ended { result: JobResult::default(), stdout, stderr, folder_left: true, remains: None }
            }
        };
        (ended.result.cause, ended.result.reason) = (Some(cause), Some(reason));
        ended
    }

    async fn submit_and_wait(&self, mut launch: Launch, updates: &mpsc::UnboundedSender<Update>) -> Ended {
        let cluster = &self.allocation.cluster;
        // The batch job already runs as the account.
        (launch.run, launch.account, launch.keep_folder) = (RUN, None, true);
        launch.epilogue.iter_mut().for_each(|epilogue| epilogue.account = None);
        let (mut site, (id_variable, others)) = (cluster.nodes_site(), cluster.client.scheduler.variables());
        let passed = cluster
            .site
            .pass_env
            .iter()
            .map(String::as_str)
            .chain([id_variable])
            .chain(others.iter().copied());
        site.insert("pass_env".into(), passed.collect::<Vec<_>>().into());
        let (spec, request) = (&self.assignment.spec, self.request());
        let task = NodeTask::Job {
            launch: launch.into(),
            has_checkpoints: !spec.recovery.checkpoint.is_empty(),
            shared_folders: spec.requires.shared_folders.clone(),
            gpus: request.share.gpus,
            per_node: request.per_node,
        };
        let submitted = self.allocation.submit(request.clone(), (site.to_string(), task)).await;
        self.set_turn(None);
        let id = match submitted {
            Ok(id) => id,
            Err(error) if self.allocation.folder.withdraw().await => {
                return unstarted(
                    Cause::Start,
                    format!("the batch system refuses it: {}", self.explained(error)),
                );
            }
            Err(_) => String::new(),
        };
        updates.send(Update::Queued(id.clone())).ok();
        tokio::select! {
            ended = self.reports(&id, updates) => ended,
            end = self.allocation.end(&request) => self.result_from_end(&self.allocation.folder.id().unwrap_or(id.clone()), end).await,
        }
    }
}

/// A batch job of its own if the site has a cluster, and otherwise the spawner.
pub fn backend_for(
    job: &Assignment,
    cluster: Option<&Arc<Cluster>>,
    context: &JobContext,
) -> Arc<dyn Backend> {
    match cluster {
        Some(cluster) => Arc::new(BatchJob::new(cluster, None, job, &context.policy)),
        None => context.spawner.clone(),
    }
}

impl Backend for BatchJob {
    fn is_remote(&self) -> bool {
        true
    }

    fn folder(&self, _: u64) -> PathBuf {
        self.allocation.folder.path.join(FOLDER)
    }

    fn hostfile(&self) -> Option<PathBuf> {
        Some(self.allocation.folder.mailbox().0.join(hostfile::NAME))
    }

    fn tuned(&self) -> Option<Tuned> {
        self.tuned.get().copied()
    }

    fn stage<'a>(&'a self, staging: Staging<'a>) -> Staging<'a> {
        Box::pin(async move {
            if let Some(staged) = &self.staged {
                return Ok(Staged::clone(staged));
            }
            self.allocation.folder.create(&[FOLDER]).await?;
            let staged = staging.await?;
            self.tune().await;
            self.allocation
                .folder
                .remember(Purpose::Job(
                    Assignment::clone(&self.assignment).into(),
                    staged.clone(),
                    self.tuned(),
                ))
                .await?;
            Ok(staged)
        })
    }

    fn discard(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.allocation.discard())
    }

    fn launch(&self, launch: Launch) -> mpsc::UnboundedReceiver<Update> {
        let ((sender, updates), this) = (mpsc::unbounded_channel(), self.clone());
        tokio::spawn(async move {
            let mut ended = tokio::select! {
                biased;
                () = sender.closed() => return,
                ended = this.withdrawal() => ended,
                ended = this.stopping() => ended,
                ended = this.submit_and_wait(launch, &sender) => ended,
            };
            this.excuse(&mut ended.result);
            sender.send(Update::Ended(Box::new(ended))).ok();
        });
        updates
    }

    fn withdraw(&self, _: u64) {
        self.intent.send_replace(Intent::Withdraw);
    }

    fn stop(&self, _: u64) {
        self.intent.send_replace(Intent::Stop);
    }

    /// Does nothing. A batch job always writes its output to files, so that the output survives a kill by the batch system.
    fn spill(&self, _: u64) {}

    fn open_stream(&self, _: u64, stream: Stream) -> io::Result<std::fs::File> {
        self.allocation.folder.enter(|mailbox| mailbox.open(&stream_file(stream)))
    }

    fn being_written(&self, _: u32) -> Vec<FileId> {
        // On NFS, reading fails if the node replaces the file just then.
        let read = |mailbox: &Mailbox| {
            if mailbox.look()?.has(WRITING) { mailbox.get(WRITING) } else { Ok(Vec::new()) }
        };
        let inodes = (0..5).find_map(|_| self.allocation.folder.enter(read).ok()).unwrap_or_default();
        inodes.into_iter().map(|inode| FileId { device: None, inode }).collect()
    }
}
