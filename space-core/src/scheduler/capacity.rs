//! Computes how many similar jobs a set of takers can finish, and by when.

use space_model::units::LONGEST;

/// A group of slots that become free at the same time. Each slot then runs one job after another.
#[derive(Debug, Clone, Copy)]
pub struct Slots {
    pub count: f64,
    pub start: f64,
    /// The time for each job, including its failed attempts.
    pub seconds: f64,
    pub cost: f64,
    /// The price of a unit of work on these slots. Sites are ranked by it.
    pub tariff: f64,
    pub failure_rate: f64,
}

impl Slots {
    pub fn finished_by(&self, time: f64) -> f64 {
        self.count * ((time - self.start) / self.seconds).floor().max(0.0)
    }

    pub fn started_by(&self, time: f64) -> f64 {
        if time < self.start { 0.0 } else { self.finished_by(time) + self.count }
    }
}

#[derive(Clone, Copy)]
pub struct Capacity<'a>(pub &'a [Slots]);

impl Capacity<'_> {
    pub fn count(self) -> f64 {
        self.0.iter().map(|slots| slots.count).sum()
    }

    pub fn finished_by(self, time: f64) -> f64 {
        self.0.iter().map(|slots| slots.finished_by(time)).sum()
    }

    /// When the last of this many jobs ends.
    pub fn finish(self, jobs: f64) -> Option<f64> {
        earliest(|time| self.finished_by(time) >= jobs)
    }

    /// When a job starts that has this many jobs ahead of it.
    pub fn start(self, ahead: f64) -> Option<f64> {
        earliest(|time| self.0.iter().map(|slots| slots.started_by(time)).sum::<f64>() > ahead)
    }

    /// The mean of `of` over the jobs that end by `time`.
    pub fn mean_by(self, time: f64, of: impl Fn(&Slots) -> f64) -> f64 {
        self.0.iter().map(|slots| slots.finished_by(time) * of(slots)).sum::<f64>()
            / self.finished_by(time).max(1.0)
    }
}

/// Bisects for the first time at which `holds` is true, to within 0.1%.
fn earliest(holds: impl Fn(f64) -> bool) -> Option<f64> {
    if holds(0.0) {
        return Some(0.0);
    }
    let (mut early, mut late) = (1e-4, Some(LONGEST.as_secs_f64()).filter(|time| holds(*time))?);
    while late > early * 1.001 {
        let middle = (early * late).sqrt();
        *if holds(middle) { &mut late } else { &mut early } = middle;
    }
    Some(late)
}
