//! Implements `space profile`, which stores access files under names.

use super::Context;
use crate::failure::{Result, usage};
use crate::terminal::{Table, note};
use clap::Subcommand;
use space_client::{Access, Client, Profiles};
use std::path::PathBuf;

#[derive(Subcommand)]
pub enum Profile {
    /// Keep a copy of an access file under a name, for --profile
    Add {
        /// The name to keep it under
        name: String,
        /// An access file [default: what the options for finding the server say]
        file: Option<PathBuf>,
        /// Replace a profile that has this name
        #[arg(long)]
        force: bool,
    },
    /// List the profiles
    List,
    /// Use a profile wherever nothing else names a server
    Use {
        /// The profile
        #[arg(required_unless_present = "none")]
        name: Option<String>,
        /// Go back to the server on this machine
        #[arg(long, conflicts_with = "name")]
        none: bool,
    },
    /// Forget a profile; its token stays valid
    Rm {
        /// The profile
        name: String,
    },
}

#[derive(serde::Serialize)]
struct Row {
    name: String,
    url: String,
    space: String,
    in_use: bool,
}

impl Profile {
    pub fn run(self, context: &mut Context) -> Result {
        let profiles = Profiles::of_user()?;
        match self {
            Self::Add { name, file, force } => {
                if !force && profiles.names().contains(&name) {
                    usage!("there is a profile {name}; choose another name, or add --force");
                }
                let access = match file {
                    Some(file) => context.connect.adjust(Access::from_file(file)?),
                    None => context.connect.access()?,
                };
                profiles.put(&name, Client::new(access)?.access())?;
                if profiles.in_use().is_none() {
                    crate::terminal::note(format_args!(
                        "use it with --profile {name}, or from now on with `space profile use {name}`"
                    ));
                }
                Ok(())
            }
            Self::Use { name, .. } => Ok(profiles.set_in_use(name.as_deref())?),
            Self::Rm { name } => Ok(profiles.remove(&name)?),
            Self::List => {
                let row = |name: String| {
                    let access =
                        profiles.get(&name).map(|access| (access.url().into(), access.space_name().into()));
                    let (url, space) = access.unwrap_or_else(|error| (error.to_string(), String::new()));
                    Row { in_use: profiles.in_use().as_ref() == Some(&name), name, url, space }
                };
                let rows: Vec<Row> = profiles.names().into_iter().map(row).collect();
                if rows.is_empty() && !context.json {
                    note("there are no profiles yet; add one with `space profile add NAME FILE`");
                }
                context.out.list(
                    context.json,
                    &rows,
                    &mut Table::new(["NAME", "URL", "SPACE", "IN USE"]),
                    |row| {
                        [
                            row.name.clone(),
                            row.url.clone(),
                            row.space.clone(),
                            if row.in_use { "yes" } else { "" }.into(),
                        ]
                    },
                )
            }
        }
    }
}
