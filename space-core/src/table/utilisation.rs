//! Compares what a batch's jobs have asked for with the most that they have used.

use super::live::Booking;
use serde::{Deserialize, Serialize};
use space_model::job::{Cause, JobResult};
use space_model::spec::Amount;
use space_model::units::format_size;

/// The most different requests that are followed for a batch.
const REQUESTS: usize = 16;
/// A request is far too large if it is more than this many times the use.
const FAR: u64 = 3;
/// Smaller requests for memory waste too little to mention, and shorter jobs say too little about their cores.
const LEAST_MEMORY: u64 = 256 << 20;
const LEAST_SECONDS: f64 = 1.0;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Kind {
    /// In bytes.
    Memory,
    /// In thousandths.
    Cores,
}

/// For each request, its amount and the most that a job has used of it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Utilisation(Box<[(Kind, u64, u64)]>);

impl Utilisation {
    fn raise(&mut self, kind: Kind, asked: u64, used: u64) -> bool {
        let is_full = self.0.len() >= REQUESTS;
        match self.0.iter_mut().find(|(its, amount, _)| (*its, *amount) == (kind, asked)) {
            Some((.., most)) if *most < used => *most = used,
            None if !is_full => self.0 = [&self.0[..], &[(kind, asked, used)]].concat().into(),
            _ => return false,
        }
        true
    }

    /// Returns true if anything has changed. What was not measured counts as fully used.
    pub fn note(&mut self, booking: &Booking, result: &JobResult) -> bool {
        let (memory, cores, mut has_changed) = (booking.memory, booking.cores.thousandths(), false);
        if !booking.is_comparable || result.cause.is_some() && result.run_seconds.is_none() {
            return false;
        }
        if memory >= LEAST_MEMORY && booking.memory_limit.is_none() {
            let used = result.peak_memory.filter(|_| result.cause != Some(Cause::Memory));
            has_changed |= self.raise(Kind::Memory, memory, used.unwrap_or(memory));
        }
        if let Some(seconds) =
            result.run_seconds.filter(|seconds| *seconds >= LEAST_SECONDS && booking.cores > Amount::ONE)
        {
            let used = result
                .cpu_seconds
                .map(|cpu| (cpu / seconds * 10.0).ceil() as u64)
                .map(|tenths| tenths.saturating_mul(100));
            has_changed |= self.raise(Kind::Cores, cores, used.unwrap_or(cores));
        }
        has_changed
    }

    pub fn advice(&self) -> Option<String> {
        let excessive = self.0.iter().filter(|(_, asked, used)| used.saturating_mul(FAR) < *asked);
        let describe = |&(kind, asked, used): &(Kind, u64, u64)| match kind {
            Kind::Memory => format!(
                "jobs that asked for {} of memory used at most {}, so more would fit with less or with --memory auto",
                format_size(asked),
                format_size(used)
            ),
            Kind::Cores => format!(
                "jobs that asked for {} cores kept at most {} busy on average, so more would fit with fewer --cpus",
                Amount::from_thousandths(asked),
                Amount::from_thousandths(used)
            ),
        };
        Some(excessive.take(3).map(describe).collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
    }
}
