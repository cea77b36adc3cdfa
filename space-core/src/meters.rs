//! Defines the Prometheus metrics. Apart from a space's name, no label value comes from a user.

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGaugeVec, Opts};
use space_model::job::Cause;

const WELL_FORMED: &str = "the names of metrics are constants, which tests check";
const JOB_SECONDS: [f64; 11] =
    [0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 21_600.0, 86_400.0, 604_800.0];
const COMMIT_SECONDS: [f64; 12] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10.0];
const ENDS: [&str; 5] = ["succeeded", "failed", "site-failed", "lost", "stopped"];

pub fn gauges(name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
    IntGaugeVec::new(Opts::new(name, help), labels).expect(WELL_FORMED)
}

pub fn counters(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    IntCounterVec::new(Opts::new(name, help), labels).expect(WELL_FORMED)
}

fn counter(name: &str, help: &str) -> IntCounter {
    IntCounter::new(name, help).expect(WELL_FORMED)
}

fn histogram(name: &str, help: &str, bounds: &[f64]) -> Histogram {
    Histogram::with_opts(HistogramOpts::new(name, help).buckets(bounds.into())).expect(WELL_FORMED)
}

/// The metrics of one space.
pub struct Meters {
    wait_seconds: Histogram,
    run_seconds: Histogram,
    attempts: IntCounterVec,
    by_end: [IntCounter; ENDS.len()],
    pub commit_seconds: Histogram,
    pub lapsed_leases: IntCounter,
    pub failed_webhooks: IntCounter,
}

impl Default for Meters {
    fn default() -> Self {
        let attempts = counters("jobspace_attempts_total", "Attempts that have run and ended.", &["end"]);
        Self {
            wait_seconds: histogram(
                "jobspace_wait_seconds",
                "From a batch's submission to each job's first taker.",
                &JOB_SECONDS,
            ),
            run_seconds: histogram("jobspace_run_seconds", "The run times of attempts.", &JOB_SECONDS),
            by_end: ENDS.map(|end| attempts.with_label_values(&[end])),
            attempts,
            commit_seconds: histogram(
                "jobspace_commit_seconds",
                "The time to make a commit durable.",
                &COMMIT_SECONDS,
            ),
            lapsed_leases: counter(
                "jobspace_lapsed_leases_total",
                "Leases whose holder died or fell silent.",
            ),
            failed_webhooks: counter("jobspace_failed_webhooks_total", "Webhooks that were given up."),
        }
    }
}

impl Meters {
    pub fn note_wait(&self, seconds: f64) {
        self.wait_seconds.observe(seconds.max(0.0));
    }

    pub fn note_attempt(&self, cause: Option<Cause>, seconds: f64) {
        let [succeeded, failed, site_failed, lost, stopped] = &self.by_end;
        match cause {
            None => succeeded,
            Some(cause) if cause.is_own() => failed,
            Some(cause) if cause.is_site_fault() => site_failed,
            Some(Cause::Lost) => lost,
            Some(_) => stopped,
        }
        .inc();
        self.run_seconds.observe(seconds);
    }

    pub fn collect(&self) -> Vec<MetricFamily> {
        let all: [&dyn Collector; 6] = [
            &self.wait_seconds,
            &self.run_seconds,
            &self.attempts,
            &self.commit_seconds,
            &self.lapsed_leases,
            &self.failed_webhooks,
        ];
        all.into_iter().flat_map(Collector::collect).collect()
    }
}
