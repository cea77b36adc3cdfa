//! Decides when the server is told of readings, remedies and a disk that fills up.

use super::TakerCore;
use space_model::spec::{BUILT_IN_SENSORS, Readings};
use space_model::wire::{DiskHog, RemedyRun, Report};

/// A built-in reading that has changed by less than this share waits for the next report that is sent anyway.
const NOTABLE: f64 = 0.2;

#[derive(Default)]
pub(super) struct HealthNews {
    readings: Readings,
    told: Readings,
    is_fresh: bool,
    runs: Vec<RemedyRun>,
    /// The numbers of the latest run that the server has acknowledged, and of the latest that was sent.
    told_run: u64,
    sent_run: u64,
    hog: Option<DiskHog>,
}

impl HealthNews {
    /// After a failed exchange, all is told again.
    pub fn tell(&mut self, report: &mut Report, is_resync: bool) {
        if (std::mem::take(&mut self.is_fresh) || is_resync) && !self.readings.is_empty() {
            self.told.clone_from(&self.readings);
            report.sensors = Some(self.readings.clone());
        }
        report.remedies = self.runs.iter().filter(|run| run.number > self.told_run).cloned().collect();
        self.sent_run = self.runs.last().map_or(0, |run| run.number);
        report.disk_hog = self.hog.take();
    }

    pub fn note_acknowledged(&mut self) {
        self.told_run = self.sent_run;
    }
}

impl TakerCore {
    pub fn note_readings(&mut self, readings: Readings) {
        let is_notable = |(name, reading): (&String, &Option<f64>)| match (
            *reading,
            self.health.told.get(name).copied().flatten(),
        ) {
            (Some(new), Some(old)) if BUILT_IN_SENSORS.contains(&name.as_str()) => {
                (new - old).abs() > (NOTABLE * old).max(0.5)
            }
            (new, old) => new != old,
        };
        self.has_changed |= readings.iter().any(is_notable);
        (self.health.readings, self.health.is_fresh) = (readings, true);
    }

    pub fn note_remedies(&mut self, runs: Vec<RemedyRun>) {
        self.has_changed |= runs.last() != self.health.runs.last();
        self.health.runs = runs;
    }

    pub fn note_disk_hog(&mut self, hog: DiskHog) {
        (self.health.hog, self.has_changed) = (Some(hog), true);
    }
}
