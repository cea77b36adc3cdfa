//! Tells whether the results that a command has read are all, and all successful.

use crate::failure::{Exit, Result};
use crate::ids::{Undecided, check_not_purged};
use space_client::{BatchStatus, Client, Id, JobInfo, Status};
use space_model::text::counted;

/// Counts the jobs that are read, so that the command can fail at the end if any is missing or unsuccessful.
#[derive(Default)]
pub struct MissingResults {
    /// The jobs that were read, and those that had been purged before the command began.
    accounted: u64,
    unfinished: u64,
    unsuccessful: u64,
    undecided: Option<Undecided>,
}

impl MissingResults {
    pub fn new(undecided: Option<Undecided>) -> Self {
        Self { undecided, ..Self::default() }
    }

    /// Takes the status of an ID before any job is read. Jobs that are purged by then may be missing.
    pub fn expect(&mut self, id: &Id, status: &BatchStatus) -> Result {
        self.accounted += status.purged;
        check_not_purged(id, status)
    }

    /// Fails if jobs were purged or retried in such a way that these statuses do not describe the jobs that were read.
    pub fn check_unchanged(&self, statuses: &[BatchStatus]) -> Result {
        let sum = |count: fn(&BatchStatus) -> u64| statuses.iter().map(count).sum::<u64>();
        if let missing @ 1.. = sum(|status| status.jobs + status.purged).saturating_sub(self.accounted) {
            let missing = counted(missing, "job");
            return Err(Exit::Server
                .because(format_args!("this leaves out {missing} that someone has purged or added")));
        }
        // A workflow may have handled a failure, or skipped a branch.
        if self.unsuccessful > sum(|status| status.handled) && statuses.iter().all(BatchStatus::is_success) {
            return Err(Exit::Failed.because(
                "this includes a job that did not succeed and has been retried or purged since; `space cat` and `space fetch` give the results as they are now",
            ));
        }
        Ok(())
    }

    /// Counts the job, and returns true if it has a result.
    pub fn note(&mut self, job: &JobInfo) -> bool {
        let done = job.status == Status::Done;
        self.accounted += 1;
        self.unfinished += u64::from(!done);
        self.unsuccessful += u64::from(done && !job.succeeded());
        done
    }

    /// Fails if results are missing or come from failed jobs, so that a script does not mistake them for complete ones.
    pub async fn verdict(mut self, client: &Client, ids: &[Id]) -> Result {
        let unsuccessful =
            format!("{} that did not succeed; see `space why`", counted(self.unsuccessful, "job"));
        if self.unfinished > 0 {
            let also =
                if self.unsuccessful > 0 { format!(". It includes {unsuccessful}") } else { String::new() };
            let unfinished = counted(self.unfinished, "job");
            return Err(Exit::Timeout
                .because(format_args!("this leaves out {unfinished} not yet DONE; see `space wait`{also}")));
        }
        if let Some(undecided) = &self.undecided {
            return Err(Exit::Timeout.because(undecided));
        }
        let mut statuses = Vec::new();
        // A single job that was read and has succeeded needs no second look.
        for id in ids.iter().filter(|id| self.unsuccessful > 0 || !matches!(id, Id::Job(..))) {
            let status = client.status(id.clone()).await?;
            if status.open {
                return Err(Exit::Timeout.because(Undecided::Open(status.batch.into())));
            } else if self.unsuccessful > 0 && !status.is_success() {
                return Err(Exit::Failed.because(format_args!("this includes {unsuccessful}")));
            }
            statuses.push(status);
        }
        self.accounted = self.accounted.saturating_sub((ids.len() - statuses.len()) as u64);
        self.check_unchanged(&statuses)
    }
}
