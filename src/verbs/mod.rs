//! The verbs of `space`, a file for each.

pub mod audit;
pub mod call;
pub mod cat;
pub mod close;
pub mod control;
pub mod dashboard;
pub mod data;
pub mod deploy;
pub mod events;
pub mod fetch;
pub mod goal;
pub mod graph;
pub mod incidents;
pub mod install_help;
pub mod jobs;
pub mod kept_run;
pub mod limit;
pub mod profile;
pub mod quota;
pub mod report;
pub mod reproduce;
pub mod retry;
pub mod run;
pub mod services;
mod short_help;
#[cfg(feature = "local")]
pub mod simulate;
pub mod slurm;
pub mod spaces;
pub mod status;
pub mod submit;
pub mod takers;
pub mod token;
pub mod tuple;
pub mod usage;
pub mod wait;
pub mod why;

use crate::connect::Connect;
use crate::terminal::Out;

/// What every verb is given.
pub struct Context {
    pub connect: Connect,
    pub json: bool,
    pub out: Out,
}

/// How many items of a stream are handled, and flushed, at a time.
const CHUNK: usize = 1000;

/// Implements `space ready`. The health check needs no token, so a URL alone is enough.
pub async fn ready(context: &Context, url: Option<String>) -> crate::failure::Result {
    let start = std::time::Instant::now();
    loop {
        let client = match (&url, context.connect.access()) {
            (Some(url), Err(space_client::Error::NoServer(_))) => {
                space_client::Client::new(context.connect.adjust(space_client::Access::new(url, "")))?
            }
            _ => context.connect.client()?,
        };
        match client.ready(url.as_deref()).await {
            // A server that was started just now may have yet to listen, or to write its new URL into the access file.
            Err(_) if start.elapsed() < crate::connect::SERVER_START => {
                tokio::time::sleep(crate::connect::PAUSE).await
            }
            outcome => return Ok(outcome?),
        }
    }
}
