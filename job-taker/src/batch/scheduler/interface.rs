//! The trait that each batch system implements, with its requests and states.

use super::Refusal;
use space_model::spec::{Resources, shell_quote};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// File names in the folder that a submission runs in: the script, and the batch job's output.
pub const SCRIPT: &str = "script";
pub const LOG: &str = "log";
/// A file in which the script may save the batch system's kill message, for [`Scheduler::parse_end`].
pub const KILLED: &str = "killed";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Request {
    pub name: String,
    pub folder: PathBuf,
    pub nodes: u64,
    /// The resources on each node.
    pub share: Resources,
    /// The processes on each node, if the job is parallel.
    pub per_node: Option<u64>,
    pub is_exclusive: bool,
    pub time: Option<Duration>,
    /// The site's submit options. They override ours, except for the requested time, memory and GPUs.
    pub options: Vec<String>,
}

impl Request {
    /// One core for a minute. If even this is refused, the size is not the cause.
    pub fn smallest(options: Vec<String>) -> Self {
        let share = Resources { cpus: 1, ..Resources::default() };
        Self { nodes: 1, share, time: Some(Duration::from_secs(60)), options, ..Self::default() }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum State {
    Waiting,
    Running,
    /// Still queued, but it will never start, unless [`Scheduler::check_stuck`] finds otherwise.
    Stuck,
    Ended(End),
}

/// How a batch job has ended. The texts follow its name in a message.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum End {
    /// Its script has ended by itself.
    #[error("ended without a result")]
    Exited,
    #[error("passed the batch system's time limit")]
    Time,
    #[error("passed the batch system's memory limit")]
    Memory,
    #[error("passed the batch system's limit {0}")]
    Limit(String),
    #[error("is no longer known to the batch system")]
    Unknown,
    /// It was cancelled or pre-empted, or lost its node.
    #[error("{0}")]
    Lost(String),
    #[error("cannot start: {0}")]
    Unstarted(Refusal),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    pub id: String,
    pub name: String,
    pub state: State,
    /// Why it waits, in the batch system's words.
    pub reason: Option<String>,
}

pub trait Scheduler: Send + Sync {
    fn submit(&self, request: &Request) -> Vec<String>;
    fn read_id(&self, printed: &str) -> Option<String>;

    /// The batch script. It runs `command` once, or on each node if `spread` is given. `mailbox` is already shell-quoted.
    fn script(&self, command: &str, _mailbox: &str, spread: Option<&Request>) -> String {
        let spread = spread.and_then(|request| self.each_node(command, request));
        format!("#!/bin/sh\n{}\n", spread.unwrap_or_else(|| format!("exec {command}")))
    }

    /// One query for all the jobs of these accounts.
    fn list(&self, accounts: &str) -> Vec<String>;
    /// Parses the job list. None if the output is truncated or garbled.
    fn read_list(&self, printed: &str) -> Option<Vec<Entry>>;

    /// Asks why these jobs wait, if the list does not say.
    fn reasons(&self, _ids: &[&str]) -> Option<Vec<String>> {
        None
    }
    fn read_reason(&self, _printed: &str, _id: &str) -> Option<String> {
        None
    }

    /// Commands to check whether a job is really stuck. Here and below, the outputs of several commands are parsed as one text.
    fn check_stuck(&self, _id: &str) -> Vec<Vec<String>> {
        Vec::new()
    }
    /// Ok if the job could start, or else the reason why not. None if the output does not say.
    fn parse_stuck_check(&self, _printed: &str, reason: &str, _: &Request) -> Option<Result<(), Refusal>> {
        Some(Err(reason.into()))
    }

    /// The command that cancels jobs. The caller appends their ids.
    fn cancel(&self) -> Vec<String>;

    /// The command that raises a running job's time limit to `time`.
    fn extend(&self, _id: &str, _time: Duration) -> Option<Vec<String>> {
        None
    }

    /// Commands to find out what happened to a job without a result, which either `is_stuck` or is no longer listed.
    fn query_end(&self, id: &str, is_stuck: bool) -> Vec<Vec<String>>;
    fn parse_end(&self, printed: &str) -> Option<End>;

    /// Asks whether and when such a job would start, without submitting it.
    fn dry_run(&self, _: &Request) -> Option<Vec<String>> {
        None
    }
    fn read_forecast(&self, _printed: &str) -> Option<jiff::Timestamp> {
        None
    }

    /// Commands that list the nodes' resources. Later submissions also depend on their output.
    fn survey(&self) -> Vec<Vec<String>>;
    fn read_survey(&self, printed: &str) -> Vec<Resources>;

    /// The queue's time limit, for batch systems whose refusals do not name it.
    fn read_longest(&self, _survey: &str) -> Option<Duration> {
        None
    }

    /// The variable that holds a batch job's id, and the other variables that a program needs to use the allocation.
    fn variables(&self) -> (&str, &[&str]);

    /// Shell code that runs a command once on each node of a batch job. None if batch jobs on several nodes are not supported.
    fn each_node(&self, command: &str, request: &Request) -> Option<String>;
}

/// The batch script that runs `program` once, or on each node if `spread` is given.
pub fn script(scheduler: &dyn Scheduler, program: &Path, mailbox: &Path, spread: Option<&Request>) -> String {
    let [program, mailbox] = [program, mailbox].map(|path| shell_quote(&path.to_string_lossy()).into_owned());
    let command = format!("{program} inside {mailbox} \"${{{}:-unknown}}\"", scheduler.variables().0);
    scheduler.script(&command, &mailbox, spread)
}
