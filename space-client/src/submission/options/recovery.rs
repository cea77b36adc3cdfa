//! Defines the options that say what happens on failure.

use crate::{JobSpec, Rule};
use clap::Args;
use space_model::spec::parse_exit_codes;
use space_model::units::parse_duration;
use space_model::{Invalid, invalid};
use std::time::Duration;

/// The alias makes clap treat a list of codes as one value. It would split up a plain `Vec<Vec<i32>>`.
type Codes = Vec<i32>;

#[doc = concat!("The options that say what happens when a job fails.")]
#[derive(Args, Debug, Clone, Default)]
#[non_exhaustive]
#[command(next_help_heading = "On failure")]
pub struct Recovery {
    /// Further attempts after a job has failed, on another taker if there is one [default: 0]
    #[arg(long, value_name = "N")]
    pub retries: Option<u32>,
    /// Retry only these exit codes, such as 1,75,100-110; three times unless --retries is given
    #[arg(long, value_name = "CODES", value_parser = parse_exit_codes)]
    pub retry_on: Vec<Codes>,
    /// The pause before the first retry [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub retry_delay: Option<Duration>,
    /// Each pause is this many times the one before, up to 64 times the first [default: 2]
    #[arg(long, value_name = "FACTOR")]
    pub retry_backoff: Option<f64>,
    /// If --time or --memory ended an attempt, the next gets this many times as much [default: 2]
    #[arg(long, value_name = "FACTOR")]
    pub retry_growth: Option<f64>,
    /// Further attempts after a site could not start a job or copy its files, or after a broken taker or an outage [default: 3]
    #[arg(long, value_name = "N")]
    pub site_retries: Option<u32>,
    /// Further attempts after a job's taker was lost [default: 5]
    #[arg(long, value_name = "N")]
    pub lost_retries: Option<u32>,
    /// Never run a job twice; one whose taker is lost fails
    #[arg(long)]
    pub at_most_once: bool,
    /// Run each job on this many takers at once; the first success wins
    #[arg(long, value_name = "N")]
    pub replicas: Option<u32>,
    /// Let idle takers run a second copy of unusually slow jobs
    #[arg(long)]
    pub duplicate_stragglers: bool,
    /// Files to save regularly while a job runs; its next attempt finds them in its folder
    #[arg(long, value_name = "GLOB")]
    pub checkpoint: Vec<String>,
    /// How often the checkpoint is saved [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub checkpoint_every: Option<Duration>,
    /// Shell code that takes back what a failed attempt has done; the job is not tried again before that has succeeded
    #[arg(long, value_name = "CODE")]
    pub undo: Option<String>,
    /// A rule for how an attempt ends. CONDITION is exit=CODES, stdout=REGEX or stderr=REGEX; ACTION is retry, fail, succeed, alternative or requeue
    #[arg(long, value_name = "NAME:CONDITION:ACTION", value_parser = rule)]
    pub on: Vec<Rule>,
    /// What to run instead when the rule NAME matches: shell code, or a JSDL file
    #[arg(long, value_name = "NAME=CODE|FILE")]
    pub alternative: Vec<String>,
}

fn rule(text: &str) -> Result<Rule, Invalid> {
    let parts = text.split_once(':').and_then(|(name, rest)| Some((name, rest.rsplit_once(':')?)));
    let Some((name, (condition, action))) = parts else {
        invalid!("write NAME:CONDITION:ACTION, as in busy:exit=75:retry or 'diverged:stderr=NaN:fail'");
    };
    let mut rule = Rule::new(name, action.parse()?);
    match condition.split_once('=') {
        Some(("exit", codes)) => rule.exit_codes = parse_exit_codes(codes)?,
        Some(("stdout", pattern)) => rule.stdout = Some(pattern.into()),
        Some(("stderr", pattern)) => rule.stderr = Some(pattern.into()),
        _ => invalid!("the condition is exit=CODES, stdout=REGEX or stderr=REGEX"),
    }
    Ok(rule)
}

impl Recovery {
    pub(crate) fn apply(&self, spec: &mut JobSpec) {
        let mut changes = JobSpec::default();
        (changes.recovery.retries, changes.recovery.site_retries, changes.recovery.lost_retries) =
            (self.retries, self.site_retries, self.lost_retries);
        (changes.recovery.retry_on, changes.recovery.retry_backoff, changes.recovery.retry_growth) =
            (self.retry_on.concat(), self.retry_backoff, self.retry_growth);
        (changes.recovery.at_most_once, changes.recovery.replicas, changes.recovery.duplicate_stragglers) =
            (self.at_most_once, self.replicas, self.duplicate_stragglers);
        [changes.recovery.retry_delay_seconds, changes.recovery.checkpoint_seconds] =
            [self.retry_delay, self.checkpoint_every].map(|time| Some(time?.as_secs_f64()));
        (changes.recovery.checkpoint, changes.recovery.rules) = (self.checkpoint.clone(), self.on.clone());
        changes.recovery.undo = self.undo.clone();
        spec.amend(&changes);
    }
}
