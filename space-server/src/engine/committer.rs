//! Finishes a round's commit on a second thread and sends its replies, while the space's thread applies the next round.

use space_core::error::{Error, Kind, Result};
use space_core::state_machine::{AnyReply, BackgroundTask};
use space_core::store::PendingCommit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use tokio::sync::oneshot;

pub type Replier = oneshot::Sender<Result<AnyReply>>;
pub type Replies = Vec<(Replier, Result<AnyReply>)>;

/// A failed commit returns its replies unsent, so that the failure is reported before any caller hears of it.
type Outcome = Result<(), (Error, Replies)>;

pub fn send_replies(replies: Replies) {
    replies.into_iter().for_each(|(replier, reply)| drop(replier.send(reply)));
}

pub fn internal_fault() -> Error {
    Kind::Damaged.because("an internal error stopped this space")
}

fn finish(commit: PendingCommit, replies: Replies) -> Outcome {
    match catch_unwind(AssertUnwindSafe(commit)).unwrap_or_else(|_| Err(internal_fault())) {
        Ok(()) => {
            send_replies(replies);
            Ok(())
        }
        Err(error) => Err((error, replies)),
    }
}

struct Thread {
    commits: mpsc::Sender<(PendingCommit, Replies)>,
    outcomes: mpsc::Receiver<Outcome>,
}

impl Thread {
    fn start() -> Option<Self> {
        let ((commits, inbox), (done, outcomes)) = (mpsc::channel(), mpsc::channel());
        let serve =
            move || inbox.into_iter().try_for_each(|(commit, replies)| done.send(finish(commit, replies)));
        std::thread::Builder::new().name("commit".into()).spawn(serve).ok()?;
        Some(Self { commits, outcomes })
    }
}

/// Has at most one commit under way, since a crash may tear only the journal's last frame.
#[derive(Default)]
pub struct Committer {
    /// Started when it is first needed, since most spaces are never that busy.
    thread: Option<Thread>,
    /// The background tasks that the commit under way has work for.
    under_way: Option<Vec<BackgroundTask>>,
    /// Those of the commits that have ended.
    pub tasks: Vec<BackgroundTask>,
    failure: Option<Error>,
    /// The callers whose commits have failed.
    pub refused: Vec<Replier>,
}

impl Committer {
    pub fn is_busy(&self) -> bool {
        self.under_way.is_some()
    }

    /// Call this only after a successful [`Self::wait`].
    pub fn start(
        &mut self,
        commit: PendingCommit,
        replies: Replies,
        tasks: Vec<BackgroundTask>,
    ) -> Result<()> {
        self.thread = self.thread.take().or_else(Thread::start);
        let unsent = match &self.thread {
            Some(thread) => thread.commits.send((commit, replies)).err().map(|unsent| unsent.0),
            None => Some((commit, replies)),
        };
        match unsent {
            Some((commit, replies)) => self.conclude(finish(commit, replies), tasks),
            None => self.under_way = Some(tasks),
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn conclude(&mut self, outcome: Outcome, tasks: Vec<BackgroundTask>) {
        match outcome {
            Ok(()) => self.tasks.extend(tasks),
            Err((error, replies)) => {
                self.refused.extend(replies.into_iter().map(|(replier, _)| replier));
                self.failure = Some(error);
            }
        }
    }

    /// Returns once no commit is under way. After one has failed, it always fails.
    pub fn wait(&mut self) -> Result<()> {
        if let Some((tasks, thread)) = self.under_way.take().zip(self.thread.as_ref()) {
            self.conclude(
                thread.outcomes.recv().unwrap_or_else(|_| Err((internal_fault(), Vec::new()))),
                tasks,
            );
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}
