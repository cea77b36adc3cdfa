//! Prepares and starts a job's first process, and says plainly why if that fails.

use super::channel::Channel;
use super::pinning::Pinned;
use super::protocol::Settings;
use crate::error::Context;
use crate::executor::messages::{CPUSET_OPTION, Launch};
use crate::os::account::acting_as;
use crate::os::spawn::{self, Plan, Step};
use rustix::fs::OFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use space_model::spec::Limit;
use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Where a worker finds the pipe for its calls' standard output. The spawner's own files 3 and 4 stay open, so no pipe has this
/// number already.
const WORKER_STDOUT: i32 = 4;

pub struct Launched {
    pub pid: i32,
    /// For the outputs that do not go to files.
    pub pipes: [Option<OwnedFd>; 2],
    pub channel: Option<Channel>,
}

pub struct Launcher {
    env: BTreeMap<OsString, CString>,
    path: OsString,
    null: File,
    /// The original limit on open files, which jobs get. The spawner raises its own, since it needs four files for each job.
    open_files: Rlimit,
    /// If set, jobs stay in our session. PBS accounts for, limits, suspends and kills only the processes of that session.
    is_under_pbs: bool,
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    CString::new(text.as_ref().as_bytes()).map_err(|_| io::Error::other("its command holds a NUL character"))
}

fn variable(name: &OsStr, value: &OsStr) -> io::Result<CString> {
    c_string([name, value].join(OsStr::new("=")))
}

impl Launcher {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let open_files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files }).ok();
        let env = settings
            .env
            .iter()
            .filter_map(|(name, value)| Some((name.clone(), variable(name, value).ok()?)))
            .collect();
        Ok(Self {
            env,
            path: settings.env.get(OsStr::new("PATH")).cloned().unwrap_or_default(),
            null: File::open("/dev/null")?,
            open_files,
            is_under_pbs: std::env::var_os("PBS_JOBID").is_some(),
        })
    }

    /// Starts the job.
    pub fn launch(
        &self,
        launch: &Launch,
        temporary: Option<&Path>,
        pinned: Option<&Pinned>,
    ) -> io::Result<Launched> {
        acting_as(launch.account.as_ref(), || self.start(launch, temporary, pinned))
            .context(|error| format!("its account cannot be taken on: {error}"))?
    }

    /// Runs with the rights of the job's account.
    fn start(
        &self,
        launch: &Launch,
        temporary: Option<&Path>,
        pinned: Option<&Pinned>,
    ) -> io::Result<Launched> {
        let (folder, cwd) = (Path::new(&launch.folder), Path::new(&launch.cwd));
        make_cwd(launch)?;
        let [stdin, stdout, stderr] = &launch.streams;
        let stdin = stdin.as_deref().map(|path| open(Path::new(path), false)).transpose()?;
        let (out_pipe, out) = output(stdout.as_deref(), folder)?;
        let (error_pipe, error) = match stderr.is_some() && stderr == stdout {
            true => (None, out.try_clone()?),
            false => output(stderr.as_deref(), folder)?,
        };
        let (channel, ends) = launch.call.as_ref().map(Channel::open).transpose()?.unzip();
        let streams: &[_] = match &ends {
            Some([requests, answers]) if launch.service().is_some() => {
                &[(0, requests.as_fd()), (1, answers.as_fd()), (2, error.as_fd())]
            }
            Some([requests, answers]) => &[
                (0, requests.as_fd()),
                (1, answers.as_fd()),
                (2, error.as_fd()),
                (WORKER_STDOUT, out.as_fd()),
            ],
            None => &[
                (0, stdin.as_ref().map_or(self.null.as_fd(), AsFd::as_fd)),
                (1, out.as_fd()),
                (2, error.as_fd()),
            ],
        };
        let program =
            Path::new(launch.command.first().ok_or_else(|| io::Error::other("its command is empty"))?);
        let programs: Vec<PathBuf> = match program.as_os_str().as_bytes().contains(&b'/') {
            true => vec![program.into()],
            false => std::env::split_paths(launch.env.get(OsStr::new("PATH")).unwrap_or(&self.path))
                .map(|folder| folder.join(program))
                .collect(),
        };
        let own = launch.env.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()));
        let own = own.chain(temporary.map(|path| (OsStr::new("TMPDIR"), path.as_os_str())));
        let own_env = own.map(|(name, value)| variable(name, value)).collect::<Result<Vec<_>, _>>()?;
        let is_own =
            |name: &OsString| launch.env.contains_key(name) || temporary.is_some() && name == "TMPDIR";
        let inherited = self.env.iter().filter(|(name, _)| !is_own(name)).map(|(_, variable)| variable);
        let mut arguments = launch.command.iter().map(c_string).collect::<Result<Vec<_>, _>>()?;
        let cpuset = launch
            .container
            .as_ref()
            .and_then(|_| launch.command.iter().position(|word| word == CPUSET_OPTION));
        if let Some((position, pinned)) = cpuset.zip(pinned) {
            let cores: Vec<_> = pinned.cores().map(|core| core.to_string()).collect();
            arguments[position] = c_string(format!("{CPUSET_OPTION}{}", cores.join(",")))?;
        }
        let affinity = pinned.map(Pinned::set);
        let plan = Plan {
            affinity: affinity.as_ref(),
            programs: &programs.iter().map(c_string).collect::<Result<Vec<_>, _>>()?,
            arguments: &arguments,
            env: &inherited.chain(&own_env).collect::<Vec<_>>(),
            cwd: &c_string(cwd)?,
            ids: launch.account.as_ref().map(|account| (account.uid, account.gid)),
            has_own_session: !self.is_under_pbs,
            streams,
            limits: &[(Resource::Nofile, self.open_files)]
                .into_iter()
                .chain(launch.limits.iter().filter_map(rlimit))
                .collect::<Vec<_>>(),
        };
        let pid = spawn::spawn(&plan).map_err(|(step, error)| {
            io::Error::other(match step {
                Step::Create => format!("no process can be created for it: {error}"),
                Step::Become => format!("its account cannot be taken on: {error}"),
                Step::Enter => format!("its working directory {} cannot be entered: {error}", cwd.display()),
                Step::Limit => format!("its limits cannot be set: {error}"),
                Step::Execute => format!(
                    "cannot start {}: {}",
                    program.display(),
                    diagnose(&error, programs.iter().map(|path| cwd.join(path)))
                ),
            })
        })?;
        Ok(Launched { pid, pipes: [out_pipe, error_pipe], channel })
    }
}

/// Creates the working directory, if that lies below the job's folder. This needs the rights of the job's account.
pub fn make_cwd(launch: &Launch) -> io::Result<()> {
    let (folder, cwd) = (Path::new(&launch.folder), Path::new(&launch.cwd));
    if cwd == folder || !cwd.starts_with(folder) {
        return Ok(());
    }
    std::fs::create_dir_all(cwd)
        .context(|error| format!("its folder {} cannot be created: {error}", cwd.display()))
}

/// Maps a limit to an rlimit, if the kernel can enforce it. The others cover all of a job's processes, and are polled.
fn rlimit((limit, value): (&Limit, &u64)) -> Option<(Resource, Rlimit)> {
    let resource = match limit {
        Limit::FileSize => Resource::Fsize,
        Limit::CoreDump => Resource::Core,
        Limit::DataSegment => Resource::Data,
        Limit::LockedMemory => Resource::Memlock,
        Limit::OpenFiles => Resource::Nofile,
        Limit::Stack => Resource::Stack,
        Limit::CpuSeconds => Resource::Cpu,
        Limit::VirtualMemory => Resource::As,
        _ => return None,
    };
    let most = getrlimit(resource).maximum.unwrap_or(u64::MAX);
    // SIGXCPU comes at the soft limit and names the cause; SIGKILL follows at the hard one.
    let hard = value.saturating_add((resource == Resource::Cpu).into());
    Some((resource, Rlimit { current: Some(most.min(*value)), maximum: Some(most.min(hard)) }))
}

/// Opening a named pipe must not block the spawner.
fn open(path: &Path, write: bool) -> io::Result<OwnedFd> {
    let open = || -> io::Result<_> {
        let file = File::options()
            .read(!write)
            .write(write)
            .create(write)
            .truncate(write)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        Ok(file.into())
    };
    open().context(|error| {
        format!(
            "{} cannot be opened for its {}: {error}",
            path.display(),
            if write { "output" } else { "input" }
        )
    })
}

/// Opens an output as a file or a pipe. Returns our end of the pipe, if there is one, and the job's descriptor.
fn output(file: Option<&OsStr>, folder: &Path) -> io::Result<(Option<OwnedFd>, OwnedFd)> {
    if let Some(path) = file.map(Path::new) {
        path.parent().filter(|parent| parent.starts_with(folder)).map(std::fs::create_dir_all);
        return Ok((None, open(path, true)?));
    }
    let pipe = pipe_with(PipeFlags::CLOEXEC).and_then(|(ours, theirs)| {
        rustix::fs::fcntl_setfl(&ours, OFlags::NONBLOCK).map(|()| (Some(ours), theirs))
    });
    pipe.map_err(io::Error::from).context(|error| format!("no pipe can be created for its output: {error}"))
}

fn diagnose(error: &io::Error, mut tried: impl Iterator<Item = PathBuf>) -> String {
    let mut start = Vec::new();
    let exists = tried
        .find(|path| path.is_file())
        .and_then(|path| File::from(open(&path, false).ok()?).take(200).read_to_end(&mut start).ok())
        .is_some();
    let first_line = start.split(|byte| *byte == b'\n').next().unwrap_or_default();
    match (error.raw_os_error(), first_line.strip_prefix(b"#!")) {
        (Some(libc::ENOENT), Some(line)) if line.ends_with(b"\r") => {
            "it has Windows line ends; save it with Unix ones".into()
        }
        (Some(libc::ENOENT), Some(line)) => {
            format!("its interpreter {} is not found", String::from_utf8_lossy(line).trim())
        }
        (Some(libc::ENOENT), None) if exists => "the loader that it was built for is not found".into(),
        (Some(libc::ENOENT), None) => {
            "no such program is found on this taker; check its name and PATH, or stage it in".into()
        }
        (Some(libc::ENOEXEC), _) => {
            "it is neither a program for this machine nor a script that starts with #!".into()
        }
        (Some(libc::EACCES), _) => "permission denied; it must be an executable file".into(),
        _ => error.to_string(),
    }
}
