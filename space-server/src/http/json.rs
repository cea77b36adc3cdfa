//! Reads the JSON of requests. An error names the key whose value is wrong.

use crate::service::Submission;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use space_core::error::{Error, Kind, Result, refuse};
use space_model::spec::JobSpec;
use space_model::text::excerpt;
use space_model::wire::{Quota, Rerun};

fn refusal(key: &str, error: &serde_json::Error) -> Error {
    let place = if key.is_empty() { String::new() } else { format!(" at {}", excerpt(key)) };
    Kind::Invalid.because(format!("the JSON cannot be read{place}: {error}"))
}

fn refusal_below(parent: &str, error: serde_path_to_error::Error<serde_json::Error>) -> Error {
    let path = if error.path().iter().next().is_none() { String::new() } else { error.path().to_string() };
    let dot = if parent.is_empty() || path.is_empty() || path.starts_with('[') { "" } else { "." };
    refusal(&format!("{parent}{dot}{path}"), error.inner())
}

pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    // Tracking the path takes time, so only a body that has failed is read with it.
    serde_json::from_slice(bytes).map_err(|error| {
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(bytes)) {
            Err(tracked) if error.is_data() => refusal_below("", tracked),
            _ => refusal("", &error),
        }
    })
}

/// `key` is the value's path in the body, for error messages. It is empty for the whole body.
fn from_value<T: DeserializeOwned>(key: &str, value: impl Into<Value>) -> Result<T> {
    serde_path_to_error::deserialize(value.into()).map_err(|error| refusal_below(key, error))
}

/// The keys of a JSON body that apply to the whole batch.
pub const OWN_KEYS: [&str; 14] = [
    "key",
    "name",
    "priority",
    "max_fails",
    "max_running",
    "open",
    "stream",
    "dry_run",
    "has_result_inputs",
    "held",
    "reserved_numbers",
    "webhook",
    "after",
    "after_each",
];

/// `key` is the description's path in the body, such as `jobs[2]`, for error messages.
fn spec(key: &str, mut fields: Map<String, Value>) -> Result<JobSpec> {
    let command_key = format!("{key}.command");
    let command: Option<Vec<String>> =
        from_value(command_key.trim_start_matches('.'), fields.remove("command"))?;
    let mut spec: JobSpec = from_value(key, fields)?;
    if let Some((program, arguments)) = command.as_deref().and_then(<[String]>::split_first) {
        if spec.command.executable.is_some() || !spec.command.arguments.is_empty() {
            refuse!(Invalid, "\"command\" is the executable with its arguments; give either it or those");
        }
        (spec.command.executable, spec.command.arguments) = (Some(program.clone()), arguments.into());
    }
    Ok(spec)
}

/// Reads one job's description, or a list of them under `jobs`, together with the batch's own keys.
pub fn submission(bytes: &[u8]) -> Result<Submission> {
    let mut fields: Map<String, Value> = from_bytes(bytes)?;
    let own = OWN_KEYS.into_iter().filter_map(|key| fields.remove_entry(key));
    let part = from_value("", Value::Object(own.collect()))?;
    let specs = match fields.remove("jobs") {
        Some(jobs) if fields.is_empty() => {
            let jobs = from_value::<Vec<Map<String, Value>>>("jobs", jobs)?.into_iter().enumerate();
            jobs.map(|(number, job)| spec(&format!("jobs[{number}]"), job)).collect::<Result<_>>()?
        }
        Some(_) => refuse!(Invalid, "beside \"jobs\", a batch has only {}", OWN_KEYS.join(", ")),
        None => vec![spec("", fields)?],
    };
    Ok(Submission { part, specs, ..Submission::default() })
}

pub fn rerun(bytes: &[u8]) -> Result<Rerun> {
    let mut fields: Map<String, Value> = from_bytes(bytes)?;
    let changes: Option<_> = from_value("changes", fields.remove("changes"))?;
    let changes = changes.map(|changes| spec("changes", changes)).transpose()?;
    Ok(Rerun { changes, ..from_value("", fields)? })
}

/// `Quota` ignores unknown keys, so that clients can read a newer server's quotas. So they are checked here.
pub fn quota(given: Map<String, Value>) -> Result<Quota> {
    let known = serde_json::json!(Quota::default());
    if let Some(key) = given.keys().find(|key| known.get(key).is_none()) {
        refuse!(Invalid, "a quota has no key {:?}; one without limits reads {known}", excerpt(key));
    }
    from_value("", given)
}
