//! Builds an environment or fetches an image. That runs the owner's code, so it is started as a job is: under the owner's
//! account, inside the site's wrapper, and within its limits.

use super::scripts;
use crate::error::JobError;
use crate::executor::messages::{Launch, Update};
use crate::executor::scripts::await_end;
use crate::executor::spawner::Spawner;
use crate::executor::{Backend, JobContext, command, container};
use crate::os::account::{Account, make_folder};
use crate::os::disk::{off_thread, remove_tree};
use crate::site::recipe::{BuildFailure, Built, Recipe};
use crate::staging::{self, Hosts, JobPaths, PROXIES, Proxy, temporary_name};
use space_model::job::JobResult;
use space_model::limits::INLINE_BYTES;
use space_model::spec::{ImageReference, JobSpec, SHELL};
use space_model::wire::Assignment;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::mpsc;

const TIME: Duration = Duration::from_secs(2 * 3600);
const LOG: &str = "log";
/// The variables in which a user names mirrors, certificates and proxies. They may hold passwords, so a taker for many owners
/// passes on only what its site file lists.
const SETTINGS: [&str; 9] = [
    "UV_",
    "PIP_",
    "CONDA_CHANNEL",
    "CONDA_SSL",
    "CONDARC",
    "MAMBA_SSL",
    "SSL_CERT_",
    "APPTAINER_",
    "REGISTRY_AUTH_FILE",
];

/// The run numbers lie above those of jobs, their undos, and the epilogues of both.
static RUNS: AtomicU64 = AtomicU64::new(1 << 61);

/// Unless it is kept, this stops a build and removes its folder.
struct Unfinished {
    folder: Option<PathBuf>,
    running: Option<(Arc<Spawner>, u64, mpsc::UnboundedReceiver<Update>)>,
    temporary: PathBuf,
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let (folders, running) = ([self.folder.take(), Some(self.temporary.clone())], self.running.take());
        tokio::spawn(async move {
            if let Some((spawner, run, mut updates)) = running {
                spawner.withdraw(run);
                spawner.stop(run);
                while updates.recv().await.is_some() {}
            }
            off_thread(move || folders.iter().flatten().try_for_each(|folder| remove_tree(folder))).await
        });
    }
}

fn variables(context: &JobContext, proxy: Option<&Proxy>) -> BTreeMap<OsString, OsString> {
    let is_setting = |name: &str| {
        SETTINGS.iter().any(|start| name.starts_with(start)) || name.to_lowercase().ends_with("_proxy")
    };
    let is_passed = |name: &OsString| {
        name.to_str().is_some_and(|name| {
            !context.site.serves_many() && is_setting(name) && !context.site.env.contains_key(name)
        })
    };
    let mut env: BTreeMap<_, _> = std::env::vars_os().filter(|(name, _)| is_passed(name)).collect();
    env.extend(container::runtime_variables(&context.site));
    for (name, value) in proxy
        .iter()
        .flat_map(|proxy| PROXIES.map(|name| (name, &*proxy.url)).into_iter().chain([("no_proxy", "")]))
    {
        env.extend([name.into(), name.to_uppercase()].map(|name| (name.into(), value.into())));
    }
    // Git's other protocols would go past the proxy.
    env.extend(proxy.map(|_| ("GIT_ALLOW_PROTOCOL".into(), "http:https".into())));
    env
}

/// Returns whether the image's registry is on loopback. Docker's daemon takes no proxy from us, and no runtime takes one for
/// loopback, so the registry is checked here.
async fn check_registry(recipe: &Recipe, hosts: &Hosts) -> Result<bool, JobError> {
    if recipe.is_environment() || recipe.is_file() {
        return Ok(false);
    }
    let image: ImageReference = recipe.name.parse()?;
    let (url, hosts) =
        (format!("https://{}", image.host()).parse().map_err(JobError::invalid)?, hosts.clone());
    off_thread(move || Ok(hosts.allow(&url).and_then(|()| hosts.allow_resolved(&url)))).await??;
    Ok(image.is_on_loopback())
}

fn launch(
    context: &JobContext,
    paths: &JobPaths<'_>,
    command: Vec<OsString>,
    proxy: Option<&Proxy>,
) -> Result<Launch, JobError> {
    let (site, account, mut env) = (&context.site, paths.rights.account.clone(), variables(context, proxy));
    let command = command::as_the_site_starts(site, (paths, paths.folder), 1, command, &mut env)?;
    Ok(Launch {
        run: RUNS.fetch_add(1, Ordering::Relaxed),
        command,
        env: account.iter().flat_map(Account::env).chain(env).collect(),
        account,
        folder: paths.folder.into(),
        cwd: paths.folder.into(),
        has_inputs: true,
        keep_folder: true,
        temporary: Some(temporary_name(paths.folder)),
        streams: [None, None, Some(paths.folder.join(LOG).into())],
        limits: command::limits(site, paths.spec),
        time: Some(site.limits.time.unwrap_or(TIME).min(TIME)),
        ..Launch::default()
    })
}

/// The end of the log, and the reason for all jobs that wait for the build.
async fn failure(
    recipe: &Recipe,
    paths: &JobPaths<'_>,
    result: JobResult,
    proxy: Option<Proxy>,
) -> BuildFailure {
    let (path, mut end) = (paths.folder.join(LOG), Vec::new());
    let reading = paths.rights.run(move |rights| {
        let mut file = rights.open(&path)?;
        // Bytes that are not UTF-8 grow threefold.
        file.seek(SeekFrom::End(-(INLINE_BYTES as i64) / 3)).ok();
        file.take(INLINE_BYTES as u64 / 3)
            .read_to_end(&mut end)
            .map(|_| String::from_utf8_lossy(&end).into_owned())
    });
    let log = reading.await.unwrap_or_default();
    let refusal = proxy.and_then(|proxy| proxy.refusal.get().cloned());
    let ending = || format!("{} {}", recipe.runtime.name(), result.reason.unwrap_or_default());
    BuildFailure { reason: refusal.unwrap_or_else(ending), log: Some((recipe.job.clone(), log)) }
}

pub async fn build(context: &JobContext, recipe: &Recipe, lease: &str) -> Result<Built, BuildFailure> {
    let (site, hosts, account) =
        (&context.site, Hosts::new(&context.site), context.policy.account(&recipe.owner));
    let is_on_loopback = check_registry(recipe, &hosts).await?;
    let folder = context.software.new_folder();
    let temporary = context.staging.temporary(&folder);
    let mut unfinished = Unfinished { folder: Some(folder.clone()), running: None, temporary };
    let mut spec = JobSpec::program(SHELL);
    spec.files.inputs.clone_from(&recipe.files);
    spec.check()?;
    let job = Assignment {
        lease: lease.into(),
        id: recipe.job.clone(),
        owner: recipe.owner.clone(),
        spec,
        ..Assignment::default()
    };
    let paths = context.staging.paths(&job, account, &folder)?;
    let (made, owner) = (folder.clone(), account.cloned());
    off_thread(move || make_folder(&made, owner.as_ref())).await?;
    staging::stage_in(&context.staging, &paths).await?;
    let mut printed = String::new();
    if let Some(script) = scripts::for_recipe(recipe, !site.has_no_successor) {
        let is_confined = site.staging.hosts.is_some() || site.serves_many();
        let proxy = if is_confined { Some(Proxy::start(hosts).await?) } else { None };
        let name = recipe.name.parse::<ImageReference>().ok().filter(|_| !recipe.is_environment());
        let name = name.map_or(recipe.name.clone(), |image| image.to_string());
        let words = [
            SHELL.into(),
            "-c".into(),
            script.into(),
            "build".into(),
            container::program(recipe.runtime),
            name.into(),
        ];
        let command = words.into_iter().chain(is_on_loopback.then(|| "loopback".into())).collect();
        let launch = launch(context, &paths, command, proxy.as_ref())?;
        tracing::info!(owner = recipe.owner, runtime = recipe.runtime.name(), "preparing {}", recipe.name);
        let (_, run, updates) =
            unfinished.running.insert((context.spawner.clone(), launch.run, context.spawner.launch(launch)));
        let mut ended = await_end(&*context.spawner, *run, updates).await.ok_or(JobError::Ended)?;
        ended.result.judge();
        if ended.result.cause.is_some() {
            return Err(failure(recipe, &paths, ended.result, proxy).await);
        }
        printed = String::from_utf8_lossy(&ended.stdout.bytes.unwrap_or_default()).into();
    }
    unfinished.folder = None;
    Ok(Built { folder: folder.clone(), printed })
}
