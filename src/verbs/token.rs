//! Implements `space token`, which creates, lists, revokes and replaces tokens.

use super::Context;
use crate::failure::{ErrorContext, Result, usage};
use crate::terminal::{Table, note, warn};
use clap::{Args, Subcommand};
use space_client::{Client, NewToken, Role, TokenInfo};
use space_model::units::parse_duration;
use space_model::wire::{DEFAULT_SPACE, EVERY};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Subcommand)]
pub enum Token {
    /// Create a token and print it; it cannot be shown again
    Create(Create),
    /// List the tokens
    List,
    /// End tokens, and their requests that are under way
    Revoke {
        /// The tokens, by their names
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
    /// Replace the token in the servers' access.toml and print the new one; this ends all pilots' tokens too
    ReplaceAdmin {
        /// Also write a new file with all that an admin needs, for --access
        #[arg(long, value_name = "FILE")]
        access_file: Option<PathBuf>,
    },
}

/// A temporary file and its final path. It is created before the token, so that no token is issued that cannot be saved.
struct NewFile(tempfile::NamedTempFile, PathBuf);

impl NewFile {
    fn begin(path: &Path) -> Result<Self> {
        if path.symlink_metadata().is_ok() {
            usage!("{} exists; choose another name, or remove it", path.display());
        }
        let path = std::path::absolute(path).within(path.display())?;
        Ok(Self(tempfile::NamedTempFile::new_in(path.with_file_name("")).within(path.display())?, path))
    }
}

/// Prints a new token, and writes its access file.
fn print_and_save_token(
    info: &TokenInfo,
    file: Option<NewFile>,
    client: &Client,
    context: &mut Context,
) -> Result {
    let token = info.token.as_deref().unwrap_or_default();
    if context.json { context.out.json(info) } else { context.out.line(token) }?;
    let Some(NewFile(mut file, path)) = file else { return Ok(()) };
    let has_default = [EVERY, DEFAULT_SPACE].iter().any(|space| info.roles.contains_key(*space));
    let first = info.roles.keys().next().filter(|_| !has_default);
    let access =
        first.into_iter().fold(client.access().for_token(token)?, |access, space| access.space(space));
    file.write_all(access.to_toml()?.as_bytes())
        .and_then(|()| file.as_file().sync_all())
        .within(path.display())?;
    file.persist_noclobber(&path).within(path.display())?;
    Ok(())
}

#[derive(Args)]
pub struct Create {
    /// The token's name, for lists and the audit log
    name: String,
    /// admin, user, taker or viewer; with SPACE= before it, in that space alone
    #[arg(long, value_name = "[SPACE=]ROLE,…", required = true, value_delimiter = ',')]
    role: Vec<String>,
    /// The spaces that a plain role is for [default: that of --space, else all]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    spaces: Vec<String>,
    /// The user who owns the jobs submitted with it; a user can have several tokens [default: its name]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// How long it lasts [default: until it is revoked]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    expires: Option<Duration>,
    /// Also write an access file with the token and the server's URL
    #[arg(long, value_name = "FILE")]
    access_file: Option<PathBuf>,
}

impl Create {
    fn roles(&self, space: Option<&str>) -> Result<BTreeMap<String, Role>> {
        let (named, plain): (Vec<_>, Vec<_>) = self.role.iter().partition(|role| role.contains('='));
        if plain.len() > 1 || plain.is_empty() && !self.spaces.is_empty() {
            usage!("give one plain --role for the --spaces, and any others as --role SPACE=ROLE");
        }
        let default = [space.unwrap_or(EVERY).to_owned()];
        let spaces = if self.spaces.is_empty() { &default[..] } else { &self.spaces };
        let plain = plain.iter().flat_map(|role| spaces.iter().map(|space| (space.as_str(), role.as_str())));
        let all = plain.chain(named.iter().filter_map(|role| role.split_once('=')));
        all.map(|(space, role)| Ok((space.into(), role.parse()?))).collect()
    }

    async fn run(self, client: &Client, context: &mut Context) -> Result {
        let roles = self.roles(context.connect.space.as_deref())?;
        let file = self.access_file.as_deref().map(NewFile::begin).transpose()?;
        let known = client.spaces().await?;
        let expires_seconds = self.expires.map(|time| time.as_secs_f64());
        let info = client
            .create_token(&NewToken { name: self.name, user: self.user, roles, expires_seconds })
            .await?;
        for space in info
            .roles
            .keys()
            .filter(|space| *space != EVERY && known.iter().all(|known| known.name != **space))
        {
            warn(format_args!("there is no space {space} yet; create it with `space spaces create {space}`"));
        }
        print_and_save_token(&info, file, client, context)
    }
}

fn row(token: &TokenInfo) -> [String; 5] {
    let roles: Vec<_> = token
        .roles
        .iter()
        .map(|(space, role)| if space == EVERY { role.to_string() } else { format!("{space}={role}") })
        .collect();
    let expires = token.expires.map_or("never".into(), |time| {
        let is_past = std::time::SystemTime::from(time) <= std::time::SystemTime::now();
        format!("{}{}", time.strftime("%F %RZ"), if is_past { " (expired)" } else { "" })
    });
    [
        token.name.clone(),
        token.user.clone(),
        roles.join(","),
        token.created.strftime("%F %RZ").to_string(),
        expires,
    ]
}

impl Token {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        match self {
            Self::Create(create) => create.run(&client, context).await,
            Self::List => {
                let tokens = client.tokens().await?;
                if tokens.is_empty() && !context.json {
                    note("there is no token but the server's own; make one with `space token create`");
                }
                context.out.list(
                    context.json,
                    &tokens,
                    &mut Table::new(["NAME", "USER", "ROLES", "CREATED", "EXPIRES"]),
                    row,
                )
            }
            Self::ReplaceAdmin { access_file } => {
                let file = access_file.as_deref().map(NewFile::begin).transpose()?;
                print_and_save_token(&client.replace_admin_token().await?, file, &client, context)?;
                note(
                    "each server's access.toml has the new token; earlier copies of that file no longer work",
                );
                Ok(())
            }
            Self::Revoke { names } => {
                for name in names {
                    client.revoke_token(&name).await?;
                }
                note("jobs that were submitted before go on; `space cancel` ends them");
                Ok(())
            }
        }
    }
}
