//! Holds what a taker has reported of its cache, and predicts how long its transfers take.

use super::Taker;
use crate::table::{LargeInput, start_of};
use crate::tuples::Token;
use space_model::limits;
use space_model::spec::{JobSpec, Link};
use space_model::wire::FileReport;
use std::collections::{BTreeMap, HashSet};

/// In bytes per second, for a link that is neither measured nor stated.
const BANDWIDTH: u64 = 100 << 20;
/// The most inputs of one job that are compared with a cache.
const COMPARED: usize = 256;

#[derive(Default)]
pub struct Cached {
    /// The first 64 bits of the hash of each file that it has or is fetching.
    pub files: HashSet<u64>,
    /// The bytes that each of its jobs has to fetch before it starts.
    pub downloads: BTreeMap<Token, u64>,
    /// How often in a row the taker got another job than the oldest.
    pub passes: u32,
}

impl Cached {
    pub fn note_choice(&mut self, is_oldest: bool) {
        self.passes = if is_oldest { 0 } else { self.passes + 1 };
    }

    fn add(&mut self, files: impl IntoIterator<Item = u64>) {
        for file in files {
            // Forgetting a file costs at most a download.
            if self.files.len() >= 2 * limits::CACHED_FILES {
                self.files.clear();
            }
            self.files.insert(file);
        }
    }

    /// With `is_whole`, the report lists the cache from its start.
    pub fn note_report(&mut self, report: &FileReport, is_whole: bool) {
        if is_whole {
            self.files.clear();
        }
        report.evicted.iter().filter_map(|file| start_of(file)).for_each(|file| _ = self.files.remove(&file));
        self.add(report.cached.iter().filter_map(|file| start_of(file)));
    }
}

pub fn stored_inputs(spec: &JobSpec) -> impl Iterator<Item = u64> {
    spec.files.inputs.iter().filter_map(|input| start_of(&input.source)).take(COMPARED)
}

impl Taker {
    fn keeps(&self, input: &LargeInput) -> bool {
        input.store.is_some() && input.store.as_deref() == self.store()
    }

    /// The inputs that it would have to download.
    pub fn lacking<'a>(&'a self, inputs: &'a [LargeInput]) -> impl Iterator<Item = &'a LargeInput> {
        inputs.iter().filter(|input| !self.keeps(input) && !self.cached.files.contains(&input.start))
    }

    /// Notes that it has been given a job, whose inputs it will fetch.
    pub fn note_inputs(&mut self, token: Token, spec: &JobSpec, large: &[LargeInput]) {
        let bytes = self.lacking(large).fold(0u64, |sum, input| sum.saturating_add(input.bytes));
        self.cached.downloads.extend((bytes > 0).then_some((token, bytes)));
        let is_fetched = |file: &u64| !large.iter().any(|input| input.start == *file && self.keeps(input));
        let fetched: Vec<u64> = stored_inputs(spec).filter(is_fetched).collect();
        self.cached.add(fetched);
    }

    fn link_rate(&self, measured: fn(&Link) -> Option<u64>) -> f64 {
        let rate = self.offer.as_ref().and_then(|offer| measured(&offer.link).or(offer.bandwidth));
        rate.unwrap_or(BANDWIDTH).max(1) as f64
    }

    /// Downloads share the link equally, so each other one delays this by as much as the smaller of the two.
    pub fn download_seconds(&self, bytes: u64) -> f64 {
        let others: f64 = self.cached.downloads.values().map(|other| *other.min(&bytes) as f64).sum();
        (bytes as f64 + others) / self.link_rate(|link| link.download_rate)
    }

    /// `ordered` is how many files it has been told to send.
    pub fn upload_seconds(&self, bytes: u64, ordered: usize) -> f64 {
        let others = ordered.max(self.offer.as_ref().map_or(0, |offer| offer.link.uploads as usize));
        bytes as f64 * (1 + others) as f64 / self.link_rate(|link| link.upload_rate)
    }
}
