//! Defines the store's keys. A key is a table's letter followed by big-endian numbers or a name.

use crate::error::{Result, damaged};
use smallvec::SmallVec;
use std::cmp::Ordering;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Table {
    /// The space's epoch, which the store itself maintains.
    Epoch = b'!',
    /// By name: a counter, or the index hints.
    Setting = b'#',
    /// By batch id and key: an append that was made under that key.
    Append = b'A',
    /// By rank: a document's text.
    Body = b'B',
    /// By rank: a document's metadata, such as its root, size and owner.
    Document = b'D',
    /// By the id of the last event: a group of consecutive events.
    Log = b'E',
    /// By batch id, step and path: the jobs that a step has fanned out into, or a folder of its outputs.
    Feed = b'F',
    /// By hash and user: the size of a file that the user has uploaded, or that one of their jobs made.
    Grant = b'G',
    /// By hash: which blob holds a stored file. Backups contain the files instead of these records.
    File = b'H',
    /// By number: the reply to a request with an idempotency key.
    Receipt = b'I',
    /// By batch id and a result's position: jobs whose results were entered into the index for reuse, and their keys.
    Keyed = b'K',
    /// In the system space, by hash: a browser session, or a code that starts one.
    Session = b'L',
    /// By batch id and a job's index: its files that a site keeps.
    Kept = b'P',
    /// By the hash of an owner and of all that a job was given: the latest such job that succeeded.
    Reuse = b'R',
    /// By batch id: a summary of its results up to some position.
    Digest = b'S',
    /// In the system space, by name: a token's hash and roles.
    Token = b'T',
    /// By user and site: the resources that the user's attempts have used there.
    Usage = b'U',
    /// By number: a pending webhook call.
    Webhook = b'W',
    /// By rank and number: an attempt that ended without success.
    Attempt = b'a',
    /// By batch id: a batch.
    Batch = b'b',
    /// By batch id and first position: jobs that ended together without running.
    Bulk = b'c',
    /// By name and owner: a user's named data.
    Data = b'd',
    /// By owner and task type: its run times.
    Estimate = b'e',
    /// By user: their decaying usage, for fair share.
    Share = b'f',
    /// By batch id: its jobs that are on hold.
    Held = b'g',
    /// By rank: a DONE job that was taken or leased.
    Hidden = b'h',
    /// By number: an incident.
    Incident = b'i',
    /// By status and rank: a job whose state has changed since its submission.
    Job = b'j',
    /// By rank: a job's latest restart files.
    Checkpoint = b'k',
    /// By the JobID that the writer chose, and the owner: the job's rank.
    JobName = b'n',
    /// By batch id and page number: a page's extent.
    PageInfo = b'o',
    /// By batch id and page number: job descriptions and sweep values.
    Page = b'p',
    /// By batch id: those of its jobs that were purged.
    Purged = b'q',
    /// By batch id and position in finishing order: a result with its small outputs.
    Result = b'r',
    /// In the system space, by number: a space.
    Space = b's',
    /// By resolution tier, time step and owner: the owner's jobs at the end of that step.
    Trend = b't',
    /// By batch id and number: finished jobs that were asked to run again.
    Reopening = b'u',
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Key(SmallVec<[u8; 24]>);

impl Clone for Key {
    /// The derived clone would copy byte by byte.
    fn clone(&self) -> Self {
        Self::from_bytes(&self.0)
    }
}

impl Ord for Key {
    /// The order of the bytes. Keys are so short that a call of `memcmp` costs more than comparing them here.
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let (mut ours, mut theirs) = (self.as_bytes(), other.as_bytes());
        while let (Some((one, our_rest)), Some((other, their_rest))) =
            (ours.split_first_chunk(), theirs.split_first_chunk())
        {
            if one != other {
                return u64::from_be_bytes(*one).cmp(&u64::from_be_bytes(*other));
            }
            (ours, theirs) = (our_rest, their_rest);
        }
        ours.iter().cmp(theirs)
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Key {
    pub const EMPTY: Self = Self(SmallVec::new_const());

    #[inline]
    pub fn new(table: Table) -> Self {
        Self::from_bytes(&[table as u8])
    }

    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }

    #[inline]
    pub fn number(mut self, number: u64) -> Self {
        self.0.extend_from_slice(&number.to_be_bytes());
        self
    }

    pub fn name(mut self, name: &str) -> Self {
        self.0.extend_from_slice(name.as_bytes());
        self
    }

    /// Appends a name and its owner, so that each owner has a separate namespace.
    pub fn owned(self, name: &str, owner: &str) -> Self {
        self.name(name).name("\0").name(owner)
    }

    /// The name in a key that consists of only a table and a name.
    pub fn text(&self) -> Result<&str> {
        self.0.get(1..).and_then(|text| str::from_utf8(text).ok()).ok_or_else(|| damaged("a key has no name"))
    }

    /// The name and the owner of a key made by [`Self::owned`].
    pub fn name_and_owner(&self) -> Result<(&str, &str)> {
        self.text()?.split_once('\0').ok_or_else(|| damaged("a key has no owner"))
    }

    pub fn successor(self) -> Self {
        self.name("\0")
    }

    /// The range of all keys that have this one as a prefix.
    pub fn all(self) -> std::ops::Range<Self> {
        let mut end = self.0.to_vec();
        while end.pop_if(|last| *last == u8::MAX).is_some() {}
        match end.last_mut() {
            Some(last) => *last += 1,
            None => end.push(u8::MAX),
        }
        self..Self::from_bytes(&end)
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    #[inline]
    pub fn is_in(&self, table: Table) -> bool {
        self.0.first() == Some(&(table as u8))
    }

    /// The number at `position` in the key, counted from 0.
    pub fn part(&self, position: usize) -> Result<u64> {
        let bytes = self.0.get(1 + 8 * position..).and_then(<[u8]>::first_chunk);
        bytes.map(|bytes| u64::from_be_bytes(*bytes)).ok_or_else(|| damaged("a key is too short"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_as_their_bytes_do() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let start = vec![7; random.usize(..26)];
            let [one, other] = [(); 2].map(|()| {
                let rest = (0..random.usize(..10)).map(|_| [0, 7, 255][random.usize(..3)]);
                start.iter().copied().chain(rest).collect::<Vec<u8>>()
            });
            assert_eq!(Key::from_bytes(&one).cmp(&Key::from_bytes(&other)), one.cmp(&other));
        }
    }
}
