//! Turns the start of a job into a call of one of the site's services.

use super::messages::{Call, Launch, ServiceCall, WRAPPER};
use crate::error::JobError;
use crate::staging::{JobPaths, temporary_name};
use space_model::service::{Service, WORK_FOLDER};
use space_model::{Invalid, invalid, text::excerpt, units};
use std::path::Path;
use std::time::Duration;

/// A resident process that does not answer would otherwise hold its call for ever.
const RESIDENT_TIME: Duration = Duration::from_secs(600);

/// The line that the program reads. A file is its absolute path, and only ever one of the call's own inputs.
fn request(service: &Service, paths: &JobPaths<'_>) -> Result<String, Invalid> {
    let mut arguments = service.read_arguments(&paths.spec.command.arguments)?;
    for (argument, file) in service.files(&mut arguments) {
        let name = file.as_str().unwrap_or_default();
        let path = paths.staged(name).ok().filter(|path| path != Path::new(paths.folder) && path.exists());
        let Some(path) = path.as_ref().and_then(|path| path.to_str()) else {
            invalid!("the argument {argument}: the call has no input {:?}", excerpt(name));
        };
        *file = path.into();
    }
    Ok(serde_json::Value::Object(arguments).to_string())
}

/// `worker` tells which calls may share a process, if any may.
pub fn make_call(
    launch: &mut Launch,
    service: &Service,
    paths: &JobPaths<'_>,
    worker: Option<(u64, u64)>,
) -> Result<(), JobError> {
    // No input lies in its working directory, where an interpreter might take it for a module.
    if let Some(cwd) = launch.env.get_mut(std::ffi::OsStr::new(WRAPPER)) {
        launch.cwd = paths.folder.join(WORK_FOLDER).into();
        cwd.clone_from(&launch.cwd);
    } else {
        // It lasts as long as the process, and its files can be renamed into a call's folder.
        launch.cwd = paths.folder.with_file_name(temporary_name(paths.folder)).into();
        launch.temporary = Some(launch.cwd.clone());
    }
    let own_time =
        service.needs.time_seconds.map(units::seconds).or(service.resident.then_some(RESIDENT_TIME));
    if paths.spec.requires.time_seconds.is_none() {
        launch.time = launch.time.into_iter().chain(own_time).min();
    }
    let idle = service.resident.then(|| units::seconds(service.idle_seconds));
    launch.call = Some(Call {
        text: request(service, paths)?,
        env: Default::default(),
        worker: worker.filter(|_| service.resident),
        service: Some(ServiceCall { outputs: service.outputs.clone(), idle }),
    });
    Ok(())
}
