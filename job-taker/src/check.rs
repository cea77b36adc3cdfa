//! Implements `job-taker check`: tests a site's setup, including a real test job, without taking a job from the space.

use crate::batch::{backend_for, try_reach, try_sizes};
use crate::executor::{Control, Job, Progress};
use crate::os::disk::remove_tree;
use crate::os::host;
use crate::state::Start;
use crate::taker::admission;
use crate::taker::setup::TakerSetup;
use crate::{Error, Site};
use space_client::{Client, JobSpec, Role};
use space_model::units::{format_duration, format_size};
use space_model::wire::Assignment;
use std::io;
use std::time::Duration;
use tokio::sync::{mpsc, watch};

const GREETING: &str = "hello";

/// The result of one check.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finding {
    pub subject: &'static str,
    pub outcome: Result<String, Error>,
}

/// Checks that the token may take jobs at this site. Returns a description and the user's name.
async fn server(client: &Client, site: &Site) -> Result<(String, String), Error> {
    let account = client.account(None).await?;
    match (account.role.unwrap_or_default(), site.serves_many()) {
        (Role::Viewer, _) => Err(Error::Site(format!(
            "{} is a viewer, and cannot take jobs; ask an admin for a token with the role user or taker",
            account.user
        ))),
        (Role::Taker, false) => Err(Error::site(
            "the taker role runs the jobs of many owners, so the site file needs [accounts] or shared_account = true",
        )),
        (role, _) => Ok((
            format!("{} knows this taker as {}, with the role {role}", client.address(), account.user),
            account.user,
        )),
    }
}

async fn test_job(
    setup: &TakerSetup,
    owner: &str,
    report: &mut impl FnMut(Finding),
) -> Result<String, Error> {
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
        ..Assignment::default()
    };
    let backend = backend_for(&assignment, setup.cluster.as_ref(), &setup.context);
    let ((_control, controlled), (starts, mut progress)) =
        (watch::channel(Control::default()), mpsc::unbounded_channel());
    let start = Start::plain(assignment);
    let reporting = async {
        while let Some(progress) = progress.recv().await {
            if let Progress::Batch(started) = progress
                && started.queued
            {
                report(Finding {
                    subject: "submission",
                    outcome: Ok(format!("batch job {} is in the queue", started.site_job_id)),
                });
            }
        }
    };
    let (outcome, ()) = tokio::join!(
        Job::new(setup.context.clone(), start, (1, backend), controlled, starts).run(),
        reporting
    );
    let result = outcome
        .result
        .ok_or_else(|| outcome.fault.unwrap_or_else(|| io::Error::other("it was given back")))?;
    let text = |content: Option<&space_client::Content>| space_model::job::end_of(content?.data.as_ref()?);
    match (result.reason, text(result.files.get("out"))) {
        (Some(reason), _) => Err(Error::Site(
            [reason].into_iter().chain(text(result.stderr.as_ref())).collect::<Vec<_>>().join("; "),
        )),
        (None, Some(out)) if out == GREETING => Ok(format!(
            "it ran on {}, and its file came back",
            text(result.stdout.as_ref()).unwrap_or_default()
        )),
        _ => Err(Error::site(
            "it ran, but its file did not come back; a wrapper must let it write to {folder}",
        )),
    }
}

async fn check_setup(setup: &TakerSetup, user: Option<String>, report: &mut impl FnMut(Finding)) {
    let (site, offer) = (&setup.context.site, &setup.context.policy.offer);
    let mut found = |subject, outcome| report(Finding { subject, outcome });
    let free = host::free_disk(&setup.context.root)
        .map(|free| format!(", with {} free", format_size(free)))
        .unwrap_or_default();
    found("folders", Ok(format!("{} can be written{free}", site.work().display())));
    if let Some(relay) = &setup.relay {
        found("relay", Ok(format!("it can listen at {}", relay.url.split('#').next().unwrap_or_default())));
    }
    for (name, reading) in crate::health::try_sensors(site).await {
        found(
            "sensor",
            reading
                .map(|number| format!("{name} is {number}"))
                .map_err(|error| Error::Site(format!("{name}: {error}"))),
        );
    }
    if !site.plugin.is_empty() {
        found(
            "plug-in",
            admission::ask_plugin(site, None, Default::default(), &[])
                .await
                .map(|_| "it answers".into())
                .map_err(Error::site),
        );
    }
    if let Some(cluster) = &setup.cluster {
        let has = offer.resources;
        let nodes =
            format!("a node has {} cores, {} and {} GPUs", has.cpus, format_size(has.memory), has.gpus);
        let queried = cluster.client.query().await;
        let answers = queried.is_ok();
        let outcome =
            queried.map(|_| format!("it answers, and {}", cluster.survey_warning.clone().unwrap_or(nodes)));
        found("batch system", outcome.map_err(Error::from));
        if !answers {
            return;
        }
    }
    let owner =
        offer.owners.iter().flatten().next().cloned().or(user.clone()).unwrap_or_else(|| "check".into());
    let outcome = test_job(setup, &owner, report).await;
    let has_run = outcome.is_ok();
    let may_try_pilot = has_run && user.is_some() && offer.has_pilots();
    report(Finding { subject: "test job", outcome });
    if let Some(cluster) = setup.cluster.as_ref().filter(|_| has_run) {
        let outcome = try_sizes(cluster, setup.context.policy.account(&owner), offer.resources).await;
        report(Finding { subject: "sizes", outcome });
    }
    if let Some(cluster) = setup.cluster.as_ref().filter(|_| may_try_pilot) {
        let reaching = async { try_reach(cluster, &setup.context, setup.route()?, &owner).await };
        let outcome = reaching.await.map(|()| "a compute node reaches the server".into());
        report(Finding { subject: "pilots", outcome });
    }
}

/// Runs all checks, passes each finding to `report`, and cleans up. Gives up after `patience`, or when `stop` completes.
pub async fn check(
    client: space_client::Result<Client>,
    mut site: Site,
    (patience, stop): (Duration, impl Future<Output = ()>),
    mut report: impl FnMut(Finding),
) {
    let known = async { server(client.as_ref().map_err(Clone::clone)?, &site).await }.await;
    let user = known.as_ref().ok().map(|(_, user)| user.clone());
    report(Finding { subject: "server", outcome: known.map(|(said, _)| said) });
    // A unique name keeps the check from touching what a running taker of this site has started.
    (site.name, site.applications_only) = (Some(format!("check-{}", std::process::id())), false);
    let is_in_use = |address: &str| {
        std::net::TcpListener::bind(address).is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
    };
    if let Some(address) = site.relay_listen.take_if(|address| is_in_use(address)) {
        report(Finding {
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
        TakerSetup::open(client?, site).await
    };
    let setup = match Box::pin(opening).await {
        Ok(setup) => setup,
        Err(error) => return report(Finding { subject: "site", outcome: Err(error) }),
    };
    let mut subject = "test job";
    let mut noting = |finding: Finding| {
        subject = match finding.subject {
            "test job" => "sizes",
            "sizes" => "pilots",
            _ => subject,
        };
        report(finding)
    };
    let unfinished = tokio::select! {
        () = Box::pin(check_setup(&setup, user, &mut noting)) => None,
        () = stop => Some("the check was interrupted".into()),
        () = tokio::time::sleep(patience) => {
            let notice = setup.cluster.as_ref().and_then(|cluster| cluster.client.notice.borrow().as_ref().map(ToString::to_string));
            let pending = setup.cluster.iter().flat_map(|cluster| cluster.client.pending.borrow().clone());
            let reasons: String = pending.map(|pending| format!(" ({})", pending.reason)).collect();
            Some(notice.unwrap_or_else(|| format!("it has not ended within {}{reasons}; if the queue is busy, give it a longer --timeout", format_duration(patience))))
        }
    };
    unfinished.into_iter().for_each(|why| report(Finding { subject, outcome: Err(Error::Batch(why)) }));
    if let Some(cluster) = &setup.cluster {
        cluster.close().await;
    }
    setup.context.spawner.close().await;
    setup.context.spool.close(true).await;
    setup.site_folder.map(|site_folder| remove_tree(&site_folder.folder));
}
