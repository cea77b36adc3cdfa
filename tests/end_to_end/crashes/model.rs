//! Requests to a server, and what it must hold after each.

use super::points::Outcome;
use sha2::{Digest, Sha256};
use space_client::blocking::Client;
use space_client::{Content, JobFilter, JobResult, JobSpec, Query, Status, WriteOptions};
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;
use test_support::world::noise;

/// Each tuple, job and file by a name, with a digest of its content.
pub type State = BTreeMap<String, String>;

/// One request that changes something.
#[derive(Clone, Debug)]
pub enum Step {
    /// Tuples with these numbers, and this many letters each.
    Write(Range<u64>, usize),
    /// So many empty tuples, which are only counted.
    WriteEmpty(u64),
    /// The oldest tuples.
    Take(usize),
    /// So many jobs, with this many letters each.
    Submit(u64, usize),
    /// The first NEW job.
    Lease,
    /// The job that was leased last, with an output of this size.
    Finish(usize),
    Cancel(u64),
    Purge(u64),
    Store(u64),
    /// A restored space keeps only the files that something mentions.
    MentionFiles,
}

const EMPTY: &str = "empty tuples";
/// The files that steps may store.
const FILES: Range<u64> = 0..2;

pub fn letters(seed: u64, length: usize) -> String {
    String::from_utf8(noise(seed, length).into_iter().map(|byte| b'a' + byte % 26).collect()).unwrap()
}

fn digest(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn tuple(number: u64, length: usize) -> String {
    format!("<T><N>{number:07}</N><V>{}</V></T>", letters(number, length))
}

fn job(status: Status, output: impl AsRef<[u8]>) -> String {
    format!("{status:?} {}", digest(output))
}

impl Step {
    /// `lease` is the token of the job that was leased last.
    pub fn send(&self, client: &Client, lease: &mut String) -> space_client::Result<()> {
        let hour = Duration::from_secs(3600);
        match self.clone() {
            Self::Write(numbers, length) => client
                .write_all(numbers.map(|number| tuple(number, length)), WriteOptions::default())
                .map(drop),
            Self::WriteEmpty(count) => {
                client.write_all((0..count).map(|_| "<E/>"), WriteOptions::default()).map(drop)
            }
            Self::Take(count) => client.take(&Query::new("<T/>").max(count)).map(drop),
            Self::Submit(jobs, length) => {
                client.submit((0..jobs).map(|job| JobSpec::program("p").arg(letters(job, length)))).map(drop)
            }
            Self::Lease => client
                .take(&Query::new("<Job><Status>NEW</Status></Job>").lease(hour))
                .map(|mut jobs| *lease = jobs.remove(0).lease.unwrap().0),
            Self::Finish(size) => {
                let mut result = JobResult::exited(0);
                result.stdout = Some(Content::inline(letters(0, size)));
                client.finish_job(lease, &result)
            }
            Self::Cancel(batch) => client.cancel(batch).map(drop),
            Self::Purge(batch) => client.purge(batch).map(drop),
            Self::MentionFiles => {
                let hashes = FILES.map(|file| format!("<H>{}</H>", digest(noise(file, 3000))));
                client.write(format!("<K>{}</K>", String::from_iter(hashes))).map(drop)
            }
            Self::Store(file) => client.put_bytes(noise(file, 3000)).map(drop),
        }
    }

    /// A submit has to make the batch `batch`.
    fn apply(&self, state: &mut State, batch: u64) {
        let mut set_first = |from: Status, to: String| {
            *state.values_mut().find(|value| **value == job(from, "")).unwrap() = to;
        };
        match self.clone() {
            Self::Write(numbers, length) => state
                .extend(numbers.map(|number| (format!("tuple {number:07}"), digest(tuple(number, length))))),
            Self::Take(count) => {
                state.extract_if(.., |name, _| name.starts_with("tuple")).take(count).for_each(drop)
            }
            Self::Submit(jobs, _) => state
                .extend((1..=jobs).map(|index| (format!("job {batch}.{index:03}"), job(Status::New, "")))),
            Self::Lease => set_first(Status::New, job(Status::Submitted, "")),
            Self::Finish(size) => set_first(Status::Submitted, job(Status::Done, letters(0, size))),
            Self::Cancel(batch) => {
                let is_open = |name: &str, value: &str| {
                    name.starts_with(&format!("job {batch}.")) && !value.starts_with("Done")
                };
                state
                    .iter_mut()
                    .filter(|(name, value)| is_open(name, value))
                    .for_each(|(_, value)| *value = job(Status::Done, ""));
            }
            Self::Purge(batch) => state.retain(|name, _| !name.starts_with(&format!("job {batch}."))),
            Self::WriteEmpty(count) => {
                let before = state.get(EMPTY).map_or(0, |before| before.parse().unwrap());
                state.insert(EMPTY.into(), (before + count).to_string());
            }
            Self::MentionFiles => {}
            Self::Store(file) => drop(state.insert(format!("file {file}"), digest(noise(file, 3000)))),
        }
    }
}

/// The state before the steps, and after each.
pub fn states(mut state: State, steps: &[Step]) -> Vec<State> {
    let (mut states, mut batches) = (vec![state.clone()], 0);
    for step in steps {
        batches += u64::from(matches!(step, Step::Submit(..)));
        step.apply(&mut state, batches);
        states.push(state.clone());
    }
    states
}

pub fn observe(client: &Client) -> space_client::Result<State> {
    let mut state = State::new();
    let mut query = Query::new("<T/>").max(1000);
    while let tuples @ [.., last] = &client.read(&query)?[..] {
        state.extend(tuples.iter().map(|tuple| (format!("tuple {}", &tuple.xml[6..13]), digest(&tuple.xml))));
        query = query.after(&last.id);
    }
    state.extend(
        Some(client.count(&Query::new("<E/>"))?)
            .filter(|count| *count > 0)
            .map(|count| (EMPTY.into(), count.to_string())),
    );
    for info in client.jobs(&JobFilter::default()) {
        let info = info?;
        let stdout = if info.stdout.is_some() {
            client.job(info.id.parse::<space_client::Id>().unwrap())?.stdout
        } else {
            None
        };
        state.insert(
            format!("job {}.{:03}", info.batch, info.index),
            job(info.status, client.bytes(stdout.as_ref())?),
        );
    }
    for file in FILES {
        match client.bytes(Some(&Content::stored(digest(noise(file, 3000)), 3000))) {
            Err(error) if error.status() == Some(404) => {}
            bytes => drop(state.insert(format!("file {file}"), digest(bytes?))),
        }
    }
    Ok(state)
}

/// Fails unless the state is one of those allowed.
pub fn expect(state: &State, allowed: &[State]) -> Outcome {
    let differences = |other: &State| {
        let names = state.keys().chain(other.keys()).filter(|name| state.get(*name) != other.get(*name));
        names
            .take(5)
            .map(|name| format!("{name} is {:?} for {:?}", state.get(name), other.get(name)))
            .collect::<Vec<_>>()
    };
    allowed
        .contains(state)
        .then_some(())
        .ok_or_else(|| format!("{:#?}", allowed.iter().map(differences).collect::<Vec<_>>()))
}
