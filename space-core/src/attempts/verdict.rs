//! Decides whether and when to retry after an attempt that did not succeed. This module does not touch the space.

use crate::table::RetryState;
use space_model::job::{Cause, JobResult};
use space_model::spec::{Action, JobSpec};
use space_model::units;
use std::time::Duration;

/// The default number of retries for a job that asks for them, by exit code or by a rule, without giving a number.
const RETRIES: u32 = 3;

pub const SITE_RETRIES: u32 = 3;

pub const LOST_RETRIES: u32 = 5;

/// A pause grows to at most this many times the first.
const LONGEST_PAUSE: f64 = 64.0;

const TAKERS_REMEMBERED: usize = 32;

/// What the space knows when an attempt ends.
#[derive(Default)]
pub struct AttemptContext<'a> {
    pub taker: &'a str,
    /// The taker had reported the job as started.
    pub started: bool,
    /// Other attempts at the job are under way.
    pub others_run: bool,
    /// Another taker fits the job, and the job has not failed there.
    pub untried: bool,
    /// If the attempt hit a memory or time limit, the most bytes or seconds that any fitting taker offers.
    pub most: f64,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    /// This result is final.
    Done,
    /// Another attempt may start after this pause.
    Again(Duration),
    /// The job continues with a rule's alternative description.
    Switch,
}

impl RetryState {
    /// How many replicas the job wants besides the first attempt.
    pub fn copies(&self, spec: &JobSpec) -> u32 {
        spec.recovery.replicas.unwrap_or(1).saturating_sub(self.fallen + 1)
    }

    /// Counts a failure and decides what follows. If there is no retry, it may append the explanation to the result's reason.
    pub(super) fn decide(
        &mut self,
        spec: &JobSpec,
        result: &mut JobResult,
        attempt_context: &AttemptContext<'_>,
    ) -> Next {
        let replicas = spec.recovery.replicas.unwrap_or(1);
        match result.cause {
            None => Next::Done,
            Some(cause) if cause.is_own() => self.after_own_failure(spec, result, attempt_context),
            Some(cause) if cause.is_site_fault() => {
                self.note_taker(attempt_context.taker, true);
                self.site_failures += 1;
                let allowed = spec.recovery.site_retries.unwrap_or(SITE_RETRIES).saturating_mul(replicas);
                if spec.recovery.at_most_once && (attempt_context.started || result.status().is_some())
                    || self.site_failures > allowed && !attempt_context.others_run
                {
                    return Next::Done;
                }
                // A missing program stays missing, so a long pause is useless. A file server may come back.
                let first = if cause == Cause::Start {
                    0.05
                } else {
                    spec.recovery.retry_delay_seconds.unwrap_or(1.0)
                };
                Next::Again(if attempt_context.untried {
                    Duration::ZERO
                } else {
                    pause(spec, first, self.site_failures)
                })
            }
            Some(Cause::Lost) if spec.recovery.at_most_once => {
                add(result, "its fate is unknown, and it runs at most once");
                Next::Done
            }
            Some(Cause::Lost) => {
                let allowed = spec.recovery.lost_retries.unwrap_or(LOST_RETRIES).saturating_mul(replicas);
                self.losses += 1;
                self.last_chance = self.losses >= allowed;
                if self.losses <= allowed || attempt_context.others_run {
                    return Next::Again(Duration::ZERO);
                } else if self.losses > 1 {
                    add(
                        result,
                        &format!(
                            "that happened {} times, so the job may be what kills its takers",
                            self.losses
                        ),
                    );
                }
                Next::Done
            }
            Some(_) if spec.recovery.at_most_once && attempt_context.started => {
                add(result, "it had started, and it runs at most once");
                Next::Done
            }
            Some(_) => Next::Again(Duration::ZERO),
        }
    }

    fn after_own_failure(
        &mut self,
        spec: &JobSpec,
        result: &JobResult,
        attempt_context: &AttemptContext<'_>,
    ) -> Next {
        let rule = result.exception.as_deref().and_then(|name| spec.rule(name));
        let allowed = match rule.map(|rule| rule.action) {
            Some(Action::Fail) => return Next::Done,
            Some(Action::Alternative) => {
                *self = Self { alternative: result.exception.clone(), ..Self::default() };
                return Next::Switch;
            }
            Some(Action::Requeue) => {
                return Next::Again(pause(spec, spec.recovery.retry_delay_seconds.unwrap_or(1.0), 1));
            }
            Some(Action::Retry) => spec.recovery.retries.unwrap_or(RETRIES),
            _ if spec.recovery.retry_on.is_empty() => spec.recovery.retries.unwrap_or(0),
            _ if matches!(result.cause, Some(Cause::Time | Cause::Memory))
                || result.status().is_some_and(|code| spec.recovery.retry_on.contains(&code)) =>
            {
                spec.recovery.retries.unwrap_or(RETRIES)
            }
            _ => 0,
        };
        self.note_taker(attempt_context.taker, false);
        self.fallen += 1;
        if attempt_context.others_run
            || attempt_context.untried && self.fallen < spec.recovery.replicas.unwrap_or(1)
        {
            return Next::Again(Duration::ZERO);
        }
        (self.failures, self.fallen) = (self.failures + 1, 0);
        if self.failures > allowed {
            return Next::Done;
        }
        // A limit grows only as far as some taker can satisfy it, since the job would otherwise wait for ever.
        let growth = spec.recovery.retry_growth.unwrap_or(2.0);
        match (
            result.cause,
            spec.requires.time_seconds,
            spec.requires.limits.get(&space_model::spec::Limit::Memory),
        ) {
            (Some(Cause::Time), Some(seconds), _) => {
                let longer = Some(units::seconds(seconds * growth))
                    .filter(|time| time.as_secs_f64() < attempt_context.most);
                self.time_seconds = Some(longer.map_or(seconds, |time| time.as_secs_f64()));
            }
            (Some(Cause::Memory), _, Some(&bytes)) => {
                self.memory = Some((bytes as f64 * growth).min(attempt_context.most) as u64)
                    .filter(|more| *more > bytes)
                    .or(self.memory);
            }
            _ => {}
        }
        Next::Again(pause(spec, spec.recovery.retry_delay_seconds.unwrap_or(1.0), self.failures))
    }

    pub(super) fn note_taker(&mut self, taker: &str, sites_fault: bool) {
        self.failed_on.retain(|(name, _)| name != taker);
        self.failed_on.drain(..self.failed_on.len().saturating_sub(TAKERS_REMEMBERED - 1));
        self.failed_on.push((taker.into(), sites_fault));
    }
}

fn pause(spec: &JobSpec, first_seconds: f64, failures: u32) -> Duration {
    units::seconds(
        first_seconds
            * spec.recovery.retry_backoff.unwrap_or(2.0).powf(f64::from(failures - 1)).min(LONGEST_PAUSE),
    )
}

pub fn add(result: &mut JobResult, words: &str) {
    result.reason = Some(result.reason.take().map_or(words.into(), |reason| format!("{reason}; {words}")));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pauses in seconds, until the job is DONE.
    fn pauses(spec: &JobSpec, course: &mut RetryState, mut result: JobResult) -> Vec<f64> {
        result.judge();
        let next = || match course.decide(spec, &mut result, &AttemptContext::default()) {
            Next::Again(pause) => Some(pause.as_secs_f64()),
            _ => None,
        };
        std::iter::from_fn(next).take(100).collect()
    }

    #[test]
    fn each_kind_of_failure_has_its_own_allowance() {
        let (spec, course) = (JobSpec::program("x").retries(8), &mut RetryState::default());
        assert_eq!(pauses(&spec, course, JobResult::failure(Cause::Staging, "")), [1.0, 2.0, 4.0]);
        assert_eq!(pauses(&spec, course, JobResult::failure(Cause::Lost, "")), [0.0; 5]);
        assert_eq!(pauses(&spec, course, JobResult::failure(Cause::Released, "")).len(), 100);
        assert_eq!(pauses(&spec, course, JobResult::exited(1)), [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 64.0]);
    }

    #[test]
    fn only_the_named_exit_codes_are_retried() {
        let mut spec = JobSpec::program("x");
        spec.recovery.retry_on = vec![75];
        assert_eq!(
            [75, 1].map(|code| pauses(&spec, &mut RetryState::default(), JobResult::exited(code)).len()),
            [3, 0]
        );
        for cause in [Cause::Time, Cause::Memory] {
            assert_eq!(pauses(&spec, &mut RetryState::default(), JobResult::failure(cause, "")).len(), 3);
        }
    }

    #[test]
    fn a_limit_grows_as_far_as_a_taker_can_follow() {
        let (mut spec, mut course) =
            (JobSpec::program("x").memory(100).time(units::seconds(10.0)).retries(9), RetryState::default());
        let limits = [Cause::Memory, Cause::Time, Cause::Exit, Cause::Memory, Cause::Time, Cause::Memory]
            .map(|cause| {
                let attempt_context = AttemptContext {
                    most: if cause == Cause::Time { 30.0 } else { 300.0 },
                    ..AttemptContext::default()
                };
                course.decide(&spec, &mut JobResult::failure(cause, ""), &attempt_context);
                course.apply(&mut spec);
                (spec.requires.memory.unwrap(), spec.requires.time_seconds.unwrap() as u64)
            });
        assert_eq!(limits, [(200, 10), (200, 20), (200, 20), (300, 20), (300, 20), (300, 20)]);
    }
}
