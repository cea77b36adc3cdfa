//! Implements `space dashboard`, which prints a sign-in link for the dashboard.

use super::Context;
use crate::failure::Result;
use crate::terminal::note;
use clap::Args;
use space_client::Id;
use space_model::{limits, units};

#[derive(Args)]
pub struct Dashboard {
    /// The batch (12) or job (12.7) to show first
    id: Option<Id>,
}

impl Dashboard {
    /// No browser is started, since other users of the machine could read the link in its arguments.
    pub async fn run(self, context: &mut Context) -> Result {
        let url = context.connect.client()?.dashboard_link(self.id).await?;
        if context.json {
            return context.out.json(&serde_json::json!({ "url": url }));
        }
        note(format_args!(
            "Open this link within {}. It signs one browser in as you.",
            units::format_duration(limits::SIGN_IN_LIFE)
        ));
        context.out.line(url)
    }
}
