//! Implements `job-taker check`: tests a site's setup, including a real test job, without taking a job from the space.

use crate::Site;
use crate::cluster::{BatchJob, try_reach, try_shapes};
use crate::host::detect;
use crate::host::disk::remove_tree;
use crate::job::{Control, Job, Progress};
use crate::state::Start;
use crate::taker::admission;
use crate::taker::setup::TakerSetup;
use space_client::{Client, JobSpec, Role};
use space_model::units::{format_duration, format_size};
use space_model::wire::Assignment;
use std::time::Duration;
use tokio::sync::{mpsc, watch};

const GREETING: &str = "hello";

/// The result of one check.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finding {
    pub subject: &'static str,
    pub outcome: Result<String, String>,
}

/// Checks that the token may take jobs at this site. Returns a description and the user's name.
async fn server(client: &Client, site: &Site) -> Result<(String, String), String> {
    let account = client.account(None).await.map_err(|error| error.to_string())?;
    match (account.role.unwrap_or_default(), site.serves_many()) {
        (Role::Viewer, _) => Err(format!("{} is a viewer, and cannot take jobs; ask an admin for a token with the role user or taker", account.user)),
        (Role::Taker, false) => Err("the taker role runs the jobs of many owners, so the site file needs [accounts] or shared_account = true".into()),
        (role, _) => Ok((format!("{} knows this taker as {}, with the role {role}", client.address(), account.user), account.user)),
    }
}

async fn test_job(setup: &TakerSetup, owner: &str, tell: &mut impl FnMut(Finding)) -> Result<String, String> {
    let spec = JobSpec::shell("cat in >out && uname -n")
        .input("in", format!("data:,{GREETING}"))
        .time(Duration::from_secs(60));
    let assignment = Assignment {
        lease: "check".into(),
        id: "check".into(),
        index: 1,
        attempt: 1,
        owner: owner.into(),
        spec,
    };
    let batch =
        setup.cluster.as_ref().map(|cluster| BatchJob::new(cluster, &assignment, &setup.context.policy));
    let ((_control, controlled), (starts, mut progress)) =
        (watch::channel(Control::default()), mpsc::unbounded_channel());
    let start = Start { assignment, cpus: 1, gpus: Vec::new(), patience: None };
    let telling = async {
        while let Some(progress) = progress.recv().await {
            if let Progress::Batch(started) = progress
                && started.queued
            {
                tell(Finding {
                    subject: "submission",
                    outcome: Ok(format!("batch job {} is in the queue", started.site_job_id)),
                });
            }
        }
    };
    let (outcome, ()) =
        tokio::join!(Job::new(setup.context.clone(), start, (1, batch), controlled, starts).run(), telling);
    let result = outcome.result.ok_or_else(|| outcome.fault.unwrap_or_else(|| "it was given back".into()))?;
    let text = |content: Option<&space_client::Content>| space_model::job::end_of(content?.data.as_ref()?);
    match (result.reason, text(result.files.get("out"))) {
        (Some(reason), _) => {
            Err([reason].into_iter().chain(text(result.stderr.as_ref())).collect::<Vec<_>>().join("; "))
        }
        (None, Some(out)) if out == GREETING => Ok(format!(
            "it ran on {}, and its file came back",
            text(result.stdout.as_ref()).unwrap_or_default()
        )),
        _ => Err("it ran, but its file did not come back; a wrapper must let it write to {folder}".into()),
    }
}

async fn check_setup(setup: &TakerSetup, user: Option<String>, tell: &mut impl FnMut(Finding)) {
    let (site, offer) = (&setup.context.site, &setup.context.policy.offer);
    let mut found = |subject, outcome| tell(Finding { subject, outcome });
    let free = detect::free_disk(&setup.context.root)
        .map(|free| format!(", with {} free", format_size(free)))
        .unwrap_or_default();
    found("folders", Ok(format!("{} can be written{free}", site.work().display())));
    if let Some(relay) = &setup.relay {
        found("relay", Ok(format!("it can listen at {}", relay.url.split('#').next().unwrap_or_default())));
    }
    if !site.plugin.is_empty() {
        found(
            "plug-in",
            admission::ask_plugin(site, None, Default::default(), &[]).await.map(|_| "it answers".into()),
        );
    }
    if let Some(cluster) = &setup.cluster {
        let has = offer.resources;
        let nodes =
            format!("a node has {} cores, {} and {} GPUs", has.cpus, format_size(has.memory), has.gpus);
        let queried = cluster.batch_client.query().await;
        found(
            "batch system",
            queried
                .as_ref()
                .map(|_| format!("it answers, and {}", cluster.doubt.clone().unwrap_or(nodes)))
                .map_err(Clone::clone),
        );
        if queried.is_err() {
            return;
        }
    }
    let owner =
        offer.owners.iter().flatten().next().cloned().or(user.clone()).unwrap_or_else(|| "check".into());
    let outcome = test_job(setup, &owner, tell).await;
    let has_run = outcome.is_ok();
    let may_try_pilot = has_run && user.is_some() && offer.has_pilots();
    tell(Finding { subject: "test job", outcome });
    if let Some(cluster) = setup.cluster.as_ref().filter(|_| has_run) {
        let outcome = try_shapes(cluster, setup.context.policy.account(&owner), offer.resources).await;
        tell(Finding { subject: "sizes", outcome });
    }
    if let Some(cluster) = setup.cluster.as_ref().filter(|_| may_try_pilot) {
        let outcome =
            try_reach(setup, cluster, &owner).await.map(|()| "a compute node reaches the server".into());
        tell(Finding { subject: "pilots", outcome });
    }
}

/// Runs all checks, passes each finding to `tell`, and cleans up. Gives up after `patience`, or when `stop` completes.
pub async fn check(
    client: space_client::Result<Client>,
    mut site: Site,
    (patience, stop): (Duration, impl Future<Output = ()>),
    mut tell: impl FnMut(Finding),
) {
    let known = async { server(client.as_ref().map_err(ToString::to_string)?, &site).await }.await;
    tell(Finding { subject: "server", outcome: known.clone().map(|(said, _)| said) });
    // A unique name keeps the check from touching what a running taker of this site has started.
    (site.name, site.applications_only) = (Some(format!("check-{}", std::process::id())), false);
    let is_in_use = |address: &str| {
        std::net::TcpListener::bind(address).is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
    };
    if let Some(address) = site.relay_listen.take_if(|address| is_in_use(address)) {
        tell(Finding {
            subject: "relay",
            outcome: Ok(format!(
                "{address} is in use, as it should be only if this site's taker runs; another port is tried"
            )),
        });
        site.relay_listen = address.rsplit_once(':').map(|(host, _)| format!("{host}:0"));
    }
    let opening = async {
        // Everything except pilots can be checked without a server.
        let client = client.or_else(|_| Client::new(space_client::Access::new("http://localhost", "none")));
        TakerSetup::open(client.map_err(|error| error.to_string())?, site).await
    };
    let setup = match Box::pin(opening).await {
        Ok(setup) => setup,
        Err(error) => return tell(Finding { subject: "site", outcome: Err(error) }),
    };
    let mut subject = "test job";
    let mut noting = |finding: Finding| {
        subject = match finding.subject {
            "test job" => "sizes",
            "sizes" => "pilots",
            _ => subject,
        };
        tell(finding)
    };
    let unfinished = tokio::select! {
        () = Box::pin(check_setup(&setup, known.ok().map(|(_, user)| user), &mut noting)) => None,
        () = stop => Some("the check was interrupted".into()),
        () = tokio::time::sleep(patience) => {
            let notice = setup.cluster.as_ref().and_then(|cluster| cluster.batch_client.notice.borrow().clone());
            let pending = setup.cluster.iter().flat_map(|cluster| cluster.batch_client.pending.borrow().clone());
            let reasons: String = pending.map(|pending| format!(" ({})", pending.reason)).collect();
            Some(notice.unwrap_or_else(|| format!("it has not ended within {}{reasons}; if the queue is busy, give it a longer --timeout", format_duration(patience))))
        }
    };
    unfinished.into_iter().for_each(|why| tell(Finding { subject, outcome: Err(why) }));
    if let Some(cluster) = &setup.cluster {
        cluster.close().await;
    }
    setup.context.spawner.close().await;
    setup.context.spool.close(true).await;
    setup.home.map(|home| remove_tree(&home.folder));
}
