//! Remembers the pilots that the batch system has refused, so that smaller ones are tried. It does no I/O.

use super::plan::Size;
use super::scheduler::is_about_time;
use space_model::spec::Resources;
use std::time::Duration;
use tokio::time::Instant;

/// The pause after a pilot that came to nothing, which doubles up to the longest.
pub const FIRST_PAUSE: Duration = Duration::from_secs(2);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(600);

pub struct Refusal {
    /// It has a time only if that was the cause.
    size: Size,
    /// What was asked for, and the answer.
    pub story: String,
    since: Instant,
    repeats: u32,
}

impl Refusal {
    /// Whether a pilot that is so large would be refused as well. `usual` is the time of one that has none.
    fn covers(&self, size: &Size, usual: Duration) -> bool {
        self.size.kind() == size.kind()
            && match self.size.time {
                Some(time) => size.time.unwrap_or(usual) >= time,
                None => size.nodes >= self.size.nodes && self.size.share.within(size.share),
            }
    }

    /// Until then not even a job that needs so large a pilot gets one.
    fn is_fresh(&self, now: Instant) -> bool {
        now < self.since + LONGEST_PAUSE.min(FIRST_PAUSE * (1 << self.repeats.min(10)))
    }

    /// Limits change, so in the end a large pilot is tried again.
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
        let (usual, time) = (self.usual, size.time.unwrap_or(self.usual));
        let story = format!("a pilot with {} is refused: {why}", size.describe(usual));
        match self.all.iter_mut().find(|known| known.covers(size, usual)) {
            // Pilots that were asked for together are refused together.
            Some(known) if known.is_fresh(now) => {}
            Some(known) => (known.story, known.since, known.repeats) = (story, now, known.repeats + 1),
            None => {
                let size = Size { time: is_about_time(why).then_some(time), ..size.clone() };
                let new = Refusal { size, story, since: now, repeats: 0 };
                self.all.retain(|known| {
                    known.size.time.is_some() != new.size.time.is_some() || !new.covers(&known.size, usual)
                });
                self.all.push(new);
            }
        }
    }

    /// A pilot of this size has started, so what was refused before no longer is.
    pub fn note_start(&mut self, size: &Size) {
        self.all.retain(|known| !known.covers(size, self.usual));
    }

    pub fn current(&self, now: Instant) -> impl Iterator<Item = &Refusal> {
        self.all.iter().filter(move |known| known.holds(now))
    }

    /// What stands against a job's smallest pilot, and whether that may be tried again by now.
    pub fn against(&self, job: &Size, now: Instant) -> Option<(&Refusal, bool)> {
        let known = self.current(now).find(|known| known.covers(job, self.usual))?;
        Some((known, !known.is_fresh(now)))
    }

    /// Halves a pilot until nothing is known against it, but keeps it large enough for one job.
    pub fn shrink(&self, mut size: Size, job: &Size, now: Instant) -> Size {
        while let Some((known, _)) = self.against(&size, now) {
            let (Resources { cpus, memory, gpus }, least) = (size.share, job.share);
            let smaller = match known.size.time {
                Some(time) => Size { time: Some(time / 2).max(job.time), ..size.clone() },
                None if size.nodes > 1 => Size { nodes: size.nodes / 2, ..size.clone() },
                None => {
                    let share = Resources {
                        cpus: least.cpus.max(cpus / 2),
                        memory: if least.memory > 0 { least.memory.max(memory / 2) } else { 0 },
                        gpus: least.gpus.max(gpus / 2),
                    };
                    Size { share, ..size.clone() }
                }
            };
            if std::mem::replace(&mut size, smaller) == size {
                break;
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
        while refusals.against(&job, now).is_none() {
            let next = refusals.shrink(size(2, 16), &job, now);
            refusals.note(&next, "QOSMaxCpuPerJobLimit", now);
            tried.push((next.nodes, next.share.cpus));
        }
        assert_eq!(tried, [(2, 16), (1, 16), (1, 8), (1, 4), (1, 3)]);
        assert_eq!(refusals.shrink(size(2, 16), &size(1, 1), now), size(1, 2));
        let may_try = |time| refusals.against(&job, time).map(|(_, may_try)| may_try);
        assert_eq!([now, now + FIRST_PAUSE, now + HOUR].map(may_try), [Some(false), Some(true), None]);
        refusals.note_start(&job);
        assert_eq!(refusals.shrink(size(2, 16), &job, now), size(2, 16));
    }

    #[test]
    fn a_limit_on_time_costs_no_cores() {
        let (mut refusals, now) = (Refusals::new(HOUR), Instant::now());
        refusals.note(&size(1, 8), "PartitionTimeLimit", now);
        let next = |needed| refusals.shrink(size(1, 8), &Size { time: Some(needed), ..size(1, 1) }, now);
        assert_eq!(next(HOUR / 60), Size { time: Some(HOUR / 2), ..size(1, 8) });
        assert_eq!(next(HOUR * 2 / 3).time, Some(HOUR * 2 / 3));
    }
}
