//! Implements `space audit`, which prints the audit log.

use super::{CHUNK, Context};
use crate::failure::Result;
use crate::terminal::Table;
use clap::Args;
use futures_util::TryStreamExt;
use space_client::AuditEntry;
use space_model::units::parse_duration;
use std::time::Duration;

#[derive(Args)]
pub struct Audit {
    /// How far back to start [default: all that is kept]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Only this user's requests
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

fn row(entry: &AuditEntry) -> [String; 7] {
    let [user, via] = [&entry.user, &entry.via].map(|text| text.clone().unwrap_or_else(|| "-".into()));
    let detail = if entry.count > 1 {
        format!("and {} like it", entry.count - 1)
    } else {
        entry.detail.clone().unwrap_or_default()
    };
    [
        entry.time.strftime("%F %TZ").to_string(),
        user,
        via,
        entry.address.clone(),
        entry.status.to_string(),
        entry.action.clone(),
        detail,
    ]
}

impl Audit {
    pub async fn run(self, context: &mut Context) -> Result {
        let mut entries = context.connect.client()?.audit(self.since, self.user.as_deref()).try_chunks(CHUNK);
        let mut table = Table::new(["TIME", "USER", "VIA", "ADDRESS", "STATUS", "ACTION", "DETAIL"]);
        while let Some(entries) = entries.try_next().await.map_err(|error| error.1)? {
            context.out.list(context.json, &entries, &mut table, row)?;
        }
        Ok(())
    }
}
