//! The state that all threads of a run share: which jobs are under way, and whether more may start.

use super::buffer::Buffer;
use super::halt::{Halt, Tally};
use super::input::{Job, Jobs};
use super::output::{Ended, Meter, Output};
use super::shell::Shell;
use super::{Options, say};
use crate::failure::{ErrorContext, Failure, Result};
use space_model::text::{counted, excerpt};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

/// No code here leaves its data half changed, so a poisoned lock is still good.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct State {
    /// None until the input is open, so that a refused command does not empty the joblog.
    output: Option<Output>,
    tally: Tally,
    started: u64,
    running: usize,
    /// No further job starts.
    is_closed: bool,
    /// The running jobs are not waited for.
    is_over: bool,
    halt_status: Option<i32>,
    failure: Option<Failure>,
}

pub struct Run {
    pub options: Options,
    pub shell: Shell,
    state: Mutex<State>,
    /// Notified when another job may be able to start.
    room: Condvar,
    /// Notified when the run may be at its end.
    end: Condvar,
    /// These are set for signals, which must not wait for the lock: it is held while output blocks.
    is_draining: AtomicBool,
    is_abandoned: AtomicBool,
}

impl Run {
    pub fn new(options: Options, shell: Shell) -> Arc<Self> {
        let state = State {
            output: None,
            tally: Tally::default(),
            started: 0,
            running: 0,
            is_closed: false,
            is_over: false,
            halt_status: None,
            failure: None,
        };
        let (room, end, is_draining, is_abandoned) = Default::default();
        Arc::new(Self { options, shell, state: Mutex::new(state), room, end, is_draining, is_abandoned })
    }

    /// This blocks while it waits for a header, or counts the jobs.
    pub fn open(&self, slots: usize) -> Result<Jobs> {
        let jobs = Jobs::open(&self.options, &self.shell, slots)?;
        let output = Output::new(&self.options)?;
        let mut state = lock(&self.state);
        (state.output, state.tally.total) = (Some(output), jobs.total);
        self.end.notify_all();
        Ok(jobs)
    }

    /// Does `work` on a thread of its own. If that fails, the run is over.
    pub fn spawn(self: &Arc<Self>, work: impl FnOnce() -> Result + Send + 'static) -> Result {
        let run = self.clone();
        let thread =
            std::thread::Builder::new().spawn(move || work().unwrap_or_else(|failure| run.abort(failure)));
        thread.map(drop).within("no further thread can be started; lower -j")
    }

    /// Waits until fewer than `most` jobs are under way and their output has room, and gives the next job its turn.
    /// Returns None if no further job may start.
    pub fn admit(&self, most: usize, spare_files: usize) -> Option<u64> {
        let is_full = |state: &mut State| {
            let has_room = state.output.as_ref().is_none_or(|output| output.has_room(spare_files));
            !state.is_closed && state.running > 0 && (state.running >= most || !has_room)
        };
        let mut state =
            self.room.wait_while(lock(&self.state), is_full).unwrap_or_else(PoisonError::into_inner);
        if state.is_closed || self.is_draining.load(Ordering::Relaxed) {
            return None;
        }
        state.running += 1;
        state.started += 1;
        Some(state.started - 1)
    }

    /// Takes whole lines of a running job. `stream` is 0 for standard output and 1 for standard error.
    pub fn lines(&self, turn: u64, job: &Job, stream: usize, lines: &Buffer) -> Result {
        let mut state = lock(&self.state);
        let is_over = state.is_over;
        state
            .output
            .iter_mut()
            .filter(|_| !is_over)
            .try_for_each(|output| output.lines(turn, job, stream, lines))
    }

    pub fn finish(&self, turn: u64, mut job: Job, ended: Ended) -> Result {
        job.stdin = None;
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let is_over = state.is_over || self.is_abandoned.load(Ordering::SeqCst);
        let Some(output) = state.output.as_mut().filter(|_| !is_over) else { return Ok(()) };
        job.results
            .iter()
            .filter(|_| !ended.is_cancelled)
            .try_for_each(|place| place.complete(job.number))?;
        state.tally.done += 1;
        state.tally.failed += u64::from(ended.status() != 0);
        let halt = self.options.halt.unwrap_or(Halt::NEVER);
        let halt_status = halt.reached(state.tally, ended.status()).filter(|_| state.halt_status.is_none());
        let about = |what: &str| {
            format!("job {} {what}: {}", job.number, excerpt(&String::from_utf8_lossy(&job.command)))
        };
        let mut messages: Vec<_> = ended.reason.as_deref().map(about).into_iter().collect();
        if halt_status.is_some() {
            messages.push(format!("halting, as {}", about(&format!("ended with status {}", ended.status()))));
            if state.running > 1 && !halt.is_immediate {
                messages.push(format!("waiting for {}", counted(state.running as u64 - 1, "job")));
            }
            (state.halt_status, state.is_closed, state.is_over) = (halt_status, true, halt.is_immediate);
        }
        let printed = output.ended(turn, job, ended);
        for message in messages {
            output.meter.clear();
            say(message);
        }
        if let Err(failure) = printed {
            (state.is_closed, state.is_over, state.failure) = (true, true, Some(failure));
        }
        state.running -= 1;
        self.room.notify_all();
        if state.is_closed {
            self.end.notify_all();
        }
        Ok(())
    }

    /// No further job starts, because the input has ended or is broken. Running jobs go on.
    pub fn close(&self, input: Result) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        state.failure = state.failure.take().or(input.err());
        self.room.notify_all();
        self.end.notify_all();
    }

    /// Like [`Self::close`], but it never blocks.
    pub fn drain(self: &Arc<Self>) {
        self.is_draining.store(true, Ordering::Relaxed);
        let run = self.clone();
        tokio::task::spawn_blocking(move || run.close(Ok(())));
    }

    /// Waits until a halt or SIGHUP forbids further jobs to start, or the run is over.
    pub fn wait_until_halted(&self) {
        let goes_on = |state: &mut State| !state.is_over && state.halt_status.is_none() && !self.is_drained();
        drop(self.end.wait_while(lock(&self.state), goes_on));
    }

    /// Ends the run without the jobs that were admitted but will never start.
    pub fn leave_unstarted(&self) {
        lock(&self.state).is_over = true;
        self.end.notify_all();
    }

    pub fn is_over(&self) -> bool {
        lock(&self.state).is_over
    }

    pub fn say_progress(&self) {
        let mut state = lock(&self.state);
        state.output.iter_mut().for_each(|output| output.meter.clear());
        say(format_args!("{} under way, {} done", counted(state.running as u64, "job"), state.tally.done));
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    pub fn is_drained(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    /// Whether the input has ended, and all of its jobs.
    pub fn is_complete(&self) -> bool {
        let state = lock(&self.state);
        let was_cut_short = state.failure.is_some() || state.halt_status.is_some() || self.is_drained();
        state.is_closed && state.running == 0 && !was_cut_short
    }

    /// Ignores all jobs that end from now on. It never blocks.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::SeqCst);
    }

    fn abort(&self, failure: Failure) {
        let mut state = lock(&self.state);
        if !state.is_over {
            (state.is_closed, state.is_over, state.failure) = (true, true, Some(failure));
        }
        self.room.notify_all();
        self.end.notify_all();
    }

    /// Waits until no job is left to wait for, and shows progress meanwhile.
    pub fn wait(&self) {
        let mut state = lock(&self.state);
        while !(state.is_over || state.is_closed && state.running == 0) {
            let (tally, running) = (state.tally, state.running);
            state = match state
                .output
                .as_mut()
                .map(|output| &mut output.meter)
                .filter(|meter| meter.is_wanted())
            {
                Some(meter) => {
                    meter.show(tally, running, false);
                    self.end.wait_timeout(state, Meter::INTERVAL).unwrap_or_else(PoisonError::into_inner).0
                }
                None => self.end.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
        state.is_over = true;
    }

    /// Prints what is left, and returns the exit status.
    pub fn conclude(&self) -> Result<i32> {
        let mut state = lock(&self.state);
        let (tally, failure) = (state.tally, state.failure.take());
        if let Some(output) = &mut state.output {
            if failure.is_none() {
                output.print_rest()?;
            }
            output.meter.show(tally, 0, true);
        }
        let status =
            state.halt_status.unwrap_or_else(|| self.options.halt.unwrap_or(Halt::NEVER).exit_status(tally));
        failure.map_or(Ok(status), Err)
    }
}
