//! One service, whose calls Python checks one at a time and submits in groups.

use crate::batch::Template;
use crate::connection::Connection;
use crate::waiting::{from_json, to_json, to_python};
use pyo3::prelude::*;
use space_client::submission::Context;
use space_client::{CheckedCall, JobSpec, Type};
use space_model::service::Arguments;
use std::sync::Arc;

#[pyclass(frozen, module = "jobspace._native")]
pub struct Service {
    connection: Connection,
    service: Arc<space_client::Service>,
    settings: JobSpec,
}

#[pyclass(frozen, module = "jobspace._native")]
pub struct Call {
    checked: CheckedCall,
    #[pyo3(get)]
    size: usize,
}

#[pymethods]
impl Service {
    #[new]
    fn new(py: Python<'_>, name: &str, template: &Template) -> PyResult<Self> {
        let (connection, mut settings) = (template.connection.clone(), template.template.job.clone());
        let list = connection
            .runtime
            .wait(py, connection.client.service_list_for(name, &settings.requires.sites))?;
        let service = list.find(name, &settings.requires.sites).map_err(to_python)?;
        service.assign(&mut settings);
        settings.check().map_err(to_python)?;
        Ok(Self { connection, service: service.into(), settings })
    }

    fn declaration(&self) -> PyResult<String> {
        to_json(&*self.service)
    }

    /// Checks the arguments, and uploads their files.
    fn check(&self, py: Python<'_>, arguments: &str) -> PyResult<Call> {
        let arguments: Arguments = from_json(arguments)?;
        let checked = if self.service.inputs.iter().any(|field| field.kind == Type::File) {
            let (client, service) = (self.connection.client.clone(), self.service.clone());
            let context = Context::new(std::env::current_dir()?);
            self.connection
                .runtime
                .wait_apart(py, async move || client.check_call(&service, arguments, &context).await)?
        } else {
            CheckedCall::without_files(&self.service, arguments).map_err(to_python)?
        };
        Ok(Call { size: checked.size(), checked })
    }

    fn jobs(&self, calls: Vec<PyRef<'_, Call>>) -> PyResult<String> {
        to_json(&CheckedCall::jobs(
            &self.service,
            calls.iter().map(|call| call.checked.clone()),
            &self.settings,
        ))
    }
}
