//! Lists the services that sites offer, and calls them.

use crate::submission::{Context, Uploads, resolve_files};
use crate::transport::Call;
use crate::{Backoff, Client, Error, Id, JobSpec, OfferedService, Result, Service};
use serde::Serialize;
use serde::de::DeserializeOwned;
use space_model::invalid;
use space_model::service::{Arguments, ServiceList};
use std::time::{Duration, Instant};

/// The longest wait for a service's site to reconnect, even if the server keeps restarting.
const RECONNECTING: Duration = Duration::from_secs(15);

/// One call's arguments, which have been checked, and whose files are on the server.
#[derive(Debug, Clone)]
pub struct CheckedCall(Vec<String>);

impl CheckedCall {
    /// Checks arguments that name no file.
    #[doc(hidden)]
    pub fn without_files(service: &Service, arguments: Arguments) -> Result<Self> {
        Ok(Self(service.cells(arguments)?))
    }

    /// Roughly the bytes that it takes in a request.
    pub fn size(&self) -> usize {
        self.0.iter().map(|cell| cell.len() + 3).sum()
    }

    /// The jobs that make these calls, with the retries, sites and other settings of `settings`.
    pub fn jobs(
        service: &Service,
        calls: impl IntoIterator<Item = Self>,
        settings: &JobSpec,
    ) -> Vec<JobSpec> {
        service.describe(calls.into_iter().map(|call| call.0).collect(), settings)
    }
}

impl Client {
    #[doc(hidden)]
    pub async fn service_list(&self) -> Result<ServiceList> {
        self.ask(Call::get(&["services"])).await
    }

    /// The list in which to look for this service.
    #[doc(hidden)]
    pub async fn service_list_for(&self, title: &str, sites: &[String]) -> Result<ServiceList> {
        self.service_list_once(|list| list.find(title, sites).is_ok()).await
    }

    /// A server that has just started knows no service until a site has reconnected, so this waits for that.
    #[doc(hidden)]
    pub async fn service_list_once(&self, is_enough: impl Fn(&ServiceList) -> bool) -> Result<ServiceList> {
        let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_millis(500)));
        loop {
            let list = self.service_list().await?;
            if !list.settling || is_enough(&list) || began.elapsed() > RECONNECTING {
                return Ok(list);
            }
            tokio::time::sleep(backoff.pause()).await;
        }
    }

    /// The services that connected sites offer to the caller.
    pub async fn services(&self) -> Result<Vec<OfferedService>> {
        Ok(self.service_list_once(|list| !list.services.is_empty()).await?.services)
    }

    /// The service `NAME` or `NAME@VERSION`. It is refused if that could mean several.
    pub async fn service(&self, name: &str) -> Result<Service> {
        Ok(self.service_list_for(name, &[]).await?.find(name, &[])?)
    }

    /// Checks a call's arguments, which are a struct or a JSON object, and uploads its files. A file is a path from the context's
    /// folder, a URL, `data:NAME` or `job:ID/NAME`.
    pub async fn check_call(
        &self,
        service: &Service,
        arguments: impl Serialize,
        context: &Context,
    ) -> Result<CheckedCall> {
        let Ok(serde_json::Value::Object(mut arguments)) = serde_json::to_value(arguments) else {
            invalid!("a call's arguments are a struct or a JSON object");
        };
        let mut uploads = Uploads::new(Some(self.clone()));
        resolve_files(service, &mut arguments, context, &mut uploads).await?;
        let checked = CheckedCall::without_files(service, arguments)?;
        uploads.send(self).await.map(|()| checked)
    }

    /// Calls a service, and waits for its answer. A file in that is `job:ID/NAME`, which can be another call's argument.
    ///
    /// ```no_run
    /// # fn main() -> space_client::Result<()> {
    /// let client = space_client::blocking::Client::discover()?;
    /// let answer: serde_json::Value = client.call("area", serde_json::json!({ "width": 2, "height": 3 }))?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn call<T: DeserializeOwned>(&self, name: &str, arguments: impl Serialize) -> Result<T> {
        let service = self.service(name).await?;
        let call = self.check_call(&service, arguments, &Context::new(".")).await?;
        let batch = self.submit(CheckedCall::jobs(&service, [call], &JobSpec::default())).await?.batch;
        self.wait(batch).await?;
        let job = self.job(Id::Job(batch, 1)).await?;
        if !job.succeeded() {
            return Err(Error::CallFailed(Box::new(job)));
        }
        let answer = service.read_answer(&job.id, &self.bytes(job.stdout.as_ref()).await?)?;
        T::deserialize(serde_json::Value::Object(answer)).map_err(|error| {
            Error::Invalid(format!("the answer of job {} does not fit the type: {error}", job.id))
        })
    }
}
