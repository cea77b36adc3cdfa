//! Parses the command line and settings file of `space-server`, and runs the server.

use super::logging::{self, LogFormat};
use super::maintenance::MaintenanceVerb;
use super::reset_secrets::ResetSecrets;
use super::start::{HELP_WIDTH, run_and_exit};
use crate::failure::{ErrorContext, Exit, Result, usage};
use crate::signals;
use clap::{Parser, Subcommand};
use futures_util::StreamExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Deserialize;
use space_model::units::parse_duration;
use space_server::{ClientCertificates, Config, Oidc, Server};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::Duration;

/// The pause before the server restarts itself after a disk failure.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
enum Verb {
    #[command(flatten)]
    Maintenance(MaintenanceVerb),
    /// With all servers stopped, encrypt a database's token and TLS key with a new secret file, or replace them
    ResetSecrets(ResetSecrets),
}

/// Keeps tuple spaces and their jobs, and serves them over HTTP
#[derive(Parser, Deserialize, Default)]
#[command(name = "space-server", version, max_term_width = HELP_WIDTH, args_override_self = true)]
#[command(
    after_help = "Exit status: 0 success; 1 the data is damaged; 2 bad usage, or it cannot start; 3 it failed while serving."
)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    #[command(subcommand)]
    #[serde(skip)]
    task: Option<Verb>,
    /// The folder for the store and access.toml [default: $XDG_DATA_HOME/jobspace]
    #[arg(long, value_name = "DIR", global = true)]
    data: Option<PathBuf>,
    /// Where to listen, as HOST:PORT; port 0 picks a free one [default: 127.0.0.1:7878]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// How long a silent taker keeps its jobs [default: 2m]
    #[arg(long, value_name = "DURATION")]
    lease: Option<String>,
    /// How soon a dead taker is suspected; at most half the lease [default: 30s]
    #[arg(long, value_name = "DURATION")]
    detect: Option<String>,
    /// How seldom a live taker may be suspected by mistake [default: 1h]
    #[arg(long, value_name = "DURATION")]
    mistake_every: Option<String>,
    /// Purge a batch this long after its last job has finished [default: never]
    #[arg(long, value_name = "DURATION")]
    retain: Option<String>,
    /// A PostgreSQL database, as in postgres://user@host/name, which several servers can share [default: DIR/store]
    #[arg(long, value_name = "URL", global = true)]
    store: Option<String>,
    /// The file that encrypts the token and TLS key in that database; the first server makes it, and the others need a copy [default: DIR/secret]
    #[arg(long, value_name = "FILE", global = true)]
    secret_file: Option<PathBuf>,
    /// Where that database's other servers reach this one [default: the address listened on]
    #[arg(long, value_name = "URL")]
    advertise: Option<String>,
    /// How long the other servers wait for this one, if it falls silent, before they take over its spaces [default: 3s]
    #[arg(long, value_name = "DURATION")]
    term: Option<String>,
    /// The folder for large inputs and outputs, or s3://bucket/folder [default: DIR/files]
    #[arg(long, value_name = "DIR|URL", global = true)]
    files: Option<PathBuf>,
    /// The URL that clients use, if it is not the address listened on
    #[arg(long, value_name = "URL,…")]
    url: Option<String>,
    /// Speak TLS also on loopback; beyond it, that is the default
    #[arg(long)]
    tls: bool,
    /// The certificate and its chain as PEM, read anew when it changes [default: a generated one]
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// A proxy in front speaks TLS, so plain HTTP is served on any address
    #[arg(long)]
    behind_proxy: bool,
    /// The site's certificate authority as PEM, which access files then hold
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// End a connection that makes no progress for this long [default: 30s]
    #[arg(long, value_name = "DURATION")]
    stall: Option<String>,
    /// How long the audit log is kept [default: 90d]
    #[arg(long, value_name = "DURATION")]
    audit_retain: Option<String>,
    /// The hosts that webhooks may call, as HOST, HOST:PORT or *.DOMAIN [default: none]
    #[arg(long = "webhook-host", value_name = "HOST,…", value_delimiter = ',')]
    webhook_hosts: Vec<String>,
    /// How the log is written [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    #[arg(skip)]
    oidc: Option<Oidc>,
    #[arg(skip)]
    client_certificates: Option<ClientCertificates>,
    /// A TOML file with the options above as keys, and the tables oidc and client_certificates; the command line overrides it
    #[arg(long, value_name = "FILE", global = true)]
    #[serde(skip)]
    config: Option<PathBuf>,
}

impl Options {
    /// Reads the options from the file that `--config` names.
    fn file(&self) -> Result<Self> {
        let read = |path: &PathBuf| {
            let bytes = std::fs::File::open(path)
                .and_then(space_model::text::read_settings)
                .within(path.display())?;
            toml::from_str::<Self>(&space_model::text::decode(&bytes, None).within(path.display())?)
                .within(path.display())
        };
        Ok(self.config.as_ref().map(read).transpose()?.unwrap_or_default())
    }

    fn config(self, file: Self) -> Result<Config> {
        let Some(data) =
            self.data.or(file.data).or_else(|| space_model::wire::default_data_folder(std::env::var_os))
        else {
            usage!("neither XDG_DATA_HOME nor HOME is set; name a folder with --data");
        };
        let mut config = Config::new(data);
        if let Some(listen) = self.listen.or(file.listen) {
            let Some(address) = listen.to_socket_addrs().ok().and_then(|mut addresses| addresses.next())
            else {
                usage!("\"{listen}\" is not an address to listen on; write HOST:PORT, as in 127.0.0.1:7878");
            };
            config.listen = address;
        }
        let duration =
            |name, text: Option<String>| text.as_deref().map(parse_duration).transpose().within(name);
        config.lease = duration("--lease", self.lease.or(file.lease))?.unwrap_or(config.lease);
        config.detect = duration("--detect", self.detect.or(file.detect))?.unwrap_or(config.detect);
        config.mistake_every = duration("--mistake-every", self.mistake_every.or(file.mistake_every))?
            .unwrap_or(config.mistake_every);
        config.retain = duration("--retain", self.retain.or(file.retain))?;
        config.stall = duration("--stall", self.stall.or(file.stall))?.unwrap_or(config.stall);
        config.audit_retain = duration("--audit-retain", self.audit_retain.or(file.audit_retain))?
            .unwrap_or(config.audit_retain);
        config.tls_files = match (self.tls_cert.or(file.tls_cert), self.tls_key.or(file.tls_key)) {
            (Some(certificate), Some(key)) => Some([certificate, key]),
            (None, None) => None,
            _ => usage!(
                "--tls-cert and --tls-key belong together; give both, or neither for a generated certificate"
            ),
        };
        (config.tls, config.behind_proxy) = (self.tls || file.tls, self.behind_proxy || file.behind_proxy);
        (config.ca, config.oidc, config.client_certificates) =
            (self.ca.or(file.ca), file.oidc, file.client_certificates);
        (config.files, config.url) = (self.files.or(file.files), self.url.or(file.url));
        (config.store, config.advertise) = (self.store.or(file.store), self.advertise.or(file.advertise));
        config.secret_file = self.secret_file.or(file.secret_file);
        config.term = duration("--term", self.term.or(file.term))?.unwrap_or(config.term);
        config.webhook_hosts =
            if self.webhook_hosts.is_empty() { file.webhook_hosts } else { self.webhook_hosts };
        Ok(config)
    }
}

/// The server's `PATH`. It keeps sled from running `sync` at each opening, which would wait for every file system of the
/// machine. The store syncs its own files, and the server runs no other program.
const NO_PROGRAMS: &str = "/nonexistent";

/// Re-executes this program, since a failed sled can be reopened only by a new process. Returns only if `exec` fails.
fn reexec(address: Option<SocketAddr>) -> std::io::Error {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let listen = address.map(|address| format!("--listen={address}").into());
    arguments.extend(listen.filter(|listen| Some(listen) != arguments.last()));
    let program =
        std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
    let mut command = std::process::Command::new(program);
    command.arg0(arguments.first().cloned().unwrap_or_default()).args(arguments.iter().skip(1));
    command.env("PATH", NO_PROGRAMS).exec()
}

async fn serve(config: Config) -> Result {
    let (mut interruptions, mut is_stopping) = (signals::interruptions()?, false);
    let (error, exit, address) = match Server::start(config).await {
        Err(error) => (error, Exit::Usage, None),
        Ok(server) => {
            let address = server.address();
            let stop = async { is_stopping = interruptions.next().await.is_some() };
            let Err(error) = server.serve(stop).await else { return Ok(()) };
            (error, Exit::Server, Some(address))
        }
    };
    if error.may_work_after_restart() && !is_stopping {
        tracing::error!("{error}; trying again");
        if tokio::time::timeout(PAUSE, interruptions.next()).await.is_err() {
            tracing::error!("the server cannot start anew: {}", reexec(address));
        }
    }
    Err(exit.because(error))
}

/// Runs `space-server`.
pub fn main() -> ! {
    let mut options = Options::parse();
    if std::env::var_os("PATH").is_none_or(|path| path != NO_PROGRAMS) {
        // Re-execute with the empty `PATH`. If that fails, the server still works, only slower.
        drop(reexec(None));
    }
    let file = options.file();
    let format = options.log_format.or(file.as_ref().ok().and_then(|file| file.log_format));
    logging::start(options.task.is_none(), format.filter(|_| options.task.is_none()));
    // Raise the limit on open files, since each taker and each waiting client holds a connection.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();
    run_and_exit("space-server", true, async {
        match options.task.take() {
            Some(Verb::Maintenance(task)) => task.run(&options.config(file?)?).await,
            Some(Verb::ResetSecrets(reset)) => reset.run(&options.config(file?)?),
            None => serve(options.config(file?)?).await,
        }
    })
}
