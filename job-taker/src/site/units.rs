//! Reads the sizes and durations in a site file.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use space_model::units::{parse_duration, parse_size};
use std::time::Duration;

pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    parse_size(&text(deserializer)?).map(Some).map_err(D::Error::custom)
}

/// One size, or a list of them.
pub fn sizes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    let values = value.as_array().cloned().unwrap_or_else(|| vec![value]);
    values.into_iter().filter_map(|value| size(value).map_err(D::Error::custom).transpose()).collect()
}

pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&text(deserializer)?).map(Some).map_err(D::Error::custom)
}

pub fn period<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let period = duration(deserializer)?.filter(|period| !period.is_zero());
    period.ok_or_else(|| D::Error::custom("this must be longer than zero"))
}

/// Reads any value as text, so that a bare number gets the error about its missing unit.
fn text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    toml::Value::deserialize(deserializer).map(|value| text_of(&value))
}

pub fn text_of(value: &toml::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}
