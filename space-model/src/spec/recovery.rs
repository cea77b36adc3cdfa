//! A job's settings for handling failure: retries, replicas, checkpoints and rules.

use super::{JobSpec, is_default};
use crate::id::check_plain_name;
use crate::{Invalid, invalid, limits, text::excerpt, units};
use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};
use std::str::FromStr;

/// What happens when a rule matches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    Retry,
    /// The job fails at once, even if it has retries left.
    #[default]
    Fail,
    Succeed,
    /// The job runs again with the changes in the rule's alternative.
    Alternative,
    /// The job has more to do. It runs again, as often as it asks to, and spends no retry.
    Requeue,
}

impl Action {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Retry => "retry",
            Self::Fail => "fail",
            Self::Succeed => "succeed",
            Self::Alternative => "alternative",
            Self::Requeue => "requeue",
        }
    }
}

impl FromStr for Action {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let all = [Self::Retry, Self::Fail, Self::Succeed, Self::Alternative, Self::Requeue];
        match all.into_iter().find(|action| action.as_str().eq_ignore_ascii_case(text.trim())) {
            Some(action) => Ok(action),
            None => {
                invalid!(
                    "\"{}\" is not an action; use retry, fail, succeed, alternative or requeue",
                    excerpt(text)
                )
            }
        }
    }
}

/// Recognizes one way in which an attempt can end, called an exception. All conditions that are set must hold.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// The exception's name.
    pub name: String,
    /// The exit codes that match. A signal counts as 128 plus its number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exit_codes: Vec<i32>,
    /// A regular expression that some line of standard output must match.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stdout: Option<String>,
    /// A regular expression that some line of standard error must match.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stderr: Option<String>,
    pub action: Action,
    /// The changes to the job's description, for the action `alternative`.
    #[cfg_attr(feature = "openapi", schema(no_recursion))]
    #[serde(default, skip_serializing_if = "is_default")]
    pub alternative: Option<Box<JobSpec>>,
}

/// Reads `1,75,100-110`.
pub fn parse_exit_codes(text: &str) -> Result<Vec<i32>, Invalid> {
    let mut codes = std::collections::BTreeSet::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (first.trim().parse::<u8>(), last.trim().parse::<u8>()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => codes.extend((first..=last).map(i32::from)),
            _ => invalid!(
                "\"{}\" is not a list of exit codes from 1 to 255; write it like 1,75,100-110",
                excerpt(text)
            ),
        }
    }
    Ok(codes.into_iter().collect())
}

fn check_codes(codes: &[i32]) -> Result<(), Invalid> {
    match codes.iter().find(|code| !(1..=255).contains(*code)) {
        Some(code) => invalid!("{code} is not an exit code of a failure; those run from 1 to 255"),
        None => Ok(()),
    }
}

impl Rule {
    pub fn new(name: impl Into<String>, action: Action) -> Self {
        Self { name: name.into(), action, ..Self::default() }
    }

    #[doc(hidden)]
    pub fn compile(pattern: &str) -> Result<Regex, Invalid> {
        RegexBuilder::new(pattern).size_limit(1 << 20).build().map_err(|error| {
            let cause = error.to_string();
            let cause = cause.rsplit("error: ").next().unwrap_or_default();
            Invalid(format!("the pattern \"{}\" cannot be used: {cause}", excerpt(pattern)))
        })
    }

    #[doc(hidden)]
    pub fn reads_output(&self) -> bool {
        self.stdout.is_some() || self.stderr.is_some()
    }

    pub(super) fn weight(&self) -> usize {
        let texts = self.stdout.iter().chain(&self.stderr).chain([&self.name]).map(String::len);
        32 + 4 * self.exit_codes.len()
            + texts.chain(self.alternative.iter().map(|spec| spec.weight())).sum::<usize>()
    }

    fn check(&self) -> Result<(), Invalid> {
        check_codes(&self.exit_codes)?;
        self.stdout.iter().chain(&self.stderr).try_for_each(|pattern| Self::compile(pattern).map(drop))?;
        match (self.action, &self.alternative) {
            _ if self.exit_codes.is_empty() && !self.reads_output() => {
                invalid!("it needs exit codes, or a pattern for stdout or stderr")
            }
            (Action::Alternative, None) => invalid!("it needs the alternative that is to run"),
            (Action::Alternative, Some(spec)) if spec.alternatives().next().is_some() => {
                invalid!("an alternative cannot have one of its own")
            }
            (Action::Alternative, Some(spec)) => spec.check_changes(),
            (action, Some(_)) => invalid!("it has an alternative, but its action is {}", action.as_str()),
            (_, None) => Ok(()),
        }
    }
}

impl JobSpec {
    #[doc(hidden)]
    pub fn rule(&self, name: &str) -> Option<&Rule> {
        self.recovery.rules.iter().find(|rule| rule.name == name)
    }

    #[doc(hidden)]
    pub fn alternatives(&self) -> impl Iterator<Item = &JobSpec> {
        self.recovery.rules.iter().filter_map(|rule| rule.alternative.as_deref())
    }

    pub(super) fn check_recovery(&self) -> Result<(), Invalid> {
        check_codes(&self.recovery.retry_on)?;
        let longest = units::LONGEST.as_secs_f64();
        let reruns =
            |rule: &Rule| matches!(rule.action, Action::Retry | Action::Alternative | Action::Requeue);
        if [self.recovery.retry_backoff, self.recovery.retry_growth]
            .iter()
            .flatten()
            .any(|factor| !(1.0..=100.0).contains(factor))
        {
            invalid!("the factor for a retry's back-off or growth lies between 1 and 100");
        } else if self.recovery.retry_delay_seconds.is_some_and(|seconds| !(0.0..=longest).contains(&seconds))
        {
            invalid!("the delay before a retry lies between zero and 100 years");
        } else if self
            .recovery
            .checkpoint_seconds
            .is_some_and(|seconds| !(seconds > 0.0 && seconds <= longest))
        {
            invalid!("the time between checkpoints must be above zero and below 100 years");
        } else if self.recovery.replicas.is_some_and(|replicas| !(1..=limits::REPLICAS).contains(&replicas)) {
            invalid!("a job has 1 to {} replicas", limits::REPLICAS);
        } else if self.recovery.rules.len() > limits::RULES {
            invalid!("a job has at most {} rules", limits::RULES);
        } else if self.recovery.at_most_once
            && (self.recovery.retries > Some(0)
                || self.recovery.lost_retries > Some(0)
                || self.recovery.replicas > Some(1)
                || self.recovery.duplicate_stragglers
                || !self.recovery.retry_on.is_empty()
                || !self.recovery.checkpoint.is_empty()
                || self.recovery.rules.iter().any(reruns))
        {
            invalid!(
                "a job that runs at most once can have no retries, replicas, duplicates, checkpoints or alternatives; leave out one or the other"
            );
        }
        for (position, rule) in self.recovery.rules.iter().enumerate() {
            check_plain_name("exception's name", &rule.name)?;
            rule.check().map_err(|error| error.within(format_args!("the rule {}", rule.name)))?;
            if self.recovery.rules[..position].iter().any(|other| other.name == rule.name) {
                invalid!("two rules are named {}; rename one", rule.name);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exit_codes() {
        assert_eq!(parse_exit_codes("75, 1-3,2"), Ok(vec![1, 2, 3, 75]));
        for text in ["", "0", "256", "3-1", "1,", "-1", "x"] {
            assert!(parse_exit_codes(text).is_err(), "{text}");
        }
    }
}
