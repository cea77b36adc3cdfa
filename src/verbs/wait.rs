//! Implements `space wait`, which waits until jobs are DONE.

use super::Context;
use crate::failure::{Exit, Result, verdict};
use crate::ids::{Ids, check_not_purged, described};
use crate::progress::Progress;
use crate::terminal::note;
use clap::Args;
use space_model::units::{format_duration, parse_duration};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// Finding the jobs gets at least this long, so that `--timeout 0` still tells whether they are done.
const LOOKUP: Duration = Duration::from_secs(2);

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
        let ids = timeout_at(deadline.max(Instant::now() + LOOKUP), self.ids.once_decided(&client)).await;
        let late = |_| format!("timed out after {}, before the jobs were known", format_duration(timeout));
        for (id, client) in ids.map_err(|error| Exit::Timeout.because(late(error)))?? {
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
