//! Implements `space goal`, which changes a batch's deadline or budget.

use super::Context;
use crate::failure::{Result, usage};
use crate::progress::warn_of_goal;
use clap::Args;
use space_client::Id;
use space_client::submission::GoalOptions;

#[derive(Args)]
pub struct Goal {
    /// A batch (12), or "last"
    id: Id,
    #[command(flatten)]
    options: GoalOptions,
    /// Remove its deadline and its budget
    #[arg(long, conflicts_with_all = ["deadline", "probability", "budget"])]
    none: bool,
}

impl Goal {
    pub async fn run(self, context: &mut Context) -> Result {
        let Some(goal) = self.options.goal().or(self.none.then(Default::default)) else {
            usage!("say what to change: --deadline, --probability, --budget or --none");
        };
        goal.check()?;
        let client = context.connect.client()?;
        let id = client.resolve(self.id).await?;
        client.set_goal(id.clone(), &goal).await?;
        let status = client.status(id).await?;
        warn_of_goal(&status);
        if context.json { context.out.json(&status) } else { Ok(()) }
    }
}
