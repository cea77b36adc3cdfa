//! Infers the files in a taker's cache from the jobs that it was given, so that takers need not list their caches.

use super::Taker;
use crate::table::{Batch, start_of};
use space_model::spec::JobSpec;
use std::collections::VecDeque;

/// Files that are remembered for each taker.
const REMEMBERED: usize = 256;

/// In bytes per second: the default bandwidth of a taker, and the bandwidth assumed for a slow link.
const BANDWIDTH: u64 = 100 << 20;

#[derive(Default)]
pub struct Cached {
    /// The first 64 bits of each file's hash, most recent first.
    pub files: VecDeque<u64>,
    /// How often in a row the taker got another job than the oldest.
    pub passes: u32,
}

impl Cached {
    pub fn note_choice(&mut self, is_oldest: bool) {
        self.passes = if is_oldest { 0 } else { self.passes + 1 };
    }

    pub fn note(&mut self, spec: &JobSpec) {
        for file in stored_inputs(spec) {
            self.files.retain(|other| *other != file);
            self.files.push_front(file);
        }
        self.files.truncate(REMEMBERED);
    }
}

pub fn stored_inputs(spec: &JobSpec) -> impl Iterator<Item = u64> {
    spec.files.inputs.iter().filter_map(|input| start_of(&input.source)).take(REMEMBERED)
}

impl Taker {
    pub fn transfer_seconds(&self, batch: &Batch) -> f64 {
        let lacking =
            batch.header.rare.large_inputs.iter().filter(|input| !self.cached.files.contains(&input.0));
        let bandwidth = self.offer.as_ref().and_then(|offer| offer.bandwidth).unwrap_or(BANDWIDTH);
        lacking.map(|input| input.1 as f64 / bandwidth as f64).sum()
    }
}
