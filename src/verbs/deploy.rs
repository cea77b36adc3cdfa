//! Implements `space deploy`, which starts, checks and stops takers on a list of hosts over ssh.

use super::Context;
use crate::failure::{ErrorContext, Result, usage, verdict};
use crate::terminal::{PROCESS, note, printable};
use clap::{Args, ValueEnum};
use futures_util::{StreamExt, stream};
use space_client::submission::input_name;
use space_model::limits::SETTINGS_BYTES;
use space_model::spec::shell_quote;
use space_model::text;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use tokio::io::AsyncWriteExt;

/// What runs on each host.
const SCRIPT: &str = include_str!("deploy.sh");
/// The timeout for one step on one host, such as copying the program.
const STEP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);
const AT_ONCE: usize = 8;

#[derive(Args)]
pub struct Deploy {
    /// On each line a host as ssh takes it, and then any options for its job-taker; - reads standard input
    file: PathBuf,
    /// What to do on each host
    #[arg(value_enum, default_value = "start")]
    action: Action,
    /// A site file to copy to each host
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The job-taker to copy to hosts that have none on PATH [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
    /// The command that reaches a host, with its options
    #[arg(long, value_name = "COMMAND", default_value = "ssh")]
    ssh: String,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Action {
    /// Start a taker on each host that has none
    Start,
    /// Say whether each runs and is connected
    Check,
    /// Let each finish its jobs and leave
    Drain,
    /// Have each give its jobs back and leave
    Stop,
}

struct Host {
    name: String,
    options: Vec<String>,
}

fn hosts(file: &Path) -> Result<Vec<Host>> {
    let bytes = PROCESS.read_up_to(file, SETTINGS_BYTES, "a list of hosts", "split it")?;
    let origin = input_name(file);
    let (text, mut hosts) = (text::decode(&bytes, None).within(&origin)?, Vec::<Host>::new());
    for (number, line) in text::lines(&text) {
        let Some(words) = shlex::split(line) else {
            usage!("{origin}, line {number}: a quote is not closed")
        };
        match words.split_first() {
            Some((name, _)) if name.starts_with('-') => {
                usage!("{origin}, line {number}: a line starts with a host, and options follow")
            }
            Some((name, _)) if hosts.iter().any(|host| host.name == *name) => {
                usage!("{origin}, line {number}: {name} is listed twice; keep one line")
            }
            Some((name, options)) => hosts.push(Host { name: name.clone(), options: options.into() }),
            None => {}
        }
    }
    if hosts.is_empty() {
        usage!("{origin} lists no host; write one on each line");
    }
    Ok(hosts)
}

/// The files that a host gets. They travel on standard input, so no token shows among a process's arguments.
struct DeployBundle {
    access: String,
    site: Option<Vec<u8>>,
    program: PathBuf,
    /// True if the user gave `--program`. It is then copied whatever the host's architecture is.
    is_chosen: bool,
}

struct Remote<'a> {
    ssh: &'a [String],
    host: &'a Host,
}

impl Remote<'_> {
    async fn run(&self, arguments: &[&str], input: &[u8]) -> Result<String, String> {
        // One line, since the user's login shell reads it first, and csh takes no line breaks in quotes.
        let script: Vec<_> =
            SCRIPT.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
        let script = script.join(" ");
        let words =
            ["sh", "-c", &script, "deploy", &self.host.name].into_iter().chain(arguments.iter().copied());
        let line = words.map(|word| shell_quote(word).into_owned()).collect::<Vec<_>>().join(" ");
        let mut command = tokio::process::Command::new(&self.ssh[0]);
        command.args(&self.ssh[1..]).args([
            "-o",
            "BatchMode=yes",
            "-o",
            "ConnectTimeout=20",
            "-T",
            "--",
            &self.host.name,
            &line,
        ]);
        let child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn();
        let mut child = child.map_err(|error| format!("{} cannot be started: {error}", self.ssh[0]))?;
        let stdin = child.stdin.take();
        let talking = async {
            tokio::join!(async move { stdin?.write_all(input).await.ok() }, child.wait_with_output()).1
        };
        let silent =
            |_| format!("it has not finished within {}", space_model::units::format_duration(STEP_TIMEOUT));
        let output = tokio::time::timeout(STEP_TIMEOUT, talking)
            .await
            .map_err(silent)?
            .map_err(|error| error.to_string())?;
        // A login script may print other things first.
        let last =
            |bytes| String::from_utf8_lossy(bytes).trim().lines().last().unwrap_or_default().to_owned();
        if output.status.success() { Ok(last(&output.stdout)) } else { Err(last(&output.stderr)) }
    }

    async fn start(&self, bundle: &DeployBundle) -> Result<String, String> {
        match self.run(&["look"], b"").await?.as_str() {
            "running" => return self.run(&["check"], b"").await,
            "installed" => {}
            machine
                if machine.eq_ignore_ascii_case(&format!(
                    "linux {}",
                    rustix::system::uname().machine().to_string_lossy()
                )) || bundle.is_chosen =>
            {
                let program = tokio::fs::read(&bundle.program).await;
                self.run(
                    &["put", "job-taker"],
                    &program.map_err(|error| format!("{}: {error}", bundle.program.display()))?,
                )
                .await?;
            }
            machine => {
                return Err(format!(
                    "it is {machine} and has no job-taker on PATH; install one there, or name one with --program"
                ));
            }
        }
        self.run(&["put", "site.toml"], bundle.site.as_deref().unwrap_or_default()).await?;
        self.run(&["put", "access.toml"], bundle.access.as_bytes()).await?;
        self.run(
            &["start"].into_iter().chain(self.host.options.iter().map(String::as_str)).collect::<Vec<_>>(),
            b"",
        )
        .await
    }
}

impl Deploy {
    fn bundle(&self, context: &Context) -> Result<DeployBundle> {
        #[cfg(feature = "local")]
        self.config.as_deref().map(job_taker::Site::read).transpose()?;
        #[cfg(not(feature = "local"))]
        if self.config.is_some() {
            return Err(crate::failure::needs_local_feature("checking the site file of --config"));
        }
        let read = |path: &PathBuf| {
            std::fs::File::open(path).and_then(space_model::text::read_settings).within(path.display())
        };
        let site = self.config.as_ref().map(read).transpose()?;
        let beside =
            || std::env::current_exe().map(|own| own.with_file_name("job-taker")).within("job-taker");
        let (access, program) =
            (context.connect.access()?.portable()?.to_toml()?, self.program.clone().map_or_else(beside, Ok)?);
        Ok(DeployBundle { access, site, program, is_chosen: self.program.is_some() })
    }

    pub async fn run(self, context: &mut Context) -> Result {
        let Some(ssh) = shlex::split(&self.ssh).filter(|words| !words.is_empty()) else {
            usage!("--ssh needs a command")
        };
        let (hosts, bundle) =
            (hosts(&self.file)?, (self.action == Action::Start).then(|| self.bundle(context)).transpose()?);
        let act = async |host| {
            let remote = Remote { ssh: &ssh, host };
            let outcome = match (&bundle, self.action) {
                (Some(bundle), _) => remote.start(bundle).await,
                (_, Action::Drain) => remote.run(&["drain"], b"").await,
                (_, Action::Stop) => remote.run(&["stop"], b"").await,
                _ => remote.run(&["check"], b"").await,
            };
            (host, outcome)
        };
        let (mut outcomes, mut failures) = (stream::iter(&hosts).map(act).buffered(AT_ONCE), 0);
        while let Some((host, outcome)) = outcomes.next().await {
            let (is_ok, said) = (outcome.is_ok(), outcome.unwrap_or_else(|error| error));
            failures += usize::from(!is_ok);
            match context.json {
                true => {
                    context.out.json(&serde_json::json!({ "host": host.name, "ok": is_ok, "state": said }))
                }
                false => context.out.line(printable(&format!(
                    "{}: {}{said}",
                    host.name,
                    if is_ok { "" } else { "FAILED: " }
                ))),
            }?;
            context.out.flush()?;
        }
        if failures > 0 {
            note(format_args!("{failures} of {} hosts failed", hosts.len()));
        }
        verdict(failures == 0)
    }
}
