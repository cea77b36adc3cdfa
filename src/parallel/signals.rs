//! Waits for the end of a run, or for a signal that cuts it short.

use super::{Run, say};
use crate::failure::{ErrorContext, Exit, Result};
use futures_util::stream::{BoxStream, StreamExt};
use rustix::process::Signal;
use std::sync::Arc;

pub struct Signals(BoxStream<'static, Signal>);

impl Signals {
    /// Signals that the caller ignores, as under `nohup`, stay ignored for us and for the jobs.
    pub fn listen() -> Result<Self> {
        let kinds = vec![
            Signal::INT,
            Signal::TERM,
            Signal::QUIT,
            Signal::HUP,
            Signal::TSTP,
            Signal::USR1,
            Signal::USR2,
        ];
        Ok(Self(crate::signals::listen_unless_ignored(kinds)?.boxed()))
    }

    /// Does blocking work on another thread, and fails if a signal ends the run first. `pass_on` sends a signal to the jobs,
    /// which the terminal's own signals do not reach.
    pub async fn during<T: Send + 'static>(
        &mut self,
        run: &Arc<Run>,
        work: fn(&Run) -> T,
        pass_on: impl Fn(Signal),
    ) -> Result<T> {
        let shared = run.clone();
        let mut end = tokio::task::spawn_blocking(move || work(&shared));
        loop {
            let signal = tokio::select! {
                ended = &mut end => return ended.within("the jobs cannot be waited for"),
                Some(signal) = self.0.next() => signal,
            };
            if signal == Signal::HUP {
                run.drain();
                tokio::task::spawn_blocking(|| {
                    say("hung up; no further job starts, and SIGTERM ends the running ones")
                });
            } else if signal == Signal::USR1 || signal == Signal::USR2 {
                let run = run.clone();
                tokio::task::spawn_blocking(move || run.say_progress());
            } else if signal == Signal::TSTP {
                pass_on(Signal::TSTP);
                rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).ok();
                pass_on(Signal::CONT);
            } else {
                return Err(Exit::Interrupted.because(""));
            }
        }
    }
}
