//! Manages one pilot from the head node: submits it, renews its token, and watches for its end.

use super::allocation::Allocation;
use super::extension::Extension;
use super::folder::Purpose;
use super::mailbox::{ACCESS, JOINED, NodeTask, WORKED};
use super::plan::{Phase, Size};
use super::scheduler::{BatchError, End, Request};
use super::{Cluster, builds};
use crate::Error;
use crate::executor::JobContext;
use crate::os::account::Account;
use crate::site::ProtectedPaths;
use crate::transfer::retry_through_outage;
use space_client::{Access, Stop};
use space_model::limits;
use space_model::spec::Resources;
use space_model::wire::NewPilotToken;
use std::convert::Infallible;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// How often a queued pilot gets a new token. The token outlasts the pilot's time by three times this.
const RENEWAL: Duration = Duration::from_secs(300);
/// How long it takes until the demand reflects the jobs that a new pilot has taken.
const SETTLING: Duration = Duration::from_secs(2);

/// What a pilot needs to reach the server, and the head node's paths that its staging must not touch.
pub struct PilotAccess {
    context: Arc<JobContext>,
    route: Access,
    protected_paths: ProtectedPaths,
}

impl PilotAccess {
    pub fn new(context: &Arc<JobContext>, route: Access) -> Self {
        Self {
            context: context.clone(),
            route,
            protected_paths: context.staging.path_policy.protected_paths.clone(),
        }
    }
}

/// How a pilot has ended, unless it was refused or has failed.
pub enum PilotOutcome {
    Worked,
    Unused,
    Dismissed,
}

pub struct Pilot {
    pub size: Size,
    /// The pilot is larger than one of the waiting jobs needs, so a smaller one would be useful too.
    may_shrink: bool,
    allocation: Arc<Allocation>,
    /// Set once the pilot is dismissed. True if it must leave even if it has already started.
    dismissal: watch::Sender<Option<bool>>,
    joined: OnceLock<Instant>,
    pub extension: Extension,
    has_worked: AtomicBool,
    is_work_reported: AtomicBool,
}

impl Pilot {
    pub fn new(
        cluster: &Arc<Cluster>,
        adopted: Option<String>,
        account: Option<&Account>,
        (size, may_shrink): (Size, bool),
    ) -> Self {
        let (allocation, dismissal) = (Allocation::new(cluster, adopted, account), watch::Sender::default());
        Self {
            extension: Extension::new(size.time.unwrap_or(cluster.site.pilots.time)),
            size,
            may_shrink,
            allocation,
            dismissal,
            joined: OnceLock::new(),
            has_worked: false.into(),
            is_work_reported: false.into(),
        }
    }

    pub fn phase(&self) -> Phase {
        match self.joined.get() {
            _ if self.dismissal.borrow().is_some() => Phase::Leaving,
            Some(joined) if joined.elapsed() > SETTLING => Phase::Working,
            _ => Phase::Starting,
        }
    }

    pub fn has_joined(&self) -> bool {
        self.joined.get().is_some()
    }

    fn time(&self) -> Duration {
        self.extension.time()
    }

    /// Returns true only once, after the pilot has received its first job.
    pub fn has_begun_to_work(&self) -> bool {
        self.has_worked.load(Relaxed) && !self.is_work_reported.swap(true, Relaxed)
    }

    /// Cancels the pilot if it is still queued. A running pilot drains if `even_started` is set, and otherwise stays.
    pub fn dismiss(&self, even_started: bool) {
        if even_started || self.joined.get().is_none() {
            self.dismissal.send_if_modified(|dismissal| {
                std::mem::replace(dismissal, (*dismissal).max(Some(even_started))) != *dismissal
            });
        }
    }

    pub async fn discard(&self) {
        self.allocation.discard().await;
    }

    async fn handle_dismissal(&self) -> PilotOutcome {
        let mut dismissals = self.dismissal.subscribe();
        loop {
            let dismissal = *dismissals.borrow_and_update();
            match dismissal {
                Some(_) if self.allocation.folder.withdraw().await => {
                    self.allocation.cancel();
                    return PilotOutcome::Dismissed;
                }
                Some(true) => self.allocation.folder.order(Stop::Drain).await,
                Some(false) => {
                    _ = self.dismissal.send_if_modified(|dismissal| {
                        dismissal.take_if(|even_started| !*even_started).is_some()
                    })
                }
                None => {}
            }
            dismissals.changed().await.ok();
        }
    }

    /// Writes a token for the rest of the pilot's time. Returns the token's lifetime if the taker's own token has shortened it.
    async fn write_token(&self, access: &PilotAccess) -> Result<Option<Duration>, BatchError> {
        let left = self.time().saturating_sub(self.joined.get().map_or(Duration::ZERO, Instant::elapsed));
        let life = left + 3 * RENEWAL;
        let wanted = NewPilotToken {
            owner: self.size.owner.clone(),
            expires_seconds: life.min(limits::PILOT_TOKEN_LIFE).as_secs_f64(),
        };
        let info = retry_through_outage(|| access.context.client.pilot_token(&wanted)).await?;
        let renewed = access.route.for_token(&info.token.unwrap_or_default());
        let text = renewed.and_then(|renewed| renewed.space(access.route.space_name()).to_toml())?;
        self.allocation.folder.with_mailbox(|mailbox| mailbox.write(ACCESS, text)).await?;
        let given = info.expires.and_then(|expires| expires.duration_since(info.created).try_into().ok());
        Ok(given.filter(|given| *given + RENEWAL < life))
    }

    async fn renewing(&self, access: &PilotAccess, mut shortened: Option<Duration>) -> PilotOutcome {
        loop {
            sleep(shortened.map_or(RENEWAL, |life| (life / 2).clamp(Duration::from_secs(1), RENEWAL))).await;
            if shortened.is_some() || self.joined.get().is_none() {
                shortened = self
                    .write_token(access)
                    .await
                    .inspect_err(|error| tracing::warn!("a pilot gets no new token: {error}"))
                    .unwrap_or(Some(RENEWAL));
            }
        }
    }

    /// Gets the pilot more time whenever its jobs need it, with a token and a record to match.
    async fn extending(&self, access: &PilotAccess) -> Infallible {
        loop {
            let time = self.extension.next(&self.allocation).await;
            let record = Purpose::Pilot(Size { time: Some(time), ..self.size.clone() });
            self.allocation.folder.remember(record).await.unwrap_or_else(|error| tracing::warn!("{error}"));
            while let Err(error) = self.write_token(access).await {
                tracing::warn!("a pilot gets no new token: {error}");
                sleep(RENEWAL).await;
            }
        }
    }

    /// Waits until all of the pilot's nodes have reported their exit. Returns the error of one of them, if any.
    async fn wait_for_exit(&self) -> Option<BatchError> {
        let began = Instant::now();
        loop {
            let listing = self.allocation.folder.look().await;
            if listing.has(JOINED) && self.joined.set(Instant::now()).is_ok() {
                tracing::info!(id = self.allocation.folder.id(), "a pilot has started");
            }
            self.has_worked.store(listing.has(WORKED), Relaxed);
            if listing.exit_files().len() as u64 >= self.size.nodes {
                return self.allocation.folder.node_error().await;
            }
            sleep((began.elapsed() / 10).clamp(Duration::from_millis(200), Duration::from_secs(1))).await;
        }
    }

    fn site(&self) -> String {
        let cluster = &self.allocation.cluster;
        let mut site = cluster.nodes_site();
        site.insert(
            "tags".into(),
            cluster.site.tags.iter().chain(&self.size.tags).cloned().collect::<Vec<_>>().into(),
        );
        // A node may lack the programs that only its head node runs.
        let runtimes: Vec<_> = cluster.site.runtimes().iter().map(|runtime| runtime.name()).collect();
        site.insert("runtimes".into(), runtimes.into());
        if let Some(pilots) = site.entry("pilots").or_insert_with(|| toml::Table::new().into()).as_table_mut()
        {
            pilots.insert("time".into(), format!("{}s", self.time().as_secs()).into());
        }
        if let Some(owner) = &self.size.owner {
            // The pilot runs under this owner's own account, so it needs no tighter staging limits than the head node.
            site.extend([
                ("shared_account".into(), true.into()),
                ("owners".into(), vec![owner.clone()].into()),
            ]);
            if let Some(staging) = site
                .entry("staging")
                .or_insert_with(|| toml::Table::new().into())
                .as_table_mut()
                .filter(|_| cluster.site.folders().is_none())
            {
                staging.entry("folders").or_insert_with(|| vec!["/"].into());
            }
        }
        site.to_string()
    }

    async fn submit_and_watch(
        &self,
        access: &PilotAccess,
        task: NodeTask,
    ) -> Result<PilotOutcome, BatchError> {
        let (cluster, Size { nodes, share, tags, .. }) = (&self.allocation.cluster, &self.size);
        let shortened = self.write_token(access).await?;
        let request = Request {
            nodes: *nodes,
            share: *share,
            time: Some(self.time()),
            options: cluster.options(tags),
            ..Request::default()
        };
        let running = async {
            let id = self.allocation.submit(request.clone(), (self.site(), task)).await?;
            tracing::info!(id, nodes, cpus = share.cpus, owner = self.size.owner, "a pilot is submitted");
            let failure = tokio::select! {
                failure = self.wait_for_exit() => failure,
                why = self.allocation.held_by_limit(), if self.may_shrink => return Err(why.into()),
                end = self.allocation.end(&request) => {
                    let said = self.allocation.folder.log_tail().await.map(|said| format!("; it printed: {said}")).unwrap_or_default();
                    let work = cluster.site.work();
                    let what = match end {
                        End::Unstarted(why) => return Err(why.into()),
                        End::Exited => format!("ended early; the compute nodes must see {} and job-taker", work.display()),
                        end => end.to_string(),
                    };
                    Some(BatchError::Failed(format!("batch job {id} {what}{said}")))
                }
            };
            tracing::info!(id, failure = failure.as_ref().map(ToString::to_string), "a pilot has ended");
            match failure {
                _ if self.has_worked.load(Relaxed) => Ok(PilotOutcome::Worked),

                Some(failure) => Err(failure),
                None => Ok(PilotOutcome::Unused),
            }
        };
        tokio::select! {
            outcome = running => outcome,
            never = builds::serve(&access.context, &self.allocation.folder) => match never {},
            never = self.extending(access) => match never {},
            outcome = self.renewing(access, shortened) => Ok(outcome),
        }
    }

    pub async fn run(&self, access: &PilotAccess) -> Result<PilotOutcome, BatchError> {
        let cluster = &self.allocation.cluster;
        let running = async {
            self.allocation.folder.remember(Purpose::Pilot(self.size.clone())).await?;
            let (of, protected_paths) = (cluster.name.clone(), access.protected_paths.clone());
            let task = NodeTask::Pilot {
                of,
                share: self.size.share,
                protected_paths,
                is_shortened: self.size.is_shortened,
                may_extend: self.time() < cluster.site.pilots.longest(),
            };
            self.submit_and_watch(access, task).await
        };
        self.allocation.folder.create(&[]).await?;
        tokio::select! {
            biased;
            outcome = self.handle_dismissal() => Ok(outcome),
            outcome = running => outcome,
        }
    }
}

/// Submits a test batch job with a pilot's time and nodes, to check that it can reach the server.
pub async fn try_reach(
    cluster: &Arc<Cluster>,
    context: &Arc<JobContext>,
    route: Access,
    owner: &str,
) -> Result<(), Error> {
    let (account, access) = (context.policy.account(owner), PilotAccess::new(context, route));
    let size = Size {
        owner: account.map(|_| owner.into()),
        nodes: cluster.pilot_nodes,
        share: Resources { cpus: context.policy.offer.resources.cpus.min(2), ..Resources::default() },
        ..Size::default()
    };
    let pilot = Pilot::new(cluster, None, account, (size, false));
    pilot.allocation.folder.create(&[]).await?;
    match pilot.submit_and_watch(&access, NodeTask::Reach).await {
        Err(BatchError::Refused(why)) => Err(Error::Batch(format!("a pilot is refused: {why}"))),
        outcome => Ok(outcome.map(drop)?),
    }
}
