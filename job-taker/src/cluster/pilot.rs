//! Manages one pilot from the head node: submits it, renews its token, and watches for its end.

use super::Cluster;
use super::allocation::{Allocation, Purpose};
use super::mailbox::{ACCESS, JOINED, NodeTask, WORKED};
use super::node::LACKING;
use super::plan::{Phase, Size};
use super::scheduler::{End, Request};
use crate::host::account::Account;
use crate::job::context::JobContext;
use crate::staging::{ProtectedPaths, retry_through_outage};
use crate::taker::setup::TakerSetup;
use space_client::{Access, Client, Stop};
use space_model::limits;
use space_model::spec::Resources;
use space_model::wire::NewPilotToken;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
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
    client: Client,
    route: Access,
    guarded: ProtectedPaths,
}

impl PilotAccess {
    pub fn new(context: &JobContext, route: Access) -> Self {
        Self { client: context.client.clone(), route, guarded: context.path_policy.guarded.clone() }
    }
}

pub enum PilotOutcome {
    Worked,
    Unused,
    Dismissed,
    /// The batch system refused it, but may accept a smaller one.
    Refused(String),
    Failed(String),
}

pub struct Pilot {
    pub size: Size,
    /// The pilot is larger than one of the waiting jobs needs, so a smaller one would be useful too.
    may_shrink: bool,
    allocation: Arc<Allocation>,
    /// Set once the pilot is dismissed. True if it must leave even if it has already started.
    dismissal: watch::Sender<Option<bool>>,
    joined: OnceLock<Instant>,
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
            _ => Phase::Coming,
        }
    }

    pub fn has_joined(&self) -> bool {
        self.joined.get().is_some()
    }

    fn time(&self) -> Duration {
        self.size.time.unwrap_or(self.allocation.cluster.site.pilots.time)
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
                Some(_) if self.allocation.withdraw().await => {
                    self.allocation.cancel();
                    return PilotOutcome::Dismissed;
                }
                Some(true) => self.allocation.order(Stop::Drain).await,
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
    async fn write_token(&self, pilot_access: &PilotAccess) -> Result<Option<Duration>, String> {
        let left = self.time().saturating_sub(self.joined.get().map_or(Duration::ZERO, Instant::elapsed));
        let life = left + 3 * RENEWAL;
        let wanted = NewPilotToken {
            owner: self.size.owner.clone(),
            expires_seconds: life.min(limits::PILOT_TOKEN_LIFE).as_secs_f64(),
        };
        let info = retry_through_outage(|| pilot_access.client.pilot_token(&wanted)).await?;
        let access = pilot_access.route.for_token(&info.token.unwrap_or_default());
        let text = access
            .and_then(|access| access.space(pilot_access.route.space_name()).to_toml())
            .map_err(|error| error.to_string())?;
        self.allocation.with_mailbox(|mailbox| mailbox.write(ACCESS, text)).await?;
        let given = info.expires.and_then(|expires| expires.duration_since(info.created).try_into().ok());
        Ok(given.filter(|given| *given + RENEWAL < life))
    }

    async fn renewing(&self, pilot_access: &PilotAccess, mut shortened: Option<Duration>) -> PilotOutcome {
        loop {
            sleep(shortened.map_or(RENEWAL, |life| (life / 2).clamp(Duration::from_secs(1), RENEWAL))).await;
            if shortened.is_some() || self.joined.get().is_none() {
                shortened = self
                    .write_token(pilot_access)
                    .await
                    .inspect_err(|error| tracing::warn!("a pilot gets no new token: {error}"))
                    .unwrap_or(Some(RENEWAL));
            }
        }
    }

    /// Waits until all of the pilot's nodes have reported their exit. Returns the error of one of them, if any.
    async fn wait_for_exit(&self) -> Option<String> {
        let began = Instant::now();
        loop {
            let traces = self.allocation.look().await;
            if traces.has(JOINED) && self.joined.set(Instant::now()).is_ok() {
                tracing::info!(id = self.allocation.id(), "a pilot has started");
            }
            self.has_worked.store(traces.has(WORKED), Relaxed);
            if traces.exit_files().len() as u64 >= self.size.nodes {
                return self.allocation.node_error().await;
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
        pilot_access: &PilotAccess,
        task: NodeTask,
    ) -> Result<PilotOutcome, String> {
        let (cluster, Size { nodes, share, tags, .. }) = (&self.allocation.cluster, &self.size);
        let shortened = self.write_token(pilot_access).await?;
        let request = Request {
            nodes: *nodes,
            share: *share,
            time: Some(self.time()),
            options: cluster.options(tags),
            ..Request::default()
        };
        let flying = async {
            let id = match self.allocation.submit(request.clone(), (self.site(), task)).await {
                Ok(id) => id,
                Err(why) => return Ok(PilotOutcome::Refused(why)),
            };
            tracing::info!(id, nodes, cpus = share.cpus, owner = self.size.owner, "a pilot is submitted");
            let failure = tokio::select! {
                failure = self.wait_for_exit() => failure,
                why = self.allocation.held_by_limit(), if self.may_shrink => return Ok(PilotOutcome::Refused(why)),
                end = self.allocation.end(&request) => {
                    let said = self.allocation.log_tail().await.map(|said| format!("; it printed: {said}")).unwrap_or_default();
                    Some(match end {
                        End::Unstarted(why) => return Ok(PilotOutcome::Refused(why)),
                        End::Time => format!("batch job {id} passed the batch system's time limit{said}"),
                        End::Memory => format!("batch job {id} passed the batch system's memory limit{said}"),
                        End::Limit(name) => format!("batch job {id} passed the batch system's limit {name}{said}"),
                        End::Unknown => format!("batch job {id} is no longer known to the batch system{said}"),
                        End::Lost(what) => format!("batch job {id} {what}{said}"),
                        End::Exited => format!("batch job {id} ended early; the compute nodes must see {} and job-taker{said}", cluster.site.work().display()),
                    })
                }
            };
            tracing::info!(id, failure, "a pilot has ended");
            match failure {
                _ if self.has_worked.load(Relaxed) => Ok(PilotOutcome::Worked),
                Some(failure) if failure.starts_with(LACKING) => Ok(PilotOutcome::Refused(failure)),
                Some(failure) => Err(failure),
                None => Ok(PilotOutcome::Unused),
            }
        };
        tokio::select! {
            course = flying => course,
            course = self.renewing(pilot_access, shortened) => Ok(course),
        }
    }

    pub async fn live(&self, pilot_access: &PilotAccess) -> PilotOutcome {
        let cluster = &self.allocation.cluster;
        let flying = async {
            self.allocation.remember(Purpose::Pilot(self.size.clone())).await?;
            self.submit_and_watch(
                pilot_access,
                NodeTask::Pilot {
                    of: cluster.name.clone(),
                    share: self.size.share,
                    guarded: pilot_access.guarded.clone(),
                },
            )
            .await
        };
        if let Err(error) = self.allocation.create(&[]).await {
            return PilotOutcome::Failed(error);
        }
        tokio::select! {
            biased;
            course = self.handle_dismissal() => course,
            course = flying => course.unwrap_or_else(PilotOutcome::Failed),
        }
    }
}

/// Submits a test batch job with a pilot's time and nodes, to check that it can reach the server.
pub async fn try_reach(setup: &TakerSetup, cluster: &Arc<Cluster>, owner: &str) -> Result<(), String> {
    let (account, pilot_access) =
        (setup.context.policy.account(owner), PilotAccess::new(&setup.context, setup.route()?));
    let size = Size {
        owner: account.map(|_| owner.into()),
        nodes: cluster.pilot_nodes,
        share: Resources { cpus: setup.context.policy.offer.resources.cpus.min(2), ..Resources::default() },
        ..Size::default()
    };
    let pilot = Pilot::new(cluster, None, account, (size, false));
    pilot.allocation.create(&[]).await?;
    match pilot.submit_and_watch(&pilot_access, NodeTask::Reach).await? {
        PilotOutcome::Refused(why) => Err(format!("a pilot is refused: {why}")),
        _ => Ok(()),
    }
}
