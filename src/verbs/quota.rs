//! Implements `space quota` and `space whoami`, which set and show users' limits and usage.

use super::Context;
use crate::failure::{Result, usage};
use crate::terminal::{Table, note, printable};
use clap::{Args, Subcommand};
use space_client::Quota;
use space_model::Invalid;
use space_model::units::{format_size, parse_size};

#[derive(Subcommand)]
pub enum Quotas {
    /// Change the given limits of a user
    Set(Set),
    /// List the quotas that are set
    List,
    /// Show a user's usage and quota in the space
    Show {
        /// The user [default: you]
        user: Option<String>,
    },
    /// Remove all of a user's limits
    Rm {
        /// The user, or '*' for all who have no limits of their own
        user: String,
    },
}

#[derive(Args)]
#[command(after_help = "In place of a number, \"default\" removes that limit.")]
pub struct Set {
    /// The user, or '*' for all who have no limits of their own
    user: String,
    /// Jobs that are not DONE, in each space
    #[arg(long, value_name = "N", value_parser = count)]
    queued: Option<Setting>,
    /// Jobs that are with takers, in each space
    #[arg(long, value_name = "N", value_parser = count)]
    running: Option<Setting>,
    /// Tuples in each space
    #[arg(long, value_name = "N", value_parser = count)]
    tuples: Option<Setting>,
    /// Tuples, descriptions, results and files in each space
    #[arg(long, value_name = "SIZE", value_parser = size)]
    bytes: Option<Setting>,
    /// Requests that wait or watch [default: 500]
    #[arg(long, value_name = "N", value_parser = count)]
    waiters: Option<Setting>,
    /// Requests a second [default: 5000]
    #[arg(long, value_name = "N", value_parser = count)]
    rate: Option<Setting>,
    /// The user's share of the takers, relative to other users [default: 1]
    #[arg(long, value_name = "N", value_parser = count)]
    weight: Option<Setting>,
}

#[derive(Clone, Copy)]
struct Setting(Option<u64>);

fn count(text: &str) -> Result<Setting, std::num::ParseIntError> {
    (text != "default").then(|| text.parse()).transpose().map(Setting)
}

fn size(text: &str) -> Result<Setting, Invalid> {
    (text != "default").then(|| parse_size(text)).transpose().map(Setting)
}

const NAMES: [&str; 7] = ["queued", "running", "tuples", "bytes", "waiters", "rate", "weight"];

fn cells(Quota { queued, running, tuples, bytes, waiters, rate, weight }: Quota) -> [String; 7] {
    let count = |count: Option<u64>| count.map_or("-".into(), |count| count.to_string());
    [
        count(queued),
        count(running),
        count(tuples),
        bytes.map_or("-".into(), format_size),
        count(waiters),
        count(rate),
        count(weight),
    ]
}

/// Prints a user's role, usage and quota. Without `user` it shows the caller's, which is `space whoami`.
pub async fn show(context: &mut Context, user: Option<&str>) -> Result {
    let client = context.connect.client()?;
    let account = client.account(user).await?;
    if context.json {
        return context.out.json(&account);
    }
    let role = account.role.map(|role| format!(", with the role {role}")).unwrap_or_default();
    context.out.line(printable(&format!("{}{role} in {}", account.user, client.address())))?;
    let space_client::Usage { queued, running, tuples, bytes, waiters } = account.usage;
    let [queued, running, tuples, bytes, waiters] = [queued, running, tuples, bytes, waiters].map(Some);
    let (used, most) = (
        cells(Quota { queued, running, tuples, bytes, waiters, rate: None, weight: None }),
        cells(account.quota),
    );
    let rows: Vec<_> =
        NAMES.into_iter().zip(used).zip(most).map(|((name, used), most)| [name.into(), used, most]).collect();
    context.out.list(false, &rows, &mut Table::new(["WHAT", "USED", "QUOTA"]), Clone::clone)
}

impl Quotas {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        match self {
            Self::Show { user } => show(context, user.as_deref()).await,
            Self::Rm { user } => Ok(client.set_quota(&user, &Quota::default()).await?),
            Self::Set(Set { user, queued, running, tuples, bytes, waiters, rate, weight }) => {
                let settings = [queued, running, tuples, bytes, waiters, rate, weight];
                if settings.iter().all(Option::is_none) {
                    usage!("name a limit to set: --{}", NAMES.join(", --"));
                }
                let mut quota = client.quotas().await?.users.remove(&user).unwrap_or_default();
                let Quota { queued, running, tuples, bytes, waiters, rate, weight } = &mut quota;
                for (limit, setting) in
                    [queued, running, tuples, bytes, waiters, rate, weight].into_iter().zip(settings)
                {
                    *limit = setting.map_or(*limit, |setting| setting.0);
                }
                Ok(client.set_quota(&user, &quota).await?)
            }
            Self::List => {
                #[derive(serde::Serialize)]
                struct Row {
                    user: String,
                    #[serde(flatten)]
                    quota: Quota,
                }
                let rows: Vec<_> = client
                    .quotas()
                    .await?
                    .users
                    .into_iter()
                    .map(|(user, quota)| Row { user, quota })
                    .collect();
                if rows.is_empty() && !context.json {
                    note("no quota is set; set one with `space quota set`");
                }
                let mut table =
                    Table::new(["USER", "QUEUED", "RUNNING", "TUPLES", "BYTES", "WAITERS", "RATE", "WEIGHT"]);
                context.out.list(context.json, &rows, &mut table, |row| {
                    let [queued, running, tuples, bytes, waiters, rate, weight] = cells(row.quota);
                    [row.user.clone(), queued, running, tuples, bytes, waiters, rate, weight]
                })
            }
        }
    }
}
