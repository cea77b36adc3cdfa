//! Remembers the pilots that the batch system has refused, so that other sizes are tried. It does no I/O.

use super::plan::Size;
use super::scheduler::{Refusal, Violation};
use space_model::spec::Resources;
use std::time::Duration;
use tokio::time::Instant;

/// The backoff after a pilot that failed or got no work. It doubles up to the longest pause.
pub const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// The pause after a failure that has been repeated this often.
pub fn pause_after(repeats: u32) -> Duration {
    LONGEST_PAUSE.min(FIRST_PAUSE.saturating_mul(2u32.saturating_pow(repeats)))
}

pub struct RefusedSize {
    size: Size,
    violation: Violation,
    wants_more_cores: bool,
    /// A message with the requested size and the batch system's answer.
    pub message: String,
    since: Instant,
    repeats: u32,
}

impl RefusedSize {
    /// Whether this refusal implies that `size` would be refused too. `usual` is the time of a pilot that states none.
    fn covers(&self, size: &Size, usual: Duration) -> bool {
        let is_within = |a: &Size, b: &Size| a.nodes <= b.nodes && a.share.within(b.share);
        self.size.kind() == size.kind()
            && match self.violation {
                Violation::Size => is_within(&self.size, size),
                Violation::Time => self.size.time.unwrap_or(usual) <= size.time.unwrap_or(usual),
                Violation::Minimum => is_within(size, &self.size),
            }
    }

    pub fn is_too_small(&self) -> bool {
        self.violation == Violation::Minimum
    }

    /// While a refusal is fresh, its size is not retried, even for a job that needs it.
    fn is_fresh(&self, now: Instant) -> bool {
        now < self.since + pause_after(self.repeats)
    }

    /// Whether the refusal still applies. It expires because the site's limits can change.
    fn holds(&self, now: Instant) -> bool {
        now < self.since + LONGEST_PAUSE * (1 << self.repeats.min(6))
    }
}

pub struct Refusals {
    /// The site's time for pilots.
    usual: Duration,
    all: Vec<RefusedSize>,
}

impl Refusals {
    pub fn new(usual: Duration) -> Self {
        Self { usual, all: Vec::new() }
    }

    pub fn note(&mut self, size: &Size, why: &Refusal, now: Instant) {
        let (violation, wants_more_cores) = (why.violation, why.wants_more_cores());
        let (usual, message) =
            (self.usual, format!("a pilot with {} is refused: {why}", size.describe(self.usual)));
        // Pilots that were submitted together are refused together, and count as one refusal.
        for known in self.all.iter_mut().filter(|known| known.covers(size, usual) && !known.is_fresh(now)) {
            (known.message, known.since, known.repeats) = (message.clone(), now, known.repeats + 1);
            known.wants_more_cores = wants_more_cores;
        }
        if !self.all.iter().any(|known| known.violation == violation && known.covers(size, usual)) {
            let new = RefusedSize {
                size: size.clone(),
                violation,
                wants_more_cores,
                message,
                since: now,
                repeats: 0,
            };
            self.all.retain(|known| known.violation != violation || !new.covers(&known.size, usual));
            self.all.push(new);
        }
    }

    /// Forgets the refusals that cover this size, since such a pilot has now started.
    pub fn note_start(&mut self, size: &Size) {
        self.all.retain(|known| !known.covers(size, self.usual));
    }

    pub fn current(&self, now: Instant) -> impl Iterator<Item = &RefusedSize> {
        self.all.iter().filter(move |known| known.holds(now))
    }

    /// The current refusals that cover this size.
    pub fn against<'a>(&'a self, size: &'a Size, now: Instant) -> impl Iterator<Item = &'a RefusedSize> {
        self.current(now).filter(|known| known.covers(size, self.usual))
    }

    /// Whether this size may be submitted. A refused size is retried only after a pause, and while no similar pilot is `starting`.
    pub fn may_try(&self, size: &Size, starting: &[Size], now: Instant) -> bool {
        let is_tried = |known: &RefusedSize| starting.iter().any(|other| known.covers(other, self.usual));
        self.against(size, now).all(|known| !known.is_fresh(now) && !is_tried(known))
    }

    /// Halves a pilot until no refusal covers it, but keeps it large enough for `job`. A pilot that was refused for too few cores
    /// is doubled instead, up to a whole node.
    pub fn resize(&self, mut size: Size, job: &Size, node_cpus: u64, now: Instant) -> Size {
        // Some batch systems use the same message for too little and too much, so every other try keeps the full size.
        let is_ambiguous = |known: &RefusedSize| known.violation == Violation::Size && known.repeats % 2 == 1;
        let keeps_share = self.against(job, now).any(is_ambiguous);
        for violation in [Violation::Time, Violation::Size, Violation::Minimum] {
            while let Some(known) = self
                .current(now)
                .find(|known| known.violation == violation && known.covers(&size, self.usual))
            {
                let (share, least, mut next) = (size.share, job.share, size.clone());
                match violation {
                    Violation::Time => {
                        next.time = Some(known.size.time.unwrap_or(self.usual) / 2).max(job.time)
                    }
                    Violation::Size if keeps_share => {}
                    Violation::Size if size.nodes > 1 => next.nodes /= 2,
                    Violation::Size => {
                        next.share = Resources {
                            cpus: least.cpus.max(share.cpus / 2),
                            memory: if least.memory > 0 { least.memory.max(share.memory / 2) } else { 0 },
                            gpus: least.gpus.max(share.gpus / 2),
                        }
                    }
                    Violation::Minimum if known.wants_more_cores => {
                        next.share.cpus = node_cpus.min(2 * share.cpus)
                    }
                    Violation::Minimum => {}
                }
                if std::mem::replace(&mut size, next) == size {
                    break;
                }
            }
        }
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn size(nodes: u64, cpus: u64) -> Size {
        Size { nodes, share: Resources { cpus, ..Resources::default() }, ..Size::default() }
    }

    #[test]
    fn a_refused_pilot_shrinks_to_its_job_and_is_tried_again_later() {
        let (mut refusals, now, job) = (Refusals::new(HOUR), Instant::now(), size(1, 3));
        let mut tried = Vec::new();
        while refusals.may_try(&job, &[], now) {
            let next = refusals.resize(size(2, 16), &job, 16, now);
            refusals.note(&next, &"QOSMaxCpuPerJobLimit".into(), now);
            tried.push((next.nodes, next.share.cpus));
        }
        assert_eq!(tried, [(2, 16), (1, 16), (1, 8), (1, 4), (1, 3)]);
        assert_eq!(refusals.resize(size(2, 16), &size(1, 1), 16, now), size(1, 2));
        let later = now + FIRST_PAUSE;
        assert!(refusals.may_try(&job, &[], later) && !refusals.may_try(&job, &[size(1, 4)], later));
        refusals.note(&job, &"QOSMaxCpuPerJobLimit".into(), later);
        assert_eq!(refusals.resize(size(2, 16), &job, 16, later), size(2, 16));
        refusals.note_start(&job);
        assert_eq!(refusals.resize(size(2, 16), &job, 16, now), size(2, 16));
    }

    #[test]
    fn a_pilot_that_is_too_small_holds_up_no_larger_one() {
        let (mut refusals, now, job) = (Refusals::new(HOUR), Instant::now(), size(1, 1));
        refusals.note(&job, &"QOSMinGRES".into(), now);
        let with_gpu = Size { share: Resources { gpus: 1, ..job.share }, ..job.clone() };
        assert!(refusals.may_try(&with_gpu, &[], now) && !refusals.may_try(&job, &[], now));
        refusals.note(&size(1, 2), &"QOSMinCpuNotSatisfied".into(), now);
        assert_eq!(refusals.resize(job.clone(), &job, 8, now), size(1, 4));
    }

    #[test]
    fn a_limit_on_time_costs_no_cores() {
        let (mut refusals, now) = (Refusals::new(HOUR), Instant::now());
        refusals.note(&size(1, 8), &"PartitionTimeLimit".into(), now);
        let next = |needed| refusals.resize(size(1, 8), &Size { time: Some(needed), ..size(1, 1) }, 8, now);
        assert_eq!(next(HOUR / 60), Size { time: Some(HOUR / 2), ..size(1, 8) });
        assert_eq!(next(HOUR * 2 / 3).time, Some(HOUR * 2 / 3));
    }
}
