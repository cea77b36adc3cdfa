//! Sets up everything that a taker needs before it takes a job.

use crate::Site;
use crate::cluster::Cluster;
use crate::host::detect;
use crate::host::disk::off_thread;
use crate::host::gpus::Gpus;
use crate::job::context::JobContext;
use crate::relay::Relay;
use crate::site::policy::Policy;
use crate::stored::home::Home;
use crate::stored::spool::{Location, Owner, Spool};
use space_client::{Access, Client};
use std::sync::Arc;

pub struct TakerSetup {
    pub name: String,
    pub incarnation: String,
    pub gpus: Vec<String>,
    pub context: Arc<JobContext>,
    pub cluster: Option<Arc<Cluster>>,
    pub relay: Option<Relay>,
    pub home: Option<Home>,
}

impl TakerSetup {
    pub async fn open(client: Client, mut site: Site) -> Result<Self, String> {
        let name = site.name.clone().unwrap_or_else(detect::host);
        space_model::id::check_name("taker's name", &name).map_err(|error| error.0)?;
        if site.cpus == Some(0) && (site.relay_listen.is_none() || site.uses_batch_system()) {
            return Err("a taker needs at least one core, unless it only relays".into());
        }
        let client = match site.relay_listen {
            Some(_) => client.multiplexed().map_err(|error| error.to_string())?,
            None => client,
        };
        let (needs_home, opened) = (
            site.uses_batch_system() || site.relay_listen.is_some(),
            (site.clone(), name.clone(), client.clone()),
        );
        let home =
            off_thread(move || needs_home.then(|| Home::open(&opened.0, &opened.1, &opened.2)).transpose())
                .await?;
        if site.devices.is_none() && !site.uses_batch_system() {
            site.devices = Some(Gpus::of_machine(site.gpus.as_deref()));
        }
        let gpus = site.devices.clone().unwrap_or_default().ids;
        let mut offer = detect::offer(&site, gpus.len());
        let cluster = match home.as_ref().filter(|_| site.uses_batch_system()) {
            Some(home) => Some(Cluster::open(&site, &name, home, &mut offer).await?),
            None => None,
        };
        let incarnation = uuid::Uuid::new_v4().simple().to_string();
        // A head node's spool is specific to its name. Taking over a spool declares its jobs lost, but batch jobs may still run.
        let whose = format!(
            "{}{}",
            client.access().identity(),
            if cluster.is_some() { format!(" {name}") } else { String::new() }
        );
        let owner = Owner { host: &detect::host(), space: &whose, pilot_of: site.pilot_of.as_deref() };
        let spool = Spool::new(&Location::of(&site), &owner, &incarnation)
            .map_err(|error| format!("cannot start the spool: {error}"))?;
        let policy = Policy::new(&site, offer, &client.access().secret_files())?;
        let relay = match site.relay_listen.as_ref().zip(home.as_ref()) {
            Some((address, home)) => Some(Relay::start(address, (&site, &name), home, client.clone()).await?),
            None => None,
        };
        let context = JobContext::open(client, site, spool, policy.into()).await?.into();
        Ok(Self { name, incarnation, gpus, context, cluster, relay, home })
    }

    /// The access settings with which this taker's pilots reach the server, without a token.
    pub fn route(&self) -> Result<Access, String> {
        let client = &self.context.client;
        let access = client
            .access()
            .for_token("")
            .map_err(|error| error.to_string())?
            .space(client.access().space_name());
        Ok(self.relay.iter().fold(access, |access, relay| access.via(&relay.url)))
    }
}
