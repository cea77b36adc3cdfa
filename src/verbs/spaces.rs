//! Implements `space spaces`, which lists, creates, shows and removes spaces.

use super::Context;
use crate::failure::Result;
use crate::terminal::Table;
use clap::{Args, Subcommand};
use space_client::{Hints, SpaceInfo};

#[derive(Args)]
pub struct Spaces {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// List the spaces, which is also the default
    List,
    /// Create a space, or change an existing one; new indexes and partitions replace the old
    Create {
        /// The space
        name: String,
        /// A path whose values many tuples share, such as /Task/kind
        #[arg(long, value_name = "PATH")]
        partition: Vec<String>,
        /// A path to look tuples up by, such as /Doc/@id
        #[arg(long, value_name = "PATH")]
        index: Vec<String>,
        /// Remove all hints
        #[arg(long, conflicts_with_all = ["partition", "index"])]
        no_hints: bool,
        /// Let its users see and change each other's jobs, tuples and files
        #[arg(long)]
        shared: bool,
        /// Keep them apart again, as in a new space
        #[arg(long, conflicts_with = "shared")]
        private: bool,
        /// The scheduling policy; a new space has fair
        #[arg(long, value_name = "NAME")]
        #[cfg_attr(feature = "local", arg(value_parser = space_core::replay::policies()))]
        policy: Option<String>,
    },
    /// Show a space's counts and hints
    Show {
        /// The space
        name: String,
    },
    /// Remove a space with all its tuples, jobs and files
    Rm {
        /// The space
        name: String,
    },
}

impl Spaces {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        let (spaces, detailed) = match self.action.unwrap_or(Action::List) {
            Action::List => (client.spaces().await?, false),
            Action::Show { name } => (vec![client.in_space(&name)?.info().await?], true),
            Action::Rm { name } => return Ok(client.in_space(&name)?.delete_space().await?),
            Action::Create { name, partition, index, no_hints, shared, private, policy } => {
                let hints = Some(Hints { partitions: partition, indexes: index })
                    .filter(|hints| no_hints || *hints != Hints::default());
                let space = client.in_space(&name)?;
                let mut info = space.create_space(hints.as_ref()).await?;
                if let Some(policy) = policy {
                    info = space.set_policy(&policy).await?;
                }
                (vec![if shared || private { space.share_space(shared).await? } else { info }], false)
            }
        };
        let row = |space: &SpaceInfo| {
            let hints = space
                .partitions
                .iter()
                .chain(&space.indexes)
                .map(|hint| format!("{}{}", hint.path, if hint.ready { "" } else { " (being built)" }));
            let [tuples, leased, jobs, waiters] =
                [space.tuples, space.leased, space.jobs, space.waiters].map(|count| count.to_string());
            [
                space.name.clone(),
                if space.shared { "yes" } else { "no" }.into(),
                space.policy.clone(),
                tuples,
                leased,
                jobs,
                waiters,
                hints.collect::<Vec<_>>().join(", "),
            ]
        };
        context.out.list(
            context.json,
            &spaces,
            &mut Table::new(["NAME", "SHARED", "POLICY", "TUPLES", "LEASED", "JOBS", "WAITERS", "HINTS"]),
            row,
        )?;
        for partition in
            spaces.iter().flat_map(|space| &space.partitions).filter(|_| detailed && !context.json)
        {
            context.out.line("")?;
            context.out.list(
                false,
                &partition.counts,
                &mut Table::new([&partition.path, "TUPLES"]),
                |count| [count.value.clone(), count.tuples.to_string()],
            )?;
        }
        Ok(())
    }
}
