//! Implements `space limit`, which manages the counts that hold for the whole space.

use super::Context;
use crate::failure::Result;
use crate::terminal::Table;
use clap::Subcommand;
use space_client::{Amount, ResourceUse};

#[derive(Subcommand)]
pub enum Limits {
    /// Let the running jobs together have at most N of what they ask for with --resource NAME
    Set {
        /// The limit's name, such as matlab
        name: String,
        /// How much there is; jobs that are running keep what they have
        #[arg(value_name = "N")]
        amount: Amount,
    },
    /// List the limits, and how much of each is in use
    List,
    /// Remove limits; the jobs that ask for them then wait
    Rm {
        /// The limits to remove
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

impl Limits {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        match self {
            Self::Set { name, amount } => client.set_limit(&name, amount).await?,
            Self::Rm { names } => {
                for name in names {
                    client.remove_limit(&name).await?;
                }
            }
            Self::List => {
                let row = |limit: &ResourceUse| {
                    [limit.name.clone(), limit.amount.to_string(), limit.used.to_string()]
                };
                context.out.list(
                    context.json,
                    &client.limits().await?,
                    &mut Table::new(["NAME", "LIMIT", "USED"]),
                    row,
                )?;
            }
        }
        Ok(())
    }
}
