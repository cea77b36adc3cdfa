//! Builds the taker's offer from the site file and from what this machine has.

use crate::Site;
use crate::os::host;
use space_model::slurm;
use space_model::spec::{DEFAULT_APPLICATIONS, Feature, Offer, Resources};
use std::path::PathBuf;
use std::sync::LazyLock;

/// It is read at the start, since the path gets the ending "(deleted)" once an upgrade has replaced the file.
static OWN_PROGRAM: LazyLock<Option<PathBuf>> = LazyLock::new(|| std::env::current_exe().ok());

impl Site {
    /// The program that runs the scripts of our `sbatch`, unless the site cannot run those.
    pub(crate) fn slurm_script_runner(&self) -> Option<&PathBuf> {
        let on_nodes = self.batch.program.as_ref().filter(|_| self.uses_batch_system());
        on_nodes.or(OWN_PROGRAM.as_ref()).filter(|_| !self.applications_only && self.wrapper.is_empty())
    }
}

pub fn detect(site: &Site, gpus: usize) -> Offer {
    let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let mut offer = Offer::default();
    offer.resources = Resources {
        cpus: site.cpus.map_or_else(cores, u64::from),
        memory: site.memory.unwrap_or_else(host::memory),
        gpus: gpus as u64,
    };
    (offer.arch, offer.os, offer.host) =
        (std::env::consts::ARCH.into(), std::env::consts::OS.into(), host::name());
    // `applications_only` excludes even the default applications, since `date -f` can print any file.
    offer.applications = DEFAULT_APPLICATIONS
        .iter()
        .filter(|_| !site.applications_only)
        .map(|(name, _)| ((*name).into(), None))
        .collect();
    offer.applications.extend(site.slurm_script_runner().map(|_| (slurm::APPLICATION.into(), None)));
    offer
        .applications
        .extend(site.applications.iter().map(|(name, application)| (name.clone(), application.version())));
    offer.services = site.declared_services.clone();
    let staging = &site.staging;
    let files = site.folders().is_none_or(|folders| !folders.is_empty());
    let web = staging.hosts.as_ref().is_none_or(|hosts| !hosts.is_empty());
    let s3 = space_bucket::has_credentials() && site.buckets().is_none_or(|buckets| !buckets.is_empty());
    let built_in = [("file", files), ("http", web), ("https", web), ("s3", s3)]
        .into_iter()
        .filter(|(_, allowed)| *allowed);
    offer.schemes =
        built_in.map(|(scheme, _)| scheme.into()).chain(staging.schemes.keys().cloned()).collect();
    let devices = site.devices.clone().unwrap_or_default();
    let cards = devices.ids.iter().map(|id| devices.card(id).memory).enumerate();
    offer.gpu_memory =
        cards.map(|(position, found)| site.stated_gpu_memory(position).unwrap_or(found)).collect();
    (offer.disk, offer.runtimes) =
        (site.disk, site.runtimes().iter().map(|runtime| runtime.name().into()).collect());
    site.list_resources(&mut offer);
    offer.shortened = site.pilots.is_shortened;
    offer.features = Feature::all_names();
    offer.remedies = site.named_remedies().map(|(name, _)| name).collect();
    (offer.tags, offer.prefetch) = (site.tags.clone(), site.prefetch.unwrap_or(true));
    (offer.nodes, offer.site) = ((!site.launcher().is_empty()).into(), site.pilot_of.clone());
    (offer.template, offer.batches) = (site.template.clone(), (!site.plugin.is_empty()).then(Vec::new));
    (offer.many_owners, offer.applications_only) = (site.serves_many(), site.applications_only);
    offer.owners = match &site.accounts {
        Some(accounts) => Some(
            accounts
                .keys()
                .filter(|owner| site.owners.as_ref().is_none_or(|owners| owners.contains(*owner)))
                .cloned()
                .collect(),
        ),
        None => site.owners.clone(),
    };
    // A head node does not see the processors that its jobs get.
    let detected =
        || if site.uses_batch_system() { format!("nodes behind {}", host::name()) } else { host::cpu_type() };
    offer.cpu_type = site.cpu_type.clone().unwrap_or_else(detected);
    (offer.speed, offer.price, offer.bandwidth) = (site.speed, site.price, site.bandwidth);
    let limits = &site.limits;
    (offer.job_cpus, offer.job_memory, offer.job_seconds) =
        (limits.cpus, limits.memory, limits.time.map(|time| time.as_secs_f64()));
    offer
}
