//! Reads the JSON of requests. An error names the key whose value is wrong.

use serde::de::DeserializeOwned;
use serde_json::Value;
use space_core::error::{Error, Kind, Result};
use space_model::text::excerpt;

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
pub fn from_value<T: DeserializeOwned>(key: &str, value: impl Into<Value>) -> Result<T> {
    serde_path_to_error::deserialize(value.into()).map_err(|error| refusal_below(key, error))
}
