//! Dependencies between steps or batches, and their conditions.

use crate::{Invalid, invalid, text::excerpt};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// How the jobs that are waited for must end.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum When {
    /// All succeed.
    #[default]
    Success,
    /// All are DONE, and at least one has failed.
    Failure,
    /// All are DONE, and at least one has failed, or was cancelled or skipped.
    NoSuccess,
    /// All are DONE.
    Always,
    /// All are DONE, and at least one has ended with this exception.
    Exception(String),
    /// All succeed, and none with this exception.
    Without(String),
}

/// A dependency, written `FROM` or `FROM:WHEN`, as in `fit`, `fit:failure`, `fit:always`, `fit:diverged` or `fit:!diverged`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub struct Edge {
    /// A step's name, or an ID if the dependency is on another batch.
    pub from: String,
    pub when: When,
}

impl When {
    pub fn exception(&self) -> Option<&str> {
        match self {
            Self::Exception(name) | Self::Without(name) => Some(name),
            _ => None,
        }
    }
}

impl FromStr for When {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let when = match (text, text.strip_prefix('!')) {
            ("success", _) => Self::Success,
            ("failure", _) => Self::Failure,
            ("!success", _) => Self::NoSuccess,
            ("always", _) => Self::Always,
            (_, Some(name)) => Self::Without(name.into()),
            (name, None) => Self::Exception(name.into()),
        };
        if when.exception().is_some_and(|name| crate::id::check_plain_name("", name).is_err()) {
            invalid!("\"{}\" is neither success, failure, always nor an exception's name", excerpt(text));
        }
        Ok(when)
    }
}

impl fmt::Display for When {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Success => f.write_str("success"),
            Self::Failure => f.write_str("failure"),
            Self::NoSuccess => f.write_str("!success"),
            Self::Always => f.write_str("always"),
            Self::Exception(name) => f.write_str(name),
            Self::Without(name) => write!(f, "!{name}"),
        }
    }
}

impl Edge {
    pub fn new(from: impl ToString, when: When) -> Self {
        Self { from: from.to_string(), when }
    }
}

impl FromStr for Edge {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (from, when) = text.rsplit_once(':').unwrap_or((text, "success"));
        crate::id::check_name("name of what to wait for", from.trim())?;
        Ok(Self::new(from.trim(), when.trim().parse()?))
    }
}

impl fmt::Display for Edge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.when {
            When::Success if !self.from.contains(':') => f.write_str(&self.from),
            _ => write!(f, "{}:{}", self.from, self.when),
        }
    }
}

impl TryFrom<String> for Edge {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Edge> for String {
    fn from(edge: Edge) -> Self {
        edge.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edges_read_back_as_written() {
        for text in ["a", "12.1-5:failure", "a:always", "a:nan", "a:!nan", "run:7:success"] {
            assert_eq!(text.parse::<Edge>().unwrap().to_string(), text);
        }
        for text in ["", ":always", "a:", "a:!", "a:b c"] {
            assert!(text.parse::<Edge>().is_err(), "{text}");
        }
    }
}
