//! Implements `space usage`, which shows core-hours and cost by user and site.

use super::Context;
use crate::failure::Result;
use crate::terminal::{Table, note};
use clap::{Args, ValueEnum};
use space_client::SiteUsage;
use space_model::units::format_amount;
use space_model::wire::EVERY;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum By {
    User,
    Site,
}

#[derive(Args)]
pub struct Usage {
    /// Add up each user's sites, or each site's users
    #[arg(long, value_name = "WHAT")]
    by: Option<By>,
}

impl Usage {
    pub async fn run(self, context: &mut Context) -> Result {
        let mut sums = BTreeMap::new();
        for row in context.connect.client()?.usage().await? {
            let user = if self.by == Some(By::Site) { EVERY.into() } else { row.user };
            let site = if self.by == Some(By::User) { EVERY.into() } else { row.site };
            let sum = sums.entry((user.clone(), site.clone())).or_insert(SiteUsage {
                user,
                site,
                ..SiteUsage::default()
            });
            (sum.attempts, sum.failures) = (sum.attempts + row.attempts, sum.failures + row.failures);
            (sum.core_hours, sum.cost) = (sum.core_hours + row.core_hours, sum.cost + row.cost);
        }
        if sums.is_empty() && !context.json {
            note("no attempt has ended yet");
        }
        let mut table = Table::new(["USER", "SITE", "ATTEMPTS", "FAILED", "CORE-HOURS", "COST"]);
        context.out.list(context.json, &sums.into_values().collect::<Vec<_>>(), &mut table, |row| {
            let [attempts, failures] = [row.attempts, row.failures].map(|count| count.to_string());
            [
                row.user.clone(),
                row.site.clone(),
                attempts,
                failures,
                format_amount(row.core_hours),
                format_amount(row.cost),
            ]
        })
    }
}
