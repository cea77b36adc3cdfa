//! Implements `space wait`, which waits until jobs are DONE.

use super::Context;
use crate::failure::{Exit, Result, verdict};
use crate::ids::{Ids, check_not_purged, described, followers};
use crate::progress::Progress;
use crate::terminal::note;
use clap::Args;
use space_model::units::{format_duration, parse_duration};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

#[derive(Args)]
pub struct Wait {
    #[command(flatten)]
    ids: Ids,
    /// Give up after this long, with exit status 4; the jobs go on
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

impl Wait {
    pub async fn run(self, context: &mut Context) -> Result {
        let timeout = self.timeout.unwrap_or(space_model::units::LONGEST);
        let (client, deadline) = (context.connect.client()?, Instant::now() + timeout);
        let mut all_succeeded = true;
        let ids = self.ids.once_decided(&client, deadline).await?;
        let followers = timeout_at(deadline, followers(&client, &ids)).await;
        let followers = followers.unwrap_or_else(|_| Ok(vec![client; ids.len()]))?;
        for (id, client) in ids.into_iter().zip(followers) {
            let followed = timeout_at(deadline, Progress::new(0).follow(&client, &id, false)).await;
            let status = match followed {
                Ok(status) => status?,
                Err(_) => client
                    .clone()
                    .with_patience(Duration::ZERO)
                    .status(id.clone())
                    .await
                    .map_err(|error| Exit::Timeout.because(format_args!("timed out; {error}")))?,
            };
            check_not_purged(&id, &status)?;
            if context.json {
                context.out.json(&status)?;
            }
            if !status.is_done() {
                let why = status.blocked.as_ref().map(|reason| format!("; {reason}")).unwrap_or_default();
                return Err(Exit::Timeout.because(format_args!(
                    "timed out after {}; {id} has {}{why}",
                    format_duration(timeout),
                    status.summary()
                )));
            }
            let hint = if status.failed + status.skipped > 0 && !status.is_success() {
                format!("; see `space why {id}`")
            } else {
                String::new()
            };
            note(format_args!("{} is done, with {}{hint}", described(&id), status.summary()));
            status.advice.iter().for_each(note);
            all_succeeded &= status.is_success();
        }
        verdict(all_succeeded)
    }
}
