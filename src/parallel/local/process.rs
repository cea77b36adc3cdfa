//! Starts one try of a job in a process group of its own, and follows it to its end.

use super::pipes::Pipes;
use super::{Local, groups};
use crate::failure::{ErrorContext, Result, usage};
use crate::parallel::buffer::{Buffer, temporary_failure};
use crate::parallel::input::Job;
use crate::parallel::output::Ended;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant, SystemTime};

const UNFOLLOWED: &str = "a job cannot be waited for";

pub struct Try<'a> {
    pub local: &'a Local,
    pub job: &'a Job,
    pub turn: u64,
    pub slot: usize,
}

/// Many programs ignore a failed write, so a full disk would silently cut their output short.
fn check_room(file: &File, job: &Job) -> Result {
    let Ok(disk) = rustix::fs::fstatvfs(file) else { return Ok(()) };
    let free = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    if disk.f_blocks > 0 && free == 0 {
        let place = if job.results.is_some() { "--results" } else { "TMPDIR" };
        usage!(
            "the disk of {place} is full, so the output of job {} may be incomplete; make room, or change {place}",
            job.number
        );
    }
    Ok(())
}

impl Try<'_> {
    /// Returns None if the run is ending, so that the outcome is not the job's own.
    pub fn run(&self) -> Result<Option<Ended>> {
        let Self { local, job, .. } = *self;
        let options = &local.run.options;
        let temporary = || tempfile::tempfile().map_err(temporary_failure);
        let files = match &job.results {
            Some(place) => Some(place.create()?),
            None if options.ungroup || options.line_buffer => None,
            None => Some([temporary()?, temporary()?]),
        };
        let (started, began) = (SystemTime::now(), Instant::now());
        let spawned = local.groups.start(self.slot, || self.spawn(files.as_ref()));
        let shell = local.run.shell.program.display();
        let Some(mut child) =
            spawned.within(format_args!("job {} cannot be started with {shell}", job.number))?
        else {
            return Ok(None);
        };
        let mut pipes = Pipes::of(&mut child, job.stdin.as_ref(), self.slot)?;
        let (status, reason) = self.follow(&mut child, &mut pipes, began)?;
        local.groups.remove(Pid::from_child(&child));
        if local.groups.is_ending() {
            return Ok(None);
        }
        let mut ended = Ended {
            code: if reason.is_some() { -1 } else { status.code().unwrap_or(0) },
            signal: status.signal().unwrap_or(0),
            reason: reason.map(String::from),
            is_cancelled: false,
            host: ":".into(),
            started,
            time: began.elapsed(),
            sent: job.stdin.as_ref().map_or(0, |block| block.len()),
            received: pipes.received,
            streams: pipes.unfinished,
        };
        if let Some([stdout, stderr]) = files {
            check_room(&stdout, job)?;
            if job.results.is_some() {
                ended.received = stdout.metadata().map_or(0, |metadata| metadata.len());
            } else {
                let read = |file| Buffer::of_file(file).map_err(temporary_failure);
                ended.streams = [read(stdout)?, read(stderr)?];
                ended.received = ended.streams[0].len();
            }
        }
        Ok(Some(ended))
    }

    fn spawn(&self, files: Option<&[File; 2]>) -> io::Result<Child> {
        let Self { local, job, slot, .. } = *self;
        let output = |stream: usize| match files {
            Some(files) => files[stream].try_clone().map(Stdio::from),
            None if local.run.options.ungroup => Ok(Stdio::inherit()),
            None => Ok(Stdio::piped()),
        };
        let spawn = |command: &mut Command| {
            command.stdin(if job.stdin.is_some() { Stdio::piped() } else { Stdio::null() });
            command.env("PARALLEL_SEQ", job.number.to_string()).env("PARALLEL_JOBSLOT", slot.to_string());
            command.env("PARALLEL_PID", std::process::id().to_string());
            command.stdout(output(0)?).stderr(output(1)?).process_group(0).spawn()
        };
        // If this fails, the shell runs a script that has no `#!`, or reports the error in its own words.
        if let Some([program, arguments @ ..]) =
            local.direct.as_ref().and_then(|direct| direct.words(&job.command)).as_deref()
            && let Ok(child) = spawn(Command::new(program).args(arguments))
        {
            return Ok(child);
        }
        spawn(Command::new(&local.run.shell.program).arg("-c").arg(OsStr::from_bytes(&job.command)))
    }

    /// Returns how the process ended, and our reason if we ended it.
    fn follow(
        &self,
        child: &mut Child,
        pipes: &mut Pipes,
        began: Instant,
    ) -> Result<(ExitStatus, Option<&'static str>)> {
        let Self { local, job, turn, .. } = *self;
        let (group, limits) = (Pid::from_child(child), &local.limits);
        if pipes.to_poll().next().is_none() && limits.patience(Duration::ZERO).is_none() {
            return Ok((child.wait().within(UNFOLLOWED)?, None));
        }
        // Before Linux 5.3 there is no such handle, and we look again after a pause.
        let exit = pidfd_open(group, PidfdFlags::empty()).ok();
        let mut reason = None;
        loop {
            let status = child.try_wait().within(UNFOLLOWED)?;
            pipes.collect(|stream, lines| local.run.lines(turn, job, stream, lines))?;
            if let Some(status) = status {
                return Ok((status, reason));
            }
            pipes.feed()?;
            if limits.is_overdue(began.elapsed()) {
                // Printing may have blocked for a long time, during which the job ended by itself.
                reason = reason.or(child.try_wait().within(UNFOLLOWED)?.is_none().then_some("timed out"));
            } else if limits.needs_memory_back(|| local.groups.is_youngest(group))? {
                reason = Some("was ended, since less than half of --memfree was left");
            }
            if reason.is_some() {
                groups::end(&[group], || _ = child.try_wait());
                continue;
            }
            let pause = exit
                .is_none()
                .then(|| (began.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(100)));
            let patience = limits.patience(began.elapsed()).into_iter().chain(pause).min();
            let mut polled: Vec<_> =
                pipes.to_poll().chain(exit.iter().map(|exit| PollFd::new(exit, PollFlags::IN))).collect();
            // A signal interrupts this, which only brings the next look forward.
            poll(&mut polled, patience.and_then(|patience| Timespec::try_from(patience).ok()).as_ref()).ok();
        }
    }
}
