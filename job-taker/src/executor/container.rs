//! Puts a job's command into a container that has the job's folders, variables and account, and no further rights.

use super::messages::{CONTAINER, CPUSET_OPTION, Container, Env};
use super::software::{APPTAINER_IMAGE, ROOTLESS};
use crate::error::JobError;
use crate::os::account::Account;
use crate::os::gpus::Gpus;
use crate::os::tool;
use crate::site::recipe::Built;
use space_model::job::JobResult;
use space_model::spec::{Limit, Runtime, SHELL};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The status with which Docker and Podman report a failure of their own.
const RUNTIME_FAILED: i32 = 125;
/// The limits that the kernel enforces. They are for the container's processes, and would break the command that starts it.
const ULIMITS: [(Limit, &str); 7] = [
    (Limit::FileSize, "fsize"),
    (Limit::CoreDump, "core"),
    (Limit::DataSegment, "data"),
    (Limit::LockedMemory, "memlock"),
    (Limit::OpenFiles, "nofile"),
    (Limit::Stack, "stack"),
    (Limit::CpuSeconds, "cpu"),
];

/// What a job gets inside its container.
pub struct Inside<'a> {
    pub image: &'a Built,
    pub account: Option<&'a Account>,
    pub cwd: &'a Path,
    /// The folders that it sees, under their own paths.
    pub folders: BTreeSet<PathBuf>,
    /// None if the job names its own, or if only its compute node knows it.
    pub temporary: Option<PathBuf>,
    /// The variables that it gets of those that its runtime is started with.
    pub variables: BTreeSet<OsString>,
    /// False if a batch system or a launcher adds variables that it needs.
    pub has_only_these: bool,
    /// Set if it has GPUs.
    pub gpus: Option<&'a Gpus>,
}

/// The job's own `PATH` is meant for the image. A prologue may put the program on the site's.
pub fn program(runtime: Runtime) -> OsString {
    tool::find(runtime.name()).map_or(runtime.name().into(), Into::into)
}

/// All three runtimes read this option as a line of CSV.
fn mount(folder: &Path) -> Result<OsString, JobError> {
    let Some(path) = folder.to_str().map(|path| path.replace('"', "\"\"")) else {
        return Err(JobError::invalid(format!(
            "{} cannot be mounted, since its name is not UTF-8",
            folder.display()
        )));
    };
    Ok(format!("--mount=type=bind,\"source={path}\",\"destination={path}\"").into())
}

fn option(name: &str, value: impl AsRef<std::ffi::OsStr>) -> OsString {
    [name.as_ref(), value.as_ref()].join("=".as_ref())
}

impl Inside<'_> {
    fn mounts(&self) -> Result<Vec<OsString>, JobError> {
        let all = || self.folders.iter().chain(&self.temporary);
        let outermost =
            all().filter(|folder| !all().any(|other| other != *folder && folder.starts_with(other)));
        outermost.map(|folder| mount(folder)).collect()
    }

    /// `env` has the job's own variables, and `inherited` the site's.
    pub fn in_apptainer(
        &self,
        command: Vec<OsString>,
        env: &mut Env,
        inherited: &Env,
    ) -> Result<Vec<OsString>, JobError> {
        // Only under this prefix do variables win over those of the image.
        let values = self
            .variables
            .iter()
            .filter(|name| *name != "HOME")
            .filter_map(|name| Some((name, env.get(name).or(inherited.get(name))?)));
        let prefixed: Vec<_> = values
            .map(|(name, value)| (["APPTAINERENV_".as_ref(), &**name].join("".as_ref()), value.clone()))
            .collect();
        env.extend(prefixed);
        // The account's home would bring its own Python packages and settings into the image.
        let script = r#"program=$1; shift; export APPTAINERENV_TMPDIR="${TMPDIR:-/tmp}"
exec "$program" --silent exec --no-eval --no-privs --home "${TMPDIR:-$PWD}" "$@""#;
        let mut words: Vec<OsString> =
            vec![SHELL.into(), "-c".into(), script.into(), "container".into(), program(Runtime::Apptainer)];
        words.extend(self.gpus.map(|gpus| if gpus.is_amd() { "--rocm" } else { "--nv" }.into()));
        words.extend(self.has_only_these.then(|| "--cleanenv".into()).into_iter().chain(self.mounts()?));
        words.extend([option("--pwd", self.cwd), self.image.folder.join(APPTAINER_IMAGE).into()]);
        Ok([words, command].concat())
    }

    fn identity(&self, runtime: Runtime) -> Vec<String> {
        let (uid, gid, groups) = match self.account {
            Some(account) => (account.uid, account.gid, account.groups.clone()),
            None => (
                rustix::process::geteuid().as_raw(),
                rustix::process::getegid().as_raw(),
                rustix::process::getgroups().unwrap_or_default().iter().map(|group| group.as_raw()).collect(),
            ),
        };
        let user = format!("--user={uid}:{gid}");
        match runtime {
            Runtime::Podman if uid != 0 => {
                vec![user, "--userns=keep-id".into(), "--group-add=keep-groups".into()]
            }
            // There the container's root is the account.
            _ if self.image.printed.lines().any(|line| line == ROOTLESS) => vec!["--user=0:0".into()],
            _ => groups.iter().map(|group| format!("--group-add={group}")).chain([user]).collect(),
        }
    }

    /// For Docker or Podman. It takes the limits that the container gets out of `limits`.
    pub fn in_container(
        &self,
        runtime: Runtime,
        command: Vec<OsString>,
        (env, limits): (&mut Env, &mut BTreeMap<Limit, u64>),
    ) -> Result<(Vec<OsString>, Container), JobError> {
        let (name, program) = (format!("jobspace-{}", uuid::Uuid::new_v4().simple()), program(runtime));
        // With a process namespace of its own, the program would be its first process, and ignore SIGTERM.
        let fixed = "run --rm --pull=never --interactive --log-driver=none --pid=host --network=host --ipc=host --uts=host --cap-drop=ALL \
                     --security-opt=no-new-privileges --security-opt=label=disable";
        let mut words: Vec<OsString> =
            [program.clone()].into_iter().chain(fixed.split_whitespace().map(Into::into)).collect();
        words.extend([
            option("--name", &name),
            option("--env", option(CONTAINER, &name)),
            option("--workdir", self.cwd),
        ]);
        words.extend(self.identity(runtime).into_iter().map(Into::into).chain(self.mounts()?));
        words.extend((runtime == Runtime::Docker).then(|| CPUSET_OPTION.into()));
        // Only the names go on the command line, which other accounts can read.
        words.extend(self.variables.iter().filter(|name| *name != "HOME").map(|name| option("--env", name)));
        // The runtime itself needs the account's home, to find its images.
        let home = env.remove(std::ffi::OsStr::new("HOME"));
        let home = home.unwrap_or(self.temporary.as_deref().unwrap_or(self.cwd).into());
        words.push(option("--env", option("HOME", home)));
        let devices: &[&str] = match (self.gpus.map(Gpus::is_amd), runtime) {
            (None, _) => &[],
            (Some(true), _) => &["--device=/dev/kfd", "--device=/dev/dri"],
            (Some(false), Runtime::Docker) => &["--gpus=all"],
            (Some(false), _) => &["--device=nvidia.com/gpu=all"],
        };
        words.extend(devices.iter().map(Into::into));
        if limits.contains_key(&Limit::VirtualMemory) {
            return Err(JobError::NotAllowed(format!(
                "{} cannot limit virtual memory; give --memory instead",
                runtime.name()
            )));
        }
        for (limit, name) in ULIMITS {
            let hard = |value: u64| value.saturating_add((limit == Limit::CpuSeconds).into());
            words.extend(
                limits.remove(&limit).map(|value| format!("--ulimit={name}={value}:{}", hard(value)).into()),
            );
        }
        // As under Apptainer, the image's own entry point is not run.
        let (first, arguments) =
            command.split_first().ok_or_else(|| JobError::invalid("its command is empty"))?;
        words.extend([
            option("--entrypoint", first),
            self.image.printed.lines().last().unwrap_or_default().into(),
        ]);
        let removal = vec![program, "rm".into(), "--force".into(), name.clone().into()];
        Ok(([&words, arguments].concat(), Container { name, removal, env: Env::new() }))
    }
}

/// Whether Docker or Podman has not started a job because somebody has removed its image from their store.
pub fn has_lost(image: &Built, result: &JobResult) -> bool {
    let said = result.stderr.as_ref().and_then(|stderr| str::from_utf8(stderr.data.as_ref()?).ok());
    let (said, name) = (said.unwrap_or_default(), image.printed.lines().last().unwrap_or_default());
    result.status() == Some(RUNTIME_FAILED)
        && name.rsplit(':').next().is_some_and(|digest| !digest.is_empty() && said.contains(digest))
}

/// What the runtimes need to find the account's own daemon and storage.
pub fn runtime_variables(site: &crate::Site) -> impl Iterator<Item = (OsString, OsString)> {
    let names =
        ["DOCKER_HOST", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF"];
    let passed = names.into_iter().filter(|name| !site.serves_many() && !site.env.contains_key(*name));
    passed.filter_map(|name| Some((name.into(), std::env::var_os(name)?)))
}
