//! `space-server`

use crate::failure::{Exit, Result, Within, usage};
use clap::Parser;
use futures_util::StreamExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Deserialize;
use space_model::units::parse_duration;
use space_server::{Config, Server};
use std::net::ToSocketAddrs;
use std::path::PathBuf;

/// Keeps tuple spaces and their jobs, and serves them over HTTP
#[derive(Parser, Deserialize, Default)]
#[command(name = "space-server", version)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// The folder for the store and access.toml [default: $XDG_DATA_HOME/jobspace]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The address to listen on; port 0 picks a free one [default: 127.0.0.1:7878]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// How long a silent taker keeps its jobs [default: 2m]
    #[arg(long, value_name = "DURATION")]
    lease: Option<String>,
    /// The folder for large inputs and outputs [default: DIR/files]
    #[arg(long, value_name = "DIR")]
    files: Option<PathBuf>,
    /// The URL that clients use, if it is not the address listened on
    #[arg(long)]
    url: Option<String>,
    /// A TOML file with the options above as keys; flags win over it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
}

impl Options {
    fn config(self) -> Result<Config> {
        let read = |path: &PathBuf| {
            let bytes = std::fs::read(path).within(path.display())?;
            toml::from_str::<Self>(&space_model::text::decode(&bytes, None).within(path.display())?)
                .within(path.display())
        };
        let file = self.config.as_ref().map(read).transpose()?.unwrap_or_default();
        let Some(data) =
            self.data.or(file.data).or_else(|| space_model::wire::default_data_folder(std::env::var_os))
        else {
            usage!("neither XDG_DATA_HOME nor HOME is set; name a folder with --data");
        };
        let mut config = Config::new(data);
        if let Some(listen) = self.listen.or(file.listen) {
            let Some(address) = listen.to_socket_addrs().ok().and_then(|mut addresses| addresses.next())
            else {
                usage!("\"{listen}\" is no address to listen on; write HOST:PORT, as in 127.0.0.1:7878");
            };
            config.listen = address;
        }
        config.lease = self
            .lease
            .or(file.lease)
            .map_or(Ok(config.lease), |lease| parse_duration(&lease))
            .within("--lease")?;
        (config.files, config.url) = (self.files.or(file.files), self.url.or(file.url));
        if config.files.as_ref().is_some_and(|files| files.to_string_lossy().contains("://")) {
            usage!("--files takes a folder");
        }
        Ok(config)
    }
}

pub fn main() -> ! {
    let options = Options::parse();
    super::start_logging(true);
    // Each taker and each waiting client holds a connection.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();
    super::finish("space-server", true, async {
        let mut interruptions = super::interruptions()?;
        let server = Server::start(options.config()?).await.map_err(|error| Exit::Usage.because(error))?;
        server
            .serve(async { _ = interruptions.next().await })
            .await
            .map_err(|error| Exit::Server.because(error))
    })
}
