//! Remembers the pilots that the batch system has refused, so that other sizes are tried. It does no I/O.

use super::plan::Size;
use super::scheduler::{is_about_time, is_minimum};
use space_model::spec::Resources;
use std::time::Duration;
use tokio::time::Instant;

/// The backoff after a pilot that failed or got no work. It doubles up to the longest pause.
pub const FIRST_PAUSE: Duration = Duration::from_secs(2);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// What a pilot seems to have been refused for.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Size,
    Time,
    /// It has asked for too little.
    Minimum,
}

pub struct Refusal {
    size: Size,
    fault: Fault,
    /// A message with the requested size and the batch system's answer.
    pub message: String,
    since: Instant,
    repeats: u32,
}

impl Refusal {
    /// Whether this refusal implies that `size` would be refused too. `usual` is the time of a pilot that states none.
    fn covers(&self, size: &Size, usual: Duration) -> bool {
        let is_within = |a: &Size, b: &Size| a.nodes <= b.nodes && a.share.within(b.share);
        self.size.kind() == size.kind()
            && match self.fault {
                Fault::Size => is_within(&self.size, size),
                Fault::Time => self.size.time.unwrap_or(usual) <= size.time.unwrap_or(usual),
                Fault::Minimum => is_within(size, &self.size),
            }
    }

    pub fn is_too_small(&self) -> bool {
        self.fault == Fault::Minimum
    }

    /// While a refusal is fresh, its size is not retried, even for a job that needs it.
    fn is_fresh(&self, now: Instant) -> bool {
        now < self.since + LONGEST_PAUSE.min(FIRST_PAUSE * (1 << self.repeats.min(10)))
    }

    /// Whether the refusal still applies. It expires because the site's limits can change.
    fn holds(&self, now: Instant) -> bool {
        now < self.since + LONGEST_PAUSE * (1 << self.repeats.min(6))
    }
}

pub struct Refusals {
    /// The site's time for pilots.
    usual: Duration,
    all: Vec<Refusal>,
}

impl Refusals {
    pub fn new(usual: Duration) -> Self {
        Self { usual, all: Vec::new() }
    }

    pub fn note(&mut self, size: &Size, why: &str, now: Instant) {
        let fault = match () {
            () if is_minimum(why) => Fault::Minimum,
            () if is_about_time(why) => Fault::Time,
            () => Fault::Size,
        };
        let (usual, message) =
            (self.usual, format!("a pilot with {} is refused: {why}", size.describe(self.usual)));
        // Pilots that were submitted together are refused together, and count as one refusal.
        for known in self.all.iter_mut().filter(|known| known.covers(size, usual) && !known.is_fresh(now)) {
            (known.message, known.since, known.repeats) = (message.clone(), now, known.repeats + 1);
        }
        if !self.all.iter().any(|known| known.fault == fault && known.covers(size, usual)) {
            let new = Refusal { size: size.clone(), fault, message, since: now, repeats: 0 };
            self.all.retain(|known| known.fault != fault || !new.covers(&known.size, usual));
            self.all.push(new);
        }
    }

    /// Forgets the refusals that cover this size, since such a pilot has now started.
    pub fn note_start(&mut self, size: &Size) {
        self.all.retain(|known| !known.covers(size, self.usual));
    }

    pub fn current(&self, now: Instant) -> impl Iterator<Item = &Refusal> {
        self.all.iter().filter(move |known| known.holds(now))
    }

    /// The current refusals that cover this size.
    pub fn against<'a>(&'a self, size: &'a Size, now: Instant) -> impl Iterator<Item = &'a Refusal> {
        self.current(now).filter(|known| known.covers(size, self.usual))
    }

    /// Whether this size may be submitted. A refused size is retried only after a pause, and while no similar pilot is `coming`.
    pub fn may_try(&self, size: &Size, coming: &[Size], now: Instant) -> bool {
        let is_tried = |known: &Refusal| coming.iter().any(|other| known.covers(other, self.usual));
        self.against(size, now).all(|known| !known.is_fresh(now) && !is_tried(known))
    }

    /// Halves a pilot until no refusal covers it, but keeps it large enough for `job`. A pilot that was refused for too few cores
    /// is doubled instead, up to a whole node.
    pub fn resize(&self, mut size: Size, job: &Size, node_cpus: u64, now: Instant) -> Size {
        // Some batch systems use the same message for too little and too much, so every other try keeps the full size.
        let is_in_doubt = |known: &Refusal| known.fault == Fault::Size && known.repeats % 2 == 1;
        let keeps_share = self.against(job, now).any(is_in_doubt);
        for fault in [Fault::Time, Fault::Size, Fault::Minimum] {
            while let Some(known) =
                self.current(now).find(|known| known.fault == fault && known.covers(&size, self.usual))
            {
                let (share, least, mut next) = (size.share, job.share, size.clone());
                match fault {
                    Fault::Time => next.time = Some(known.size.time.unwrap_or(self.usual) / 2).max(job.time),
                    Fault::Size if keeps_share => {}
                    Fault::Size if size.nodes > 1 => next.nodes /= 2,
                    Fault::Size => {
                        next.share = Resources {
                            cpus: least.cpus.max(share.cpus / 2),
                            memory: if least.memory > 0 { least.memory.max(share.memory / 2) } else { 0 },
                            gpus: least.gpus.max(share.gpus / 2),
                        }
                    }
                    Fault::Minimum if known.message.contains("MinCpu") => {
                        next.share.cpus = node_cpus.min(2 * share.cpus)
                    }
                    Fault::Minimum => {}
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
            refusals.note(&next, "QOSMaxCpuPerJobLimit", now);
            tried.push((next.nodes, next.share.cpus));
        }
        assert_eq!(tried, [(2, 16), (1, 16), (1, 8), (1, 4), (1, 3)]);
        assert_eq!(refusals.resize(size(2, 16), &size(1, 1), 16, now), size(1, 2));
        let later = now + FIRST_PAUSE;
        assert!(refusals.may_try(&job, &[], later) && !refusals.may_try(&job, &[size(1, 4)], later));
        refusals.note(&job, "QOSMaxCpuPerJobLimit", later);
        assert_eq!(refusals.resize(size(2, 16), &job, 16, later), size(2, 16));
        refusals.note_start(&job);
        assert_eq!(refusals.resize(size(2, 16), &job, 16, now), size(2, 16));
    }

    #[test]
    fn a_pilot_that_is_too_small_holds_up_no_larger_one() {
        let (mut refusals, now, job) = (Refusals::new(HOUR), Instant::now(), size(1, 1));
        refusals.note(&job, "QOSMinGRES", now);
        let with_gpu = Size { share: Resources { gpus: 1, ..job.share }, ..job.clone() };
        assert!(refusals.may_try(&with_gpu, &[], now) && !refusals.may_try(&job, &[], now));
        refusals.note(&size(1, 2), "QOSMinCpuNotSatisfied", now);
        assert_eq!(refusals.resize(job.clone(), &job, 8, now), size(1, 4));
    }

    #[test]
    fn a_limit_on_time_costs_no_cores() {
        let (mut refusals, now) = (Refusals::new(HOUR), Instant::now());
        refusals.note(&size(1, 8), "PartitionTimeLimit", now);
        let next = |needed| refusals.resize(size(1, 8), &Size { time: Some(needed), ..size(1, 1) }, 8, now);
        assert_eq!(next(HOUR / 60), Size { time: Some(HOUR / 2), ..size(1, 8) });
        assert_eq!(next(HOUR * 2 / 3).time, Some(HOUR * 2 / 3));
    }
}
