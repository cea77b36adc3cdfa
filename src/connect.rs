//! Defines the options that say which server to connect to, and builds a client from them.

use clap::Args;
use space_client::{Access, Error, Profiles};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How long a command waits for a server that was started just before it, and how often it looks.
pub const SERVER_START: Duration = Duration::from_secs(1);
pub const PAUSE: Duration = Duration::from_millis(50);

#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "Finding the server")]
pub struct Connect {
    /// The server's URL, or several to try in turn [default: SPACE_URL]
    #[arg(long, global = true, value_name = "URL,…", conflicts_with = "access")]
    url: Option<String>,
    /// A file that holds the token for --url [default: SPACE_TOKEN]
    #[arg(long, global = true, value_name = "FILE", requires = "url")]
    token_file: Option<PathBuf>,
    /// An access file [default: SPACE_ACCESS, else the profile in use, else the one in the default data folder]
    #[arg(long, global = true, value_name = "FILE")]
    access: Option<PathBuf>,
    /// An access file that `space profile` keeps [default: SPACE_PROFILE]
    #[arg(long, global = true, value_name = "NAME", conflicts_with_all = ["url", "access"])]
    profile: Option<String>,
    /// The site's certificate authority as PEM, trusted beside the system's [default: SPACE_CA]
    #[arg(long, global = true, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// The space to use; a taker can serve several, separated by commas [default: the access file's, else main]
    #[arg(long, global = true, value_name = "NAME")]
    pub space: Option<String>,
    /// With `--local`, the way to a kept run's store, and that run's batch.
    #[arg(skip)]
    pub local: Option<(Access, u64)>,
}

impl Connect {
    pub fn access(&self) -> space_client::Result<Access> {
        if let Some((access, _)) = &self.local {
            return Ok(access.clone());
        }
        let access = match (&self.url, &self.token_file, &self.access, &self.profile) {
            (Some(url), Some(file), ..) => Access::with_token_file(url, file)?,
            (Some(url), None, ..) => {
                let token = std::env::var("SPACE_TOKEN")
                    .map_err(|_| Error::Invalid("--url needs --token-file, or SPACE_TOKEN".into()))?;
                Access::new(url, token)
            }
            (None, _, Some(file), _) => Access::from_file(file)?,
            (None, _, None, Some(name)) => Profiles::of_user()?.get(name)?,
            (None, _, None, None) => Access::discover()?,
        };
        Ok(self.adjust(access.with_trust_from_environment()))
    }

    /// Whether any of these options is on the command line.
    pub fn is_given(&self) -> bool {
        self.url.is_some()
            || self.access.is_some()
            || self.profile.is_some()
            || self.ca.is_some()
            || self.space.is_some()
    }

    /// Applies --ca and --space.
    pub fn adjust(&self, access: Access) -> Access {
        self.space.iter().fold(self.ca.iter().fold(access, Access::ca), Access::space)
    }

    /// Like `access`, but retries for `timeout`, because a server that has just started may not have written its access file
    /// yet.
    pub fn access_within(&self, timeout: Duration) -> space_client::Result<Access> {
        let start = Instant::now();
        loop {
            match self.access() {
                Err(Error::NoServer(_)) if start.elapsed() < timeout => std::thread::sleep(PAUSE),
                found => return found,
            }
        }
    }

    /// The client for `space`. It gives up after a minute, since an interactive user prefers an error to a long wait.
    pub fn client(&self) -> space_client::Result<space_client::Client> {
        let access = self.access_within(SERVER_START)?;
        Ok(space_client::Client::new(access)?.with_patience(Duration::from_secs(60)))
    }
}
