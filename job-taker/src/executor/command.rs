//! Turns a job's description into the command and environment that the spawner starts.

use super::container::{self, Inside};
use super::messages::{Call, Container, Env, Launch, WRAPPER};
use super::software::ENVIRONMENT;
use super::{Backend, JobContext, scripts};
use crate::Site;
use crate::error::JobError;
use crate::os::account::Account;
use crate::site::inherited_in_images;
use crate::site::recipe::Built;
use crate::staging::{JobPaths, executable, temporary_name};
use crate::state::Start;
use space_model::slurm;
use space_model::spec::{
    Amount, Bindings, DEFAULT_APPLICATIONS, JobSpec, Layout, Limit, Runtime, SHELL, Tuned, WHOLE_GPU,
    resource_variable,
};
use space_model::wire::Assignment;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::Xxh3Default;

fn program(site: &Site, spec: &JobSpec, paths: &JobPaths<'_>) -> Result<Vec<OsString>, JobError> {
    if let Some(executable) = executable(spec) {
        // JSDL names a staged program without the leading "./".
        let staged =
            !executable.contains('/') && spec.files.inputs.iter().any(|input| input.name == executable);
        let program = if staged { format!("./{executable}").into() } else { paths.text(executable) };
        let is_elsewhere = site.uses_batch_system() && site.pilot_of.is_none()
            || !site.wrapper.is_empty()
            || spec.command.image.is_some();
        return Ok(if spec.command.bash { scripts::bash(program, is_elsewhere) } else { vec![program] });
    }
    let name = spec.command.application.as_deref().unwrap_or_default();
    if spec.command.service.is_some() {
        return Err(JobError::NotAllowed(format!(
            "this site has no service {name} with the call's signature"
        )));
    }
    if let Some(runner) = site.slurm_script_runner().filter(|_| name == slurm::APPLICATION) {
        return Ok(vec![runner.into(), slurm::RUN_SCRIPT.into()]);
    }
    match (
        site.applications.get(name),
        DEFAULT_APPLICATIONS.iter().find(|(known, _)| *known == name && !site.applications_only),
    ) {
        (Some(application), _) => Ok(application.command().iter().map(OsString::from).collect()),
        (None, Some((_, program))) => Ok(vec![program.into()]),
        (None, None) => Err(JobError::NotAllowed(format!(
            "this site has no application {name}, and the job no executable for {}",
            std::env::consts::ARCH
        ))),
    }
}

/// Puts the site's launcher before a parallel job's command.
fn with_launcher(
    site: &Site,
    layout: Layout,
    hostfile: Option<PathBuf>,
    command: Vec<OsString>,
) -> Result<Vec<OsString>, JobError> {
    // To mpirun, a colon starts another program.
    if command[0].as_encoded_bytes().starts_with(b"-")
        || site.applications_only && command.iter().any(|word| word == ":")
    {
        return Err(JobError::NotAllowed(
            "its command would be read as options of this site's launcher".into(),
        ));
    }
    let Layout { nodes, cpus, processes, per_node, threads } = layout;
    let values = [
        ("nodes", nodes),
        ("cpus", cpus),
        ("processes", processes),
        ("per_node", per_node),
        ("threads", threads),
    ];
    let hostfile = hostfile.map(|path| ("hostfile".into(), path.to_string_lossy().into()));
    let values = values.map(|(name, count)| (name.into(), count.to_string()));
    let values = Bindings::new(0, values.into_iter().chain(hostfile).collect());
    Ok(site.launcher().iter().map(|word| values.fill(word).into()).chain(command).collect())
}

/// Puts the site's wrapper before a command. The job must not be able to affect the wrapper itself, as through `LD_PRELOAD` or a
/// program named like a wrapper option. So the job's variables are passed under other names, and a shell inside the wrapper
/// restores them and executes the program.
fn wrap(
    wrapper: &[String],
    (paths, software): (&JobPaths<'_>, &Path),
    cpus: u64,
    command: Vec<OsString>,
    env: &mut Env,
) -> Result<Vec<OsString>, JobError> {
    let owner = &paths.job.owner;
    if wrapper.iter().any(|word| word.contains("{owner}"))
        && (owner.starts_with(['.', '-']) || owner.contains(['/', ':', ',']))
    {
        return Err(JobError::NotAllowed(format!("the name {owner} cannot stand in this site's wrapper")));
    }
    let values = [
        ("folder", paths.folder.to_string_lossy().into()),
        ("owner", owner.clone()),
        ("cpus", cpus.to_string()),
        ("software", software.to_string_lossy().into()),
    ];
    let values = Bindings::new(0, values.map(|(name, value)| (name.into(), value)).into());
    let mut script = String::new();
    for (number, (name, value)) in std::mem::take(env).into_iter().enumerate() {
        let carrier = format!("SPACE_ENV_{number}");
        script.push_str(&format!(
            "export \"${{{carrier}:?the wrapper must pass variables on}}\"; unset {carrier}\n"
        ));
        env.insert(carrier.into(), [name, value].join("=".as_ref()));
    }
    env.insert(WRAPPER.into(), paths.cwd.clone().into());
    script.push_str(&format!(
        "cd \"${{{WRAPPER}:?the wrapper must pass variables on}}\" || exit 126; unset {WRAPPER} OLDPWD\n"
    ));
    // A wrapper may hide all of the taker's folders except the job's own, and so its TMPDIR too.
    script.push_str("[ -d \"${TMPDIR:-/}\" ] || mkdir -p \"$TMPDIR\" 2>/dev/null || unset TMPDIR\n");
    let shell = [SHELL.into(), "-c".into(), script + "exec \"$@\"", "job".into()];
    Ok(wrapper.iter().map(|word| values.fill(word)).chain(shell).map(OsString::from).chain(command).collect())
}

/// Puts the site's prologue and wrapper before a command. The second of `folders` holds the image or environment.
pub fn as_the_site_starts(
    site: &Site,
    folders: (&JobPaths<'_>, &Path),
    cpus: u64,
    mut command: Vec<OsString>,
    env: &mut Env,
) -> Result<Vec<OsString>, JobError> {
    if !site.wrapper.is_empty() {
        command = wrap(&site.wrapper, folders, cpus, command, env)?;
    }
    Ok(site.prologue.iter().fold(command, |command, prologue| scripts::with_prologue(prologue, command)))
}

/// The variables that tell a job what it has, beside its cores and its GPUs' ids.
fn resource_variables(start: &Start, limits: &BTreeMap<Limit, u64>) -> Vec<(String, String)> {
    let (requires, (parts, bytes)) = (&start.assignment.spec.requires, start.gpu_share);
    let memory = limits.get(&Limit::Memory).copied().or(requires.memory);
    let gpu_memory = requires.gpu_memory.filter(|_| requires.gpus.is_none()).unwrap_or(bytes);
    let mut all: Vec<_> =
        memory.map(|bytes| ("SPACE_MEMORY".into(), bytes.to_string())).into_iter().collect();
    all.extend(
        (parts > 0).then(|| ("SPACE_GPU_FRACTION".into(), (parts as f64 / WHOLE_GPU as f64).to_string())),
    );
    all.extend((gpu_memory > 0).then(|| ("SPACE_GPU_MEMORY".into(), gpu_memory.to_string())));
    for (name, amount) in &requires.resources {
        let items: Vec<_> =
            start.items.iter().filter(|(of, _)| of == name).map(|(_, item)| item.as_str()).collect();
        all.push((
            resource_variable(name),
            if items.is_empty() { amount.to_string() } else { items.join(",") },
        ));
    }
    all
}

/// TensorFlow would take all of a card's memory at its start, and JAX three quarters. A tenth is left for the driver's own use.
fn shared_gpu_defaults(parts: u64) -> impl Iterator<Item = (&'static str, String)> {
    let defaults = (1..WHOLE_GPU).contains(&parts).then(|| {
        let fraction = format!("{:.4}", 0.9 * parts as f64 / WHOLE_GPU as f64);
        [("TF_FORCE_GPU_ALLOW_GROWTH", "true".into()), ("XLA_PYTHON_CLIENT_MEM_FRACTION", fraction)]
    });
    defaults.into_iter().flatten()
}

/// Puts a command into its image. `own` has the variables that the taker sets.
fn in_image(
    context: &JobContext,
    (paths, has_gpus): (&JobPaths<'_>, bool),
    (runtime, image): (Runtime, &Built),
    command: Vec<OsString>,
    (env, own, limits): (&mut Env, &[(OsString, OsString)], &mut BTreeMap<Limit, u64>),
) -> Result<(Vec<OsString>, Option<Box<Container>>), JobError> {
    let (site, spec, default_gpus) = (&context.site, paths.spec, Default::default());
    let mut inherited = inherited_in_images(site);
    inherited.extend(context.threads.for_one_core().chain(own.iter().cloned()));
    let is_here = !site.uses_batch_system() && !spec.command.env.contains_key("TMPDIR");
    let shared = spec.requires.shared_folders.keys().map(PathBuf::from);
    let inside = Inside {
        image,
        account: paths.rights.account.as_ref(),
        cwd: &paths.cwd,
        folders: shared.chain([paths.folder.into(), paths.cwd.clone()]).collect(),
        temporary: is_here.then(|| context.staging.temporary(paths.folder)),
        variables: env.keys().chain(inherited.keys()).cloned().chain(["TMPDIR".into()]).collect(),
        has_only_these: !site.uses_batch_system() && !spec.needs().is_parallel(),
        gpus: has_gpus.then(|| site.devices.as_ref().unwrap_or(&default_gpus)),
    };
    if runtime == Runtime::Apptainer {
        return Ok((inside.in_apptainer(command, env, &inherited)?, None));
    }
    let (command, mut container) = inside.in_container(runtime, command, (env, limits))?;
    env.extend(container::runtime_variables(site));
    container.env =
        inside.account.into_iter().flat_map(Account::env).chain(container::runtime_variables(site)).collect();
    Ok((command, Some(container.into())))
}

/// The job's limits, within the site's.
pub fn limits(site: &Site, spec: &JobSpec) -> BTreeMap<Limit, u64> {
    let (mut limits, most) = (spec.requires.limits.clone(), &site.limits);
    for (limit, most) in
        [(Limit::Memory, most.memory), (Limit::Processes, most.processes), (Limit::FileSize, most.file_size)]
    {
        limits.extend(
            most.into_iter()
                .chain(spec.requires.limits.get(&limit).copied())
                .min()
                .map(|value| (limit, value)),
        );
    }
    limits
}

/// How many processes a job gets, if it has a range of them.
pub fn processes(context: &JobContext, job: &Assignment, backend: &dyn Backend) -> Option<u64> {
    // Most jobs are not parallel, and their needs are not worth working out again.
    job.spec.requires.parallel.as_ref()?;
    backend.tuned().or_else(|| Tuned::widest(job, &context.policy.offer)).map(|tuned| tuned.processes)
}

/// Tells which calls may share a worker.
fn worker_key((owner, service): (Option<&str>, Option<&str>), spec: &JobSpec, launch: &Launch) -> (u64, u64) {
    let mut hasher = Xxh3Default::new();
    (owner, service, &spec.command.cwd, &launch.command, &launch.env, &launch.limits).hash(&mut hasher);
    let hash = hasher.digest128();
    ((hash >> 64) as u64, hash as u64)
}

pub fn launch(
    context: &JobContext,
    (start, software): (&Start, Option<(Runtime, &Built)>),
    run: u64,
    paths: &JobPaths<'_>,
    backend: &dyn Backend,
) -> Result<Launch, JobError> {
    let (assignment, spec) = (&start.assignment, &start.assignment.spec);
    let service = context.site.service_for(spec);
    let mut env: Env =
        spec.command.env.iter().map(|(name, value)| (name.into(), paths.text(value))).collect();
    let mut command: Vec<OsString> = match service {
        Some((_, command)) => {
            // Python would otherwise keep its answer in a buffer.
            env.insert("PYTHONUNBUFFERED".into(), "1".into());
            command.iter().map(OsString::from).collect()
        }
        None => {
            let arguments = spec.command.arguments.iter().map(|argument| paths.text(argument));
            program(&context.site, spec, paths)?.into_iter().chain(arguments).collect()
        }
    };
    let identity = [
        ("SPACE_JOB_ID", assignment.id.clone()),
        ("SPACE_JOB_INDEX", assignment.index.to_string()),
        ("SPACE_ATTEMPT", assignment.attempt.to_string()),
    ];
    let of_this_job = || {
        let identity = identity.iter().map(|(name, value)| (OsString::from(name), OsString::from(value)));
        identity.chain([("PWD".into(), paths.cwd.clone().into())])
    };
    let (offer, tuned) = (&context.policy.offer, backend.tuned());
    let needs = spec.needs().with_processes(tuned.map(|tuned| tuned.processes));
    let booked = tuned.map_or(start.cpus, |_| Amount::whole(needs.share(offer).cpus));
    // Programs are given this as their number of threads.
    let (cpus, mut limits) = (booked.rounded_up(), limits(&context.site, spec));
    let mut own: Vec<(OsString, OsString)> = vec![("SPACE_CPUS".into(), cpus.to_string().into())];
    own.extend(
        resource_variables(start, &limits).into_iter().map(|(name, value)| (name.into(), value.into())),
    );
    own.extend(software.map(|(runtime, _)| ("SPACE_SOFTWARE".into(), runtime.name().into())));
    shared_gpu_defaults(start.gpu_share.0)
        .for_each(|(name, value)| _ = env.entry(name.into()).or_insert(value.into()));
    match spec.command.call {
        _ if service.is_some() => {}
        Some(_) => own.push(("SPACE_SHARED".into(), context.staging.shared_folder(paths).into())),
        None => own.extend(of_this_job()),
    }
    let (site, account) = (&context.site, paths.rights.account.clone());
    // A head node has no GPUs. Its batch jobs find theirs on the compute nodes.
    if let Some(devices) = site.devices.as_ref().filter(|devices| !devices.ids.is_empty()) {
        let (name, value) = devices.showing(&start.gpus);
        own.push((name.into(), value.into()));
    }
    let layout = needs.layout(offer);
    if let Some(layout) = layout {
        let counts = [("SPACE_NODES", layout.nodes), ("SPACE_PROCESSES", layout.processes)];
        own.extend(counts.map(|(name, count)| (name.into(), count.to_string().into())));
        env.entry("OMP_NUM_THREADS".into()).or_insert_with(|| layout.threads.to_string().into());
        if layout.threads > 1 {
            // In a job of two processes, Open MPI would bind each process and all its threads to one core.
            env.entry("OMPI_MCA_hwloc_base_binding_policy".into()).or_insert_with(|| "none".into());
        }
    }
    context.threads.add_to(&mut env, layout.map_or(cpus, |layout| layout.threads));
    let temporary = (!spec.command.env.contains_key("TMPDIR")).then(|| match layout {
        // All of the job's nodes must see its TMPDIR, so it goes beside the job's folder.
        Some(layout) if layout.nodes > 1 => paths.folder.with_file_name(temporary_name(paths.folder)).into(),
        _ => temporary_name(paths.folder),
    });
    env.retain(|name, _| own.iter().all(|(ours, _)| ours != name));
    let (image, mut container) = (software.filter(|_| spec.command.image.is_some()), None);
    let built = software.filter(|_| image.is_none()).map(|(_, built)| built.folder.join(ENVIRONMENT));
    let built = built.as_deref().map(Path::to_string_lossy);
    if let Some((_, built)) = software.filter(|_| image.is_none()) {
        for (name, value) in super::software::variables(built) {
            env.entry(name.into()).or_insert(value.into());
        }
        // Packages on an inherited path would win over those of the environment.
        env.entry("PYTHONPATH".into()).or_default();
    }
    // Setup lines run inside an image, but before a launcher, which they may have to load.
    if layout.is_none() {
        command = scripts::with_setup(spec, built.as_deref(), command);
    }
    if let Some(image) = image {
        (command, container) =
            in_image(context, (paths, needs.cards() > 0), image, command, (&mut env, &own, &mut limits))?;
    }
    if let Some(layout) = layout {
        command = scripts::with_setup(
            spec,
            built.as_deref(),
            with_launcher(site, layout, backend.hostfile(), command)?,
        );
    }
    let folders = (paths, software.map_or(paths.folder, |(_, built)| &built.folder));
    command = as_the_site_starts(site, folders, cpus, command, &mut env)?;
    // A wrapper or an image confines a process to one job's folder.
    let is_confined = !site.wrapper.is_empty() || image.is_some();
    let is_pinned =
        spec.requires.cpus.is_some_and(|cpus| cpus.is_whole()) && layout.is_none() && !needs.exclusive;
    let near = || start.gpus.iter().filter_map(|id| site.devices.as_ref()?.card(id).node).collect();
    let as_account = || account.iter().flat_map(Account::env);
    let epilogue = site
        .epilogue
        .as_ref()
        .map(|code| (code, as_account().chain(own.clone()).chain(of_this_job()).collect::<Vec<_>>()));
    let env = as_account().chain(env).chain(own).collect();
    let path = |path: &Option<String>| path.as_deref().map(|path| paths.path(path).into_os_string());
    let has_inputs = context.staging.own_inputs(spec).next().is_some();
    let mut launch = Launch {
        run,
        cpus: booked,
        pin_near: is_pinned.then(near),
        patience: start.patience,
        command,
        account,
        env,
        epilogue: None,
        folder: paths.folder.into(),
        cwd: paths.cwd.clone().into(),
        has_inputs,
        temporary,
        keep_folder: site.keep_failed
            || epilogue.is_some()
            || has_inputs
            || is_confined && (spec.command.call.is_some() || service.is_some())
            || !spec.files.outputs.is_empty(),
        streams: [path(&spec.command.stdin), path(&spec.command.stdout), path(&spec.command.stderr)],
        limits,
        time: site.time_limit(needs.time, tuned),
        gpus: start.gpus.clone(),
        memory: Some(start.memory).filter(|bytes| *bytes > 0),
        auto_memory: spec.requires.auto_memory && !site.uses_batch_system(),
        container,
        call: None,
    };
    // The kernel counts a process's CPU time over all its calls.
    let serves_many = !is_confined && !launch.limits.contains_key(&Limit::CpuSeconds);
    launch.call = spec.command.call.clone().map(|text| Call {
        text,
        env: identity.iter().map(|(name, value)| ((*name).into(), value.clone())).collect(),
        worker: serves_many.then(|| worker_key((Some(&assignment.owner), None), spec, &launch)),
        service: None,
    });
    launch.epilogue = epilogue.map(|(code, env)| Box::new(scripts::epilogue(code, &launch, env.into_iter())));
    if let Some((service, _)) = service {
        let user = (Some(&*assignment.owner).filter(|_| !service.shared), Some(&*service.signature));
        let worker = serves_many.then(|| worker_key(user, spec, &launch));
        super::services::make_call(&mut launch, service, paths, worker)?;
    }
    Ok(launch)
}
