//! Starts the jobs that [`TakerCore`](crate::state::TakerCore) picks, and handles their results, output uploads and faults.

use super::{MAX_REOPEN_PAUSE, SHUTDOWN_TIMEOUT, Taker, TaskResult};
use crate::batch::backend_for;
use crate::executor::{AttemptOutcome, Backend, Control, Job, JobContext};
use crate::os::account::acting_as;
use crate::os::disk::off_thread;
use crate::staging::fingerprint;
use crate::state::Start;
use space_client::Backoff;
use space_model::job::JobResult;
use space_model::wire::{Finished, FolderQuestion};
use std::sync::Arc;
use tokio::sync::watch;

impl Taker {
    pub(super) fn start_jobs(&mut self) {
        let earlier = self.runs;
        if let Some(share) = &self.share {
            self.core.note_elsewhere(share.elsewhere(), self.now());
        }
        while let Some(start) = self.core.next_start(self.now()) {
            let backend = backend_for(&start.assignment, self.cluster.as_ref(), &self.context);
            self.start(start, backend);
        }
        if let Some(share) = &mut self.share {
            share.note(self.core.portion(), self.core.wanted(), self.runs > earlier);
        }
    }

    pub(super) fn start(&mut self, start: Start, backend: Arc<dyn Backend>) {
        let (control, controlled) = watch::channel(Control { run: self.runs + 1, ..Control::default() });
        let lease = start.assignment.lease.clone();
        self.controls.insert(lease.clone(), control);
        self.movable.extend((!start.assignment.spec.recovery.checkpoint.is_empty()).then(|| lease.clone()));
        self.runs += 1;
        let job =
            Job::new(self.context.clone(), start, (self.runs, backend), controlled, self.starts.clone());
        self.tasks.push(Box::pin(async move { TaskResult::Job(lease, job.run().await) }));
    }

    pub(super) fn conclude(&mut self, done: TaskResult) {
        let (lease, result, spooled) = match done {
            TaskResult::Job(lease, AttemptOutcome { result, is_spooled, fault }) => {
                fault.into_iter().for_each(|error| self.set_aside(error.to_string()));
                match result.map(|result| *result) {
                    Some(result) if result.uploads().next().is_some() => {
                        if !is_spooled {
                            let finished = Finished { lease: lease.clone(), result: result.clone() };
                            self.context.spool.keep(finished, true);
                            self.sync_during_outage();
                        }
                        return self.upload(lease, result);
                    }
                    result => (lease, result, is_spooled),
                }
            }
            TaskResult::Upload(lease, result) => (lease, Some(*result), true),
            TaskResult::Reopened(Ok(context)) => {
                tracing::info!("ready for jobs again");
                self.retired.push(std::mem::replace(&mut self.context, context.into()));
                self.core.fault = None;
                return self.retired.retain(|context| Arc::strong_count(context) > 1);
            }
            TaskResult::Folder(fingerprint, is_seen) => return self.core.note_folder(fingerprint, is_seen),
            TaskResult::Disk(measured) => return self.note_disk(measured),
            TaskResult::Store(result) => return self.note_store_result(result),
            TaskResult::Reopened(Err(_)) => return self.reopen_context(),
        };
        match &result {
            Some(result) if result.cause.is_none() => self.reopen_backoff = Backoff::up_to(MAX_REOPEN_PAUSE),
            // It may have stashed outputs before it failed.
            _ if !spooled => self.context.spool.forget(lease.clone()),
            _ => {}
        }
        if let Some(result) = &result {
            self.status.send_if_modified(|status| {
                let is_success =
                    result.cause.is_none() && (result.status() == Some(0) || result.exception.is_some());
                *if is_success { &mut status.succeeded } else { &mut status.failed } += 1;
                false
            });
        }
        self.controls.remove(&lease);
        self.movable.remove(&lease);
        self.uploading.remove(&lease);
        self.retired.retain(|context| Arc::strong_count(context) > 1);
        self.core.note_end(lease, result, spooled, self.now());
    }

    pub(super) fn upload(&mut self, lease: String, result: JobResult) {
        let (client, spool) = (self.context.client.for_lease(&lease), self.context.spool.clone());
        let meters = self.context.site.link.clone();
        let mut control = self.controls.entry(lease.clone()).or_default().subscribe();
        self.uploading.insert(lease.clone());
        self.tasks.push(Box::pin(async move {
            // A cancelled job's output is still uploaded, but the upload gets only a short time.
            let unwanted = async move {
                control.wait_for(|control| control.end).await.ok();
                tokio::time::sleep(SHUTDOWN_TIMEOUT).await
            };
            let result = spool.upload((&client, &meters.up), &lease, result, unwanted).await;
            TaskResult::Upload(lease, Box::new(result))
        }));
    }

    pub(super) fn look_for_folder(&mut self, FolderQuestion { owner, path, fingerprint }: FolderQuestion) {
        let (site, policy) = (&self.context.site, &self.context.policy);
        // What a job sees inside a wrapper cannot be told from outside.
        let may_look = policy.offer.accepts(&owner) && !site.applications_only && site.wrapper.is_empty();
        let (account, wanted) = (policy.account(&owner).cloned(), fingerprint.clone());
        let nodes_work = site.uses_batch_system().then(|| site.work());
        let sees = move || {
            space_client::shared_folders::sees(&path, &wanted)
                && nodes_work.is_none_or(|work| fingerprint::is_shared_like(path.as_ref(), &work))
        };
        let look = move || Ok(may_look && acting_as(account.as_ref(), sees).unwrap_or(false));
        self.tasks.push(Box::pin(async move {
            TaskResult::Folder(fingerprint, off_thread(look).await.unwrap_or(false))
        }));
    }

    pub(super) fn spool_results(&mut self) {
        self.core.unspooled().for_each(|finished| self.context.spool.keep(finished.clone(), false));
        self.sync_during_outage();
    }

    fn sync_during_outage(&self) {
        if self.outage.is_some() {
            self.context.spool.sync();
        }
    }

    pub(super) fn set_aside(&mut self, reason: String) {
        if self.core.fault.is_none() {
            tracing::error!("{reason}; this taker takes no jobs until that is mended");
            self.core.fault = Some(reason);
            self.reopen_context();
        }
    }

    fn reopen_context(&mut self) {
        let (pause, old) = (self.reopen_backoff.pause(), &self.context);
        let opening =
            JobContext::open(old.client.clone(), old.site.clone(), old.spool.clone(), old.policy.clone());
        self.tasks.push(Box::pin(async move {
            tokio::time::sleep(pause).await;
            TaskResult::Reopened(opening.await.map(Box::new))
        }));
    }
}
