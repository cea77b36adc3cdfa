//! Defines what requests are answered with, and the form in which the replies to idempotent requests are stored.

use crate::error::{Kind, Result};
use crate::jobs::JobView;
use crate::tuples::Rank;
use serde::{Deserialize, Serialize};
use space_model::wire::{BatchStatus, Changed, Explanation, FolderSightings, SpaceInfo};
use std::any::Any;
use std::borrow::Cow;
use std::fmt::Debug;
use std::time::Duration;

/// A type that some request is answered with.
pub trait Reply: Any + Debug + Send {
    /// What to store if the request has an idempotency key. Without it, a repeat is carried out again.
    fn stored(&self) -> Option<StoredReply<'_>> {
        None
    }
}

/// The reply to any request, on its way from a round to the caller.
pub type AnyReply = Box<dyn Reply>;

impl dyn Reply {
    /// Recovers the reply's type. Only a stored reply can have another type than its request declares.
    pub fn into_typed<T: Reply>(self: Box<Self>) -> Result<T> {
        let reply = (self as Box<dyn Any>).downcast().map(|reply| *reply);
        reply.map_err(|_| Kind::Conflict.because("this idempotency key was used for another kind of request"))
    }
}

/// A reply as the idempotency cache stores it. The variants' names are part of the stored format.
#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "it lives only while one reply is encoded or decoded")]
pub enum StoredReply<'a> {
    Done,
    Written(Cow<'a, [Rank]>),
    Found(Cow<'a, [Found]>, Cow<'a, Explanation>),
    Changed(u64),
    Sightings(Cow<'a, FolderSightings>),
    Status(Cow<'a, BatchStatus>),
    Info(Cow<'a, SpaceInfo>),
}

impl StoredReply<'_> {
    pub fn into_reply(self) -> AnyReply {
        match self {
            Self::Done => Box::new(()),
            Self::Written(ranks) => Box::new(Written(ranks.into_owned())),
            Self::Found(found, explanation) => {
                Box::new(Matches { found: found.into_owned(), explanation: explanation.into_owned() })
            }
            Self::Changed(changed) => Box::new(Changed { changed }),
            Self::Sightings(sightings) => Box::new(sightings.into_owned()),
            Self::Status(status) => Box::new(status.into_owned()),
            Self::Info(info) => Box::new(info.into_owned()),
        }
    }
}

impl Reply for () {
    fn stored(&self) -> Option<StoredReply<'_>> {
        Some(StoredReply::Done)
    }
}

impl Reply for Written {
    fn stored(&self) -> Option<StoredReply<'_>> {
        Some(StoredReply::Written(Cow::Borrowed(&self.0)))
    }
}

impl Reply for Matches {
    fn stored(&self) -> Option<StoredReply<'_>> {
        // A take that found nothing has changed nothing, so its repeat may look again.
        (!self.found.is_empty())
            .then(|| StoredReply::Found(Cow::Borrowed(&self.found), Cow::Borrowed(&self.explanation)))
    }
}

impl Reply for Changed {
    fn stored(&self) -> Option<StoredReply<'_>> {
        Some(StoredReply::Changed(self.changed))
    }
}

impl Reply for FolderSightings {
    fn stored(&self) -> Option<StoredReply<'_>> {
        Some(StoredReply::Sightings(Cow::Borrowed(self)))
    }
}

impl Reply for BatchStatus {
    fn stored(&self) -> Option<StoredReply<'_>> {
        Some(StoredReply::Status(Cow::Borrowed(self)))
    }
}

impl Reply for SpaceInfo {
    fn stored(&self) -> Option<StoredReply<'_>> {
        Some(StoredReply::Info(Cow::Borrowed(self)))
    }
}

/// The ranks of the tuples that were written, in the order given.
#[derive(Debug)]
pub struct Written(pub Vec<Rank>);

/// What a read or a take has found.
#[derive(Debug, Default)]
pub struct Matches {
    pub found: Vec<Found>,
    pub explanation: Explanation,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Found {
    pub rank: Rank,
    /// The lease's token and term.
    pub lease: Option<(String, Duration)>,
    pub body: Body,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Body {
    Text(String),
    Job(Box<JobView>),
}

impl Body {
    pub fn weight(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Job(job) => job.weight(),
        }
    }

    pub fn xml(&self, space_url: &str) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::Job(job) => Ok(job.tuple(space_url)?.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{decode, encode};
    use crate::tuples::Keyed;

    /// A record of the idempotency cache, as an earlier version wrote it.
    fn record(name: &str) -> Vec<u8> {
        let mut lines = include_str!("stored_replies.txt").lines().filter_map(|line| line.split_once(' '));
        let hex = lines.find(|(its, _)| *its == name).unwrap().1;
        (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
    }

    fn read<T: Reply>(name: &str) -> Result<T> {
        decode::<(Keyed, StoredReply<'_>)>(&record(name))?.1.into_reply().into_typed()
    }

    #[test]
    fn replies_that_were_stored_earlier_are_read() {
        assert_eq!(read::<Written>("write").unwrap().0, [read::<Matches>("take").unwrap().found[0].rank]);
        let Body::Job(job) = read::<Matches>("take-job").unwrap().found.remove(0).body else {
            panic!("no job")
        };
        assert_eq!((&*job.info.id, job.spec), ("1.1", space_model::spec::JobSpec::program("date")));
        assert_eq!(read::<BatchStatus>("submit").unwrap().jobs, 1);
        assert_eq!(read::<Changed>("cancel").unwrap().changed, 1);
        assert_eq!(read::<SpaceInfo>("hints").unwrap().policy, "fair");
        assert_eq!(read::<Changed>("data").unwrap_err().kind, Kind::Conflict);
    }

    #[test]
    fn replies_are_stored_as_they_were_earlier() {
        for name in ["write", "take", "take-job", "submit", "cancel", "folders", "hints", "data"] {
            let (keyed, stored): (Keyed, StoredReply<'_>) = decode(&record(name)).unwrap();
            assert_eq!(
                encode(&(keyed, stored.into_reply().stored().unwrap())).unwrap(),
                record(name),
                "{name}"
            );
        }
    }
}
