//! IDs of batches and jobs, and checks for names, hashes and relative paths.

use crate::{Invalid, invalid, limits, text::excerpt};
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// Why a batch is gone although its ID exists.
pub const NUMBER_REUSED: &str =
    "its ID now belongs to other jobs, as happens when an older backup is restored; submit it again";

/// One or more jobs, as users name them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Id {
    /// `12`
    Batch(u64),
    /// `12.7`
    Job(u64, u64),
    /// `12.1-50`
    Range(u64, RangeInclusive<u64>),
    /// `last`: the caller's latest batch.
    Last,
    /// The JobID that the writer of a job tuple chose. Failing that, a batch's name, or jobs of a batch that is not given by
    /// its number, such as `last.3` or `screen.1-50`.
    Named(String),
}

impl FromStr for Id {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text == "last" {
            return Ok(Self::Last);
        }
        if !text.bytes().all(|b| b.is_ascii_digit() || b == b'.' || b == b'-') {
            check_name("JobID", text)?;
            return Ok(Self::Named(text.into()));
        }
        let number = |part: &str| part.parse::<u64>().ok().filter(|number| *number > 0);
        let numbered = || {
            let Some((batch, jobs)) = text.split_once('.') else {
                return number(text).map(Self::Batch);
            };
            match jobs.split_once('-') {
                None => Some(Self::Job(number(batch)?, number(jobs)?)),
                Some((first, last)) => Some(Self::Range(number(batch)?, number(first)?..=number(last)?))
                    .filter(|_| number(first) <= number(last)),
            }
        };
        match numbered() {
            Some(id) => Ok(id),
            // A name such as the date 2027-01-31 has only these characters too, but cannot be mistaken for a numeric ID.
            None if text.matches(['.', '-']).count() > 1
                && (text.matches('.').count() != 1 || text.matches('-').count() > 1)
                && text.starts_with(|c: char| c.is_ascii_digit()) =>
            {
                check_name("JobID", text)?;
                Ok(Self::Named(text.into()))
            }
            None => invalid!(
                "\"{}\" is not an ID; write a batch (12), a job (12.7), a range (12.1-50) or \"last\"",
                excerpt(text)
            ),
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Batch(batch) => write!(f, "{batch}"),
            Self::Job(batch, index) => write!(f, "{batch}.{index}"),
            Self::Range(batch, jobs) => write!(f, "{batch}.{}-{}", jobs.start(), jobs.end()),
            Self::Last => f.write_str("last"),
            Self::Named(name) => f.write_str(name),
        }
    }
}

impl Id {
    /// Reads `screen`, `screen.7` or `screen.1-50`. `find` gives the number of the batch that has a name.
    #[doc(hidden)]
    pub fn by_batch_name(text: &str, find: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        let jobs = || {
            let (name, jobs) = text.rsplit_once('.')?;
            format!("{}.{jobs}", find(name)?).parse().ok().filter(|id| !matches!(id, Self::Named(_)))
        };
        let whole = || find(text).map(Self::Batch);
        if text.starts_with("last.") { jobs().or_else(whole) } else { whole().or_else(jobs) }
    }
}

impl From<u64> for Id {
    fn from(batch: u64) -> Self {
        Self::Batch(batch)
    }
}

/// Checks a name that a user chose and that others will see.
pub fn check_name(what: &str, name: &str) -> Result<(), Invalid> {
    if name.is_empty()
        || name.trim() != name
        || name.len() > limits::NAME_BYTES
        || name.contains(char::is_control)
    {
        invalid!(
            "the {what} {:?} must have 1 to {} bytes, no outer spaces and no control characters",
            excerpt(name),
            limits::NAME_BYTES
        );
    }
    Ok(())
}

/// Checks a name that appears unescaped in URLs, such as a space's.
pub fn check_plain_name(what: &str, name: &str) -> Result<(), Invalid> {
    check_name(what, name)?;
    if name.starts_with(['.', '-']) || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b))
    {
        invalid!(
            "the {what} {name:?} must be made of letters, digits, '.', '_' and '-', and start with neither '.' nor '-'"
        );
    }
    Ok(())
}

/// Whether the text is a SHA-256 in lower-case hexadecimal, which is how stored files are named.
pub fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

/// Checks that a file's name stays inside the folder it is joined to.
pub fn check_inside(path: &str) -> Result<(), Invalid> {
    let names_something = path.split('/').any(|part| !matches!(part, "" | "."));
    if !names_something
        || path.starts_with('/')
        || path.contains('\0')
        || path.split('/').any(|part| part == "..")
    {
        invalid!(
            "the name {:?} must be a relative path without \"..\", so that it stays inside its folder",
            excerpt(path)
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_read_back_as_written() {
        let ids = [
            Id::Batch(12),
            Id::Job(12, 7),
            Id::Range(12, 1..=50),
            Id::Last,
            Id::Named("dock-7".into()),
            Id::Named("2024-01-31".into()),
            Id::Named("1.2.3".into()),
        ];
        for id in ids {
            assert_eq!(id.to_string().parse::<Id>().unwrap(), id);
        }
        for text in ["", "0", "1.0", "1.5-2", "1.", "-", "..", "99999999999999999999", "a\nb"] {
            assert!(text.parse::<Id>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn names_stay_inside() {
        assert!(check_inside("./a/b..c").is_ok());
        for path in ["", ".", "/a", "../a", "a/../../b", "a\0"] {
            assert!(check_inside(path).is_err(), "{path:?}");
        }
    }
}
