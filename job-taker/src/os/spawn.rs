//! The unsafe system calls that start and reap processes.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::time::Duration;

const STACK_BYTES: usize = 64 << 10;
/// How long a child with an account's ids may take to execute its program.
const START_SECONDS: libc::time_t = 20;

/// Resets signal actions and closes inherited files, so that jobs start clean. Blocks all signals, so that only the closing of
/// the taker's socket ends the spawner. Makes it the parent of all orphans below it. Returns a signalfd for SIGCHLD.
pub fn take_over_process() -> io::Result<OwnedFd> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let open = std::fs::read_dir("/proc/self/fd")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let inherited: Vec<c_int> = open.filter(|fd| *fd > 2).collect();
    // SAFETY: this runs first in a process with one thread, so no Rust value owns these files and
    // nothing relies on a handler. The sets are initialised by the calls that fill them.
    unsafe {
        inherited.into_iter().for_each(|fd| _ = libc::close(fd));
        let mut signals = zeroed();
        libc::sigfillset(&mut signals);
        libc::sigprocmask(libc::SIG_SETMASK, &signals, null_mut());
        (1..=libc::SIGRTMAX()).for_each(|signal| _ = libc::signal(signal, libc::SIG_DFL));
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        match libc::signalfd(-1, &signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}

/// Everything that a child needs, made ready beforehand, since the child must not allocate.
pub struct Plan<'a> {
    /// The files to try, in the order of PATH.
    pub programs: &'a [CString],
    pub arguments: &'a [CString],
    pub env: &'a [&'a CString],
    pub cwd: &'a CString,
    /// The user and group ids that the child switches to for good. They are already the spawner's effective ids.
    pub ids: Option<(u32, u32)>,
    /// Whether the child starts a new session. It gets its own process group either way.
    pub has_own_session: bool,
    /// Each file, after the number that it gets.
    pub streams: &'a [(c_int, BorrowedFd<'a>)],
    /// The cores that it is pinned to.
    pub affinity: Option<&'a rustix::thread::CpuSet>,
    pub limits: &'a [(rustix::process::Resource, rustix::process::Rlimit)],
}

/// What the child was doing when it failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Create,
    Become,
    Enter,
    Limit,
    Execute,
}

struct Shared<'a> {
    plan: &'a Plan<'a>,
    arguments: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<(Step, c_int)>,
}

/// Starts a process in a group of its own, as `vfork` does: the child borrows our memory while
/// we wait, so the cost does not depend on our size. A child that failed is still to be reaped.
pub fn spawn(plan: &Plan<'_>) -> Result<i32, (Step, io::Error)> {
    let arguments = plan.arguments.iter().map(|text| text.as_ptr()).chain([null()]).collect();
    let env = plan.env.iter().map(|text| text.as_ptr()).chain([null()]).collect();
    let mut shared = Shared { plan, arguments, env, failure: None };
    let mut stack = [MaybeUninit::<u128>::uninit(); STACK_BYTES / 16];
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: our only thread is suspended until the child has executed its program or exited, so
    // the child has `shared` and `stack` to itself while they live. No signal has a handler.
    let pid =
        unsafe { libc::clone(child, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut shared).cast()) };
    match shared.failure {
        _ if pid == -1 => Err((Step::Create, io::Error::last_os_error())),
        Some((step, code)) => Err((step, io::Error::from_raw_os_error(code))),
        None => Ok(pid),
    }
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Shared`, and does not run until this function is over.
    let shared = unsafe { &mut *shared.cast::<Shared<'_>>() };
    shared.failure = Some(become_job(shared));
    127
}

/// Gives up root for good. The account's other processes could then suspend this child, which would block the spawner. So a timer
/// kills the child unless it reaches `exec` in time, which deletes the timer.
fn become_account(uid: u32, gid: u32) -> bool {
    // SAFETY: these are plain system calls on values that live through them, in which zero is valid
    // for every field. The C library's own calls would change the ids of the spawner's thread too.
    unsafe {
        let (mut event, mut time, mut timer): (libc::sigevent, libc::itimerspec, c_int) =
            (zeroed(), zeroed(), 0);
        (event.sigev_notify, event.sigev_signo, time.it_value.tv_sec) =
            (libc::SIGEV_SIGNAL, libc::SIGKILL, START_SECONDS);
        libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer) == 0
            && libc::syscall(libc::SYS_timer_settime, timer, 0, &raw const time, null::<c_void>()) == 0
            && libc::syscall(libc::SYS_setresgid, gid, gid, gid) == 0
            && libc::syscall(libc::SYS_setresuid, uid, uid, uid) == 0
    }
}

/// Sets the child up and executes the job's program. Returns only if that fails.
fn become_job(Shared { plan, arguments, env, .. }: &Shared<'_>) -> (Step, c_int) {
    let code = || io::Error::last_os_error().raw_os_error().unwrap_or(0);
    if plan.ids.is_some_and(|(uid, gid)| !become_account(uid, gid)) {
        return (Step::Become, code());
    }
    // SAFETY: these are plain system calls, which neither allocate nor lock. All strings end in
    // NUL, both lists end in a null pointer, and the plan's files are above the numbers that they get.
    unsafe {
        _ = if plan.has_own_session { libc::setsid() } else { libc::setpgid(0, 0) };
        // If the spawner itself is killed, at least the job's first process goes with it.
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        if plan.streams.iter().any(|(number, file)| libc::dup2(file.as_raw_fd(), *number) == -1) {
            return (Step::Create, code());
        } else if libc::chdir(plan.cwd.as_ptr()) == -1 {
            return (Step::Enter, code());
        } else if let Some(error) = plan
            .limits
            .iter()
            .find_map(|(resource, limit)| rustix::process::setrlimit(*resource, *limit).err())
        {
            return (Step::Limit, error.raw_os_error());
        }
        // A core that has gone offline is no reason to fail the job.
        plan.affinity.map(|cores| rustix::thread::sched_setaffinity(None, cores));
        let mut none = zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, null_mut());
        let mut failure = libc::ENOENT;
        for program in plan.programs {
            libc::execve(program.as_ptr(), arguments.as_ptr(), env.as_ptr());
            match code() {
                libc::ENOENT | libc::ENOTDIR => {}
                libc::EACCES => failure = libc::EACCES,
                other => return (Step::Execute, other),
            }
        }
        (Step::Execute, failure)
    }
}

/// A process that has ended, and what it and the children that it waited for used.
pub struct Reaped {
    pub pid: i32,
    pub status: std::process::ExitStatus,
    pub cpu: Duration,
    pub peak_memory: u64,
    pub page_faults: u64,
}

/// The next child that has ended, if any has.
pub fn reap() -> Option<Reaped> {
    let mut status = 0;
    // SAFETY: `rusage` is plain numbers, and both pointers are valid for the call.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage), usage)
    };
    let time = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    let status = std::os::unix::process::ExitStatusExt::from_raw(status);
    (pid > 0).then(|| Reaped {
        pid,
        status,
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        peak_memory: usage.ru_maxrss as u64 * 1024,
        page_faults: usage.ru_minflt as u64,
    })
}
