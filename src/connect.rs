//! The options that find a server.

use clap::Args;
use space_client::{Access, Error};
use std::path::PathBuf;

#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "Finding the server")]
pub struct Connect {
    /// The server's URL, or several separated by commas [default: SPACE_URL]
    #[arg(long, global = true, conflicts_with = "access")]
    url: Option<String>,
    /// A file that holds the token for --url [default: SPACE_TOKEN]
    #[arg(long, global = true, value_name = "FILE", requires = "url")]
    token_file: Option<PathBuf>,
    /// A server's access.toml [default: SPACE_ACCESS, else the one in the default data folder]
    #[arg(long, global = true, value_name = "FILE")]
    access: Option<PathBuf>,
    /// The space to use
    #[arg(long, global = true, value_name = "NAME", default_value = space_model::wire::DEFAULT_SPACE)]
    space: String,
}

impl Connect {
    pub fn access(&self) -> space_client::Result<Access> {
        let access = match (&self.url, &self.token_file, &self.access) {
            (Some(url), Some(file), _) => Access::with_token_file(url, file)?,
            (Some(url), None, _) => {
                let token = std::env::var("SPACE_TOKEN")
                    .map_err(|_| Error::Invalid("--url needs --token-file, or SPACE_TOKEN".into()))?;
                Access::new(url, token)
            }
            (None, _, Some(file)) => Access::from_file(file)?,
            (None, _, None) => Access::discover()?,
        };
        Ok(access.space(&self.space))
    }

    /// For `space`, whose user would rather hear of a failure than wait long for its end.
    pub fn client(&self) -> space_client::Result<space_client::Client> {
        Ok(space_client::Client::new(self.access()?)?.with_patience(std::time::Duration::from_secs(60)))
    }
}
