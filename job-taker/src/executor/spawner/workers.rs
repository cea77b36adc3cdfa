//! Gives calls to workers, takes their answers, and ends the idle workers that are in the way.

use super::channel::{self, Channel};
use super::launch::make_cwd;
use super::pinning;
use super::process::Process;
use super::supervisor::{PIPES, REQUESTS, Supervisor, unstarted};
use crate::executor::messages::{Launch, Update, spill_path};
use crate::os::account::acting_as;
use crate::os::processes;
use rustix::event::epoll::{self, EventData, EventFlags};
use space_client::Stream;
use space_model::job::Cause;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The most idle workers for each core.
const IDLE_PER_CORE: usize = 4;

fn worker_key(launch: &Launch) -> Option<(u64, u64)> {
    launch.call.as_ref()?.worker
}

impl Process {
    fn is_available(&self) -> bool {
        self.is_idle && !self.exited && !self.is_ending()
    }

    fn dismiss(&mut self) {
        self.end(Cause::Cancelled, String::new(), Instant::now());
    }
}

impl Supervisor {
    /// The one that was used last, so that surplus workers come to their end.
    pub fn idle_worker_for(&self, launch: &Launch) -> Option<u64> {
        let key = worker_key(launch)?;
        let fitting =
            self.jobs.iter().filter(|(_, job)| job.is_available() && worker_key(&job.launch) == Some(key));
        fitting.max_by_key(|(_, job)| job.began).map(|(id, _)| *id)
    }

    /// Ends the idle workers that hold what a new process has booked. Returns false while one of them still has its GPUs.
    pub fn make_room_for(&mut self, launch: &Launch) -> bool {
        let (mut idle, mut is_free) = (Vec::new(), true);
        let booked = self.jobs.values().filter_map(|job| job.launch.memory).chain(launch.memory);
        let has_room = booked.fold(0, u64::saturating_add) <= self.settings.memory;
        for worker in self.jobs.values_mut().filter(|job| job.is_idle) {
            let has_gpu = worker.launch.gpus.iter().any(|gpu| launch.gpus.contains(gpu));
            is_free &= !has_gpu;
            // A service that has stated its memory keeps its model loaded while there is room for both.
            let fits = has_room && worker.launch.service().is_some() && worker.launch.memory.is_some();
            if has_gpu || launch.memory.is_some() && worker.launch.gpus.is_empty() && !fits {
                worker.dismiss();
            }
            idle.extend(Some(worker).filter(|worker| worker.is_available()));
        }
        idle.sort_unstable_by_key(|worker| std::cmp::Reverse(worker.began));
        idle.into_iter().skip(IDLE_PER_CORE * self.settings.cpus as usize).for_each(Process::dismiss);
        is_free
    }

    pub fn reuse_worker(&mut self, id: u64, launch: Launch) -> io::Result<()> {
        let pinned = self.pin(&launch);
        let (Some(worker), run) = (self.jobs.get_mut(&id), launch.run) else { return Ok(()) };
        let prepared = self.folders.renew(&launch, &mut worker.folders).and_then(|()| {
            match launch.cwd == launch.folder {
                true => Ok(()),
                false => acting_as(launch.account.as_ref(), || make_cwd(&launch))?,
            }
        });
        if let Err(reason) = prepared {
            worker.dismiss();
            return self.queue_update(run, unstarted(reason, true));
        }
        for (output, stream) in worker.outputs.iter_mut().zip([Stream::Stdout, Stream::Stderr]) {
            output.restart(spill_path(&self.settings.root, run, stream.name()), self.settings.max_output);
        }
        self.used_cpus += launch.cpus.thousandths();
        if launch.pin_near.is_some() || worker.launch.pin_near.is_some() {
            pinning::move_threads(worker.pid, pinned.as_ref());
        }
        worker.pinned = pinned;
        worker.begin_call(launch, Instant::now());
        let pid = worker.pid;
        self.send_request(id);
        self.queue_update(run, Update::Started(pid as u32))
    }

    /// Does nothing unless the process is a worker.
    pub fn send_request(&mut self, id: u64) {
        let Some(worker) = self.jobs.get_mut(&id) else { return };
        let (Some(channel), Some(call)) = (&mut worker.channel, &worker.launch.call) else { return };
        let (folder, cwd) = worker.folders.places(&worker.launch);
        if let Err(error) = channel.ask(call, folder, cwd) {
            return worker.end(
                Cause::Start,
                format!("its request cannot be written: {error}"),
                Instant::now(),
            );
        }
        if let Some(pipe) = channel.requests.as_ref().filter(|_| channel.has_unsent()) {
            // This fails if an earlier long request has added the pipe already.
            epoll::add(
                &self.epoll,
                pipe,
                EventData::new_u64(PIPES * id + REQUESTS),
                EventFlags::OUT | EventFlags::ET,
            )
            .ok();
        }
    }

    pub fn read_answer(&mut self, id: u64) -> io::Result<()> {
        let Some(worker) = self.jobs.get_mut(&id) else { return Ok(()) };
        let is_ahead = worker.channel.as_ref().is_some_and(Channel::is_ahead);
        let judged = match worker.channel.as_mut().and_then(|channel| channel.receive(&mut self.buffer)) {
            None => return Ok(()),
            Some(_) if worker.is_ending() => return Ok(()),
            // Its next answer could be taken for that of the wrong call.
            Some(_) if worker.is_idle => {
                worker.dismiss();
                return Ok(());
            }
            // This call is not at fault, so it is tried again.
            Some(_) if is_ahead => {
                let reason = "its worker has answered an earlier call twice; it must write one line for each";
                worker.end(Cause::Start, reason.into(), Instant::now());
                return Ok(());
            }
            Some(line) if worker.launch.service().is_some() => {
                line.and_then(|line| worker.judge_answer(&line))
            }
            Some(line) => line.and_then(channel::result_of),
        };
        match judged {
            Ok(result) => {
                let idle = worker
                    .launch
                    .service()
                    .and_then(|service| service.idle)
                    .unwrap_or(self.settings.worker_idle);
                let patience = worker_key(&worker.launch).map_or(Duration::ZERO, |_| idle);
                let (run, ended) = (worker.launch.run, worker.end_call(result, patience, &mut self.buffer));
                self.used_cpus -= worker.launch.cpus.thousandths();
                // What later calls wrote to a file that it keeps open in this call's folder would be lost.
                let is_inside = |link: PathBuf| {
                    link.read_link().is_ok_and(|file| file.starts_with(&worker.launch.folder))
                };
                if ended.folder_left && processes::open_for_writing(worker.pid).any(is_inside) {
                    worker.dismiss();
                }
                return self.queue_update(run, Update::Ended(Box::new(ended)));
            }
            Err(reason) => worker.end(Cause::Output, reason, Instant::now()),
        }
        Ok(())
    }
}
