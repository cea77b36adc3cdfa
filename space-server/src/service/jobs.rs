//! Reads jobs, their results and their outputs.

use super::admission::Authorized;
use super::downloads::Download;
use super::input::page_size;
use super::permission::can;
use crate::blobs::outputs::unpack;
use crate::blocking::blocking;
use space_core::error::{Result, refuse};
use space_core::jobs::{Filter, JobView, Order, ResultPage};
use space_core::state_machine::{FollowOutput, GetJob, GetJobAsRun, JobPage, ListJobs, ListResults};
use space_core::tuples::Token;
use space_model::id::Id;
use space_model::job::Status;
use space_model::wire::live_upload;

#[derive(Clone, Copy)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl OutputStream {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

/// A job's standard output or error.
pub struct JobOutput {
    pub download: Download,
    pub status: Status,
    /// The number of the attempt that wrote it.
    pub attempt: u32,
}

impl Authorized<can::View> {
    /// Waits until the job is DONE, and returns it as it is then.
    pub async fn job(&self, id: Id) -> Result<JobView> {
        self.ask(GetJob(id)).await
    }

    /// The job, described as its last attempt got it.
    pub async fn job_as_run(&self, id: Id) -> Result<JobView> {
        self.ask(GetJobAsRun(id)).await
    }

    pub async fn jobs(
        &self,
        within: Option<Id>,
        mut filter: Filter,
        after: Option<Id>,
        max: Option<usize>,
    ) -> Result<JobPage> {
        filter.search = filter.search.map(|text| text.to_lowercase());
        self.ask(ListJobs { within, filter, after, max: page_size(max)? }).await
    }

    /// Waits for a result after the cursor `after`, and returns a page of them.
    pub async fn results(&self, of: Id, order: Order, after: u64, max: Option<usize>) -> Result<ResultPage> {
        self.ask(ListResults { of, order, after, max: page_size(max)? }).await
    }

    /// Until the job is DONE, this is what its taker has uploaded so far, and the call makes the taker send more.
    pub async fn output(&self, id: Id, stream: OutputStream) -> Result<JobOutput> {
        let (JobView { rank, info, current, .. }, files) = (self.job(id).await?, self.space()?.files.clone());
        if let Some((secret, attempt, holder)) = current {
            let token = Token { rank, secret };
            self.ask(FollowOutput(token)).await?;
            let upload = live_upload(&token.to_string(), stream.name());
            let download =
                blocking(move || Download::of_upload(files.open_upload(holder.as_str(), &upload)?)).await?;
            return Ok(JobOutput { download, status: info.status, attempt });
        }
        let decided = info.history.iter().rfind(|attempt| Some(&attempt.taker) == info.taker.as_ref());
        let attempt = decided.map_or(info.attempts, |attempt| attempt.number);
        let content = match stream {
            OutputStream::Stdout => info.stdout,
            OutputStream::Stderr => info.stderr,
        };
        let download = Download::of_content(files, content.unwrap_or_default()).await?;
        Ok(JobOutput { download, status: info.status, attempt })
    }

    /// A file of a job's result, which may lie in one of the result's archives.
    pub async fn result_file(&self, id: Id, path: &str) -> Result<Download> {
        let (mut info, files) = (self.job(id.clone()).await?.info, self.space()?.files.clone());
        // A lost file is made again, and may then differ.
        if let Some(kept) = info.files.get(path).filter(|content| content.kept_at.is_some()) {
            self.await_outputs([kept].into_iter()).await?;
            info = self.job(id).await?.info;
        }
        if !info.files.contains_key(path) {
            let wanted = path.to_owned();
            info = unpack(&files, info, move |file| file == wanted).await?;
        }
        match info.files.remove(path) {
            Some(content) => {
                self.await_outputs([&content].into_iter()).await?;
                Download::of_content(files, content).await
            }
            None => refuse!(NotFound, "job {} is {} and has no file \"{path}\"", info.id, info.status),
        }
    }
}
