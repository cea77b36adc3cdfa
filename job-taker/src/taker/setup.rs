//! Sets up everything that a taker needs before it takes a job.

use crate::batch::Cluster;
use crate::error::Context;
use crate::executor::JobContext;
use crate::os::disk::off_thread;
use crate::os::gpus::Gpus;
use crate::os::host;
use crate::relay::Relay;
use crate::site::offer;
use crate::site::policy::Policy;
use crate::stored::lasting;
use crate::stored::site_folder::SiteFolder;
use crate::stored::spool::{Location, Owner, Spool};
use crate::{Error, Site};
use space_client::{Access, Client};
use std::sync::Arc;

pub struct TakerSetup {
    pub name: String,
    pub incarnation: String,
    pub gpus: Vec<String>,
    pub context: Arc<JobContext>,
    pub cluster: Option<Arc<Cluster>>,
    pub relay: Option<Relay>,
    pub site_folder: Option<SiteFolder>,
    pub claim: Option<lasting::Claim>,
}

impl TakerSetup {
    pub async fn open(client: Client, mut site: Site) -> Result<Self, Error> {
        let name = site.name();
        space_model::id::check_name("taker's name", &name).map_err(Error::site)?;
        if site.cpus == Some(0) && (site.relay_listen.is_none() || site.uses_batch_system()) {
            return Err(Error::site("a taker needs at least one core, unless it only relays"));
        }
        let client = match site.relay_listen {
            Some(_) => client.multiplexed().map_err(Error::site)?,
            None => client,
        };
        let (needs_site_folder, opened) = (
            site.uses_batch_system() || site.relay_listen.is_some(),
            (site.clone(), name.clone(), client.clone()),
        );
        let open = move || {
            let (site, name, client) = opened;
            let site_folder =
                needs_site_folder.then(|| SiteFolder::open(&site, &name, &client)).transpose()?;
            let (folder, claim) = lasting::open(&site, &name, &client, site_folder.as_ref());
            let site = Site { lasting: folder.clone(), ..site };
            Ok((site_folder, folder, claim, super::store::offer(&site)))
        };
        let (site_folder, folder, claim, store) = off_thread(open).await?;
        site.lasting = folder;
        if site.devices.is_none() && !site.uses_batch_system() {
            site.devices = Some(Gpus::of_machine(site.gpus.as_deref()));
        }
        site.devices.iter_mut().for_each(Gpus::describe);
        site.shared_software = site_folder
            .as_ref()
            .filter(|_| site.uses_batch_system())
            .map(|shared| shared.folder.join("software"));
        let gpus = site.devices.clone().unwrap_or_default().ids;
        site.add_pythons();
        let mut offer = offer::detect(&site, gpus.len());
        offer.store = store;
        let cluster = match site_folder.as_ref().filter(|_| site.uses_batch_system()) {
            Some(site_folder) => Some(Cluster::open(&site, &name, site_folder, &mut offer).await?),
            None => None,
        };
        let incarnation = uuid::Uuid::new_v4().simple().to_string();
        // A head node's spool is specific to its name. Taking over a spool declares its jobs lost, but batch jobs may still run.
        let whose = format!(
            "{}{}",
            client.access().identity(),
            if cluster.is_some() { format!(" {name}") } else { String::new() }
        );
        let owner = Owner { host: &host::name(), space: &whose, pilot_of: site.pilot_of.as_deref() };
        let spool = Spool::new(&Location::of(&site), &owner, &incarnation)
            .context(|error| format!("cannot start the spool: {error}"))?;
        let policy = Policy::new(&site, offer, &client.access().secret_files())?;
        let relay = match site.relay_listen.as_ref().zip(site_folder.as_ref()) {
            Some((address, site_folder)) => {
                Some(Relay::start(address, (&site, &name), site_folder, client.clone()).await?)
            }
            None => None,
        };
        let context = JobContext::open(client, site, spool, policy.into()).await?.into();
        Ok(Self { name, incarnation, gpus, context, cluster, relay, site_folder, claim })
    }

    /// The access settings with which this taker's pilots reach the server, without a token.
    pub fn route(&self) -> Result<Access, Error> {
        let client = &self.context.client;
        let access = client.access().for_token("").map_err(Error::site)?.space(client.access().space_name());
        Ok(self.relay.iter().fold(access, |access, relay| access.via(&relay.url)))
    }
}
