//! Lists the services that sites offer, and calls them.

use super::admission::{Admission, Authorized, Idempotency};
use super::downloads::Download;
use super::permission::can;
use super::{Submission, call_rows};
use crate::blocking::blocking;
use space_core::error::{Error, Result, refuse};
use space_core::state_machine::{GetData, GetDescriptions, GetJob, ListServices};
use space_model::id::Id;
use space_model::job::Status;
use space_model::service::{Arguments, FileArgument, Service, ServiceList, arguments_of};
use space_model::spec::{JobSpec, Source};
use space_model::wire::{BatchStatus, Calls, Descriptions, Part};
use space_model::{Invalid, limits};
use std::collections::HashMap;
use std::time::Duration;

/// How often a space that was just loaded is asked for its services.
const PAUSE: Duration = Duration::from_millis(250);

impl Admission {
    /// A space that was just loaded knows no service until a site has reconnected, so this waits for those that are wanted.
    pub(super) async fn services_with(&self, titles: &[&str], sites: &[String]) -> Result<ServiceList> {
        loop {
            let list = self.ask(ListServices).await?;
            if !list.settling || titles.iter().all(|title| list.find(title, sites).is_ok()) {
                return Ok(list);
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}

impl Authorized<can::View> {
    pub async fn services(&self, wanted: &[&str], sites: &[String]) -> Result<ServiceList> {
        self.services_with(wanted, sites).await
    }
}

impl Authorized<can::Submit> {
    pub async fn service(&self, title: &str, sites: &[String]) -> Result<Service> {
        Ok(self.services_with(&[title], sites).await?.find(title, sites)?)
    }

    /// The source that `job:ID/PATH` or `data:NAME` stands for. Any other stands for itself.
    async fn source(&self, text: &str) -> Result<String> {
        Ok(match text.split_once(':') {
            Some(("job", result)) => {
                let (id, path) = result.split_once('/').unwrap_or((result, ""));
                self.results_as_source(id.parse()?, path).await?.source
            }
            Some(("data", name)) if !name.contains(',') => self.ask(GetData(name.into())).await?.source,
            _ => {
                let stored = text.parse::<Source>()?.hash().map(String::from);
                self.check_stored(&self.caller.user, stored.into_iter().collect()).await?;
                text.into()
            }
        })
    }

    /// Submits calls as one batch, if all of them fit the signature.
    pub async fn call(
        &self,
        service: &Service,
        mut calls: Calls,
        once: Idempotency<'_>,
    ) -> Result<BatchStatus> {
        let (settings, name) = (std::mem::take(&mut calls.settings), calls.name.take());
        if !settings.sweep.is_empty() || !settings.command.arguments.is_empty() {
            refuse!(Invalid, "the settings of calls have no arguments and no sweep; give those beside them");
        }
        let called = service.clone();
        let mut rows = blocking(move || Ok(call_rows::expand(&called, calls)?)).await?;
        let mut sources = HashMap::<String, String>::new();
        for (argument, value) in rows.iter_mut().flat_map(|row| service.files(row)).collect::<Vec<_>>() {
            let within = |error: Error| error.kind.because(format!("the argument {argument}: {error}"));
            let FileArgument { name, source } =
                FileArgument::of(value).map_err(|error| within(error.into()))?;
            if !sources.contains_key(&source) {
                sources.insert(source.clone(), self.source(&source).await.map_err(within)?);
            }
            *value = FileArgument { name, source: sources[&source].clone() }.into();
        }
        let has_result_inputs = sources.keys().any(|source| source.starts_with("job:"));
        let (service, part) = (service.clone(), Part { name, has_result_inputs, ..Part::default() });
        let packing = blocking(move || {
            let (is_one, mut room, mut all) =
                (rows.len() == 1, limits::BODY_BYTES, Vec::<Vec<String>>::new());
            for (row, number) in rows.into_iter().zip(1..) {
                let within =
                    |error: Invalid| if is_one { error } else { error.within(format_args!("call {number}")) };
                let cells = service.cells(row).map_err(within)?;
                // Only neighbours with equally many files share a description.
                let is_shared = !cells.is_empty() && all.last().is_some_and(|last| last.len() == cells.len());
                let own = if is_shared { 0 } else { settings.weight() + size_of::<JobSpec>() };
                let bytes = own + cells.iter().map(String::len).sum::<usize>();
                room = room.checked_sub(bytes).ok_or_else(call_rows::too_many)?;
                all.push(cells);
            }
            let specs = service.describe(all, &settings);
            Submission { part, specs, ..Submission::default() }.into_part()
        });
        self.submit(packing.await?.0, once).await
    }

    /// Waits for the answer to a batch's one call, in which a file is `job:ID/NAME`. None if it is not there in time.
    pub async fn answer(&self, service: &Service, batch: u64) -> Result<Option<Arguments>> {
        let job = self.ask(GetJob(Id::Job(batch, 1))).await?.info;
        if job.status != Status::Done {
            return Ok(None);
        } else if !job.succeeded() {
            refuse!(
                CallFailed,
                "job {}: {}",
                job.id,
                job.reason.as_deref().unwrap_or("it has not succeeded")
            );
        }
        let output =
            Download::of_content(self.space()?.files.clone(), job.stdout.unwrap_or_default()).await?;
        if output.size > 2 * limits::ANSWER_BYTES as u64 {
            refuse!(CallFailed, "job {}: its output is too long for an answer", job.id);
        }
        let bytes = output.whole().await?;
        match service.read_answer(&job.id, &bytes) {
            Ok(answer) => Ok(Some(answer)),
            Err(error) => refuse!(CallFailed, "job {}: {error}", job.id),
        }
    }

    /// What is needed to submit a batch again.
    pub async fn descriptions(&self, id: Id) -> Result<Descriptions> {
        let jobs = self.ask(GetDescriptions(id)).await?;
        blocking(move || {
            let (mut weight, first) = (0, jobs.first().map(|job| &job.command.service));
            let calls = jobs.iter().flat_map(|spec| spec.jobs(1)).enumerate().map(|(position, (_, job))| {
                weight += job.weight();
                let fits = position < limits::PORTAL_JOBS && weight < limits::BODY_BYTES;
                arguments_of(&job).filter(|_| fits && Some(&job.command.service) == first)
            });
            Ok(Descriptions { calls: calls.collect(), jobs })
        })
        .await
    }
}
