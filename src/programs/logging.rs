//! Sets up logging to standard error.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

static WRITES_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    /// Lines for people
    Text,
    /// An object on each line
    Json,
}

/// `SPACE_LOG` sets the level.
pub fn start(is_service: bool, format: Option<LogFormat>) {
    let level = std::env::var("SPACE_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(if is_service { Level::INFO } else { Level::WARN });
    let is_json = format == Some(LogFormat::Json);
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(!is_json && std::io::stderr().is_terminal())
        .with_target(false)
        .with_max_level(level)
        .log_internal_errors(false);
    // `object_store` logs every retry, so its level is capped. The line per request is too much for the default text log.
    let wanted = Targets::new().with_default(level).with_target("object_store", level.min(Level::WARN));
    #[cfg(feature = "local")]
    let wanted = wanted.with_target(
        space_server::REQUEST_LOG,
        if is_json || level > Level::INFO { level } else { Level::ERROR },
    );
    match (is_json, is_service) {
        (true, _) => logs.json().flatten_event(true).with_span_list(false).finish().with(wanted).init(),
        (false, true) => logs.finish().with(wanted).init(),
        (false, false) => logs.without_time().finish().with(wanted).init(),
    }
    WRITES_JSON.store(is_json, Ordering::Relaxed);
}

pub fn writes_json() -> bool {
    WRITES_JSON.load(Ordering::Relaxed)
}
