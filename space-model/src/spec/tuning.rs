//! Chooses the number of processes with which a job that has a range of them ends first. Takers and the simulator both use it.

use super::Offer;
use super::speedup::Speedup;
use crate::units;
use crate::wire::Assignment;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The most widths that are spread over a range. Each costs a call to the batch system.
const SPREAD: usize = 5;
/// A narrower width must end this many seconds sooner, since forecasts come in whole seconds.
const LEAST_GAIN: f64 = 2.0;
/// The part of its time limit that a job may be expected to use with a narrower width.
const HEADROOM: f64 = 0.8;
/// The seconds that a job is taken to need with its fewest processes, if it has neither an estimate nor a time limit.
const UNKNOWN_SECONDS: f64 = 3600.0;
/// Added to a time limit that comes from an estimate, since a slow start weighs most in a short run.
const SLACK_SECONDS: f64 = 10.0;

/// What is requested for one attempt.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Tuned {
    pub processes: u64,
    /// The site would allow more processes.
    pub is_narrowed: bool,
    /// A time limit from the estimates, if that is shorter than the job's own.
    pub time: Option<Duration>,
}

impl Tuned {
    /// Added to a job's time limit and grace period in a request, so that the taker ends the job, with its output kept, before
    /// the batch system would.
    pub const MARGIN: Duration = Duration::from_secs(60);

    /// All the processes that the site allows, and the job's own time limit. None if the job has no range of processes.
    pub fn widest(job: &Assignment, offer: &Offer) -> Option<Self> {
        let (_, processes) = job.spec.needs().widths(offer)?;
        Some(Self { processes, is_narrowed: false, time: None })
    }

    /// Whether the job gets less than it asked for. If it then runs into a limit, it must run again with [`Self::widest`].
    pub fn is_reduced(&self) -> bool {
        self.is_narrowed || self.time.is_some()
    }
}

/// A search for the earliest finish. The caller asks the batch system about each [`Self::next_request`], and gives the answer to
/// [`Self::note_wait`].
pub struct Tuning {
    /// The requests that are left with their expected seconds, the widest last.
    left: Vec<(Tuned, f64)>,
    asked: Option<(Tuned, f64)>,
    /// The best request so far, and the seconds until it would end.
    best: Option<(Tuned, f64)>,
}

/// Halves the widest down to the least, and leaves out steps in a large range. Widths above one node fill their nodes.
fn spread((least, widest): (u64, u64), per_node: u64) -> Vec<u64> {
    let halves = std::iter::successors(Some(widest), |last| (*last > least).then(|| least.max(last / 2)));
    let halves: Vec<_> = halves.collect();
    let steps = (0..SPREAD).map(|step| halves[step * (halves.len() - 1) / (SPREAD - 1)]);
    steps
        .map(|width| if width > per_node { width.next_multiple_of(per_node).min(widest) } else { width })
        .collect()
}

impl Tuning {
    /// `limit` is the longest that the job may run at this site. None if the job is not to be tuned: a reduced request is a bet, so
    /// it is made only once, and only for a job that can afford to run again.
    pub fn new(job: &Assignment, offer: &Offer, limit: Option<Duration>) -> Option<Self> {
        let (needs, limit) = (job.spec.needs(), limit.map(|limit| limit.as_secs_f64()));
        let (least, widest) = needs.widths(offer).filter(|_| job.attempt <= 1 && !needs.at_most_once)?;
        let (measured, expected) = (Speedup::measured(&job.widths), job.expected_seconds);
        let is_measured = measured.is_some();
        let speedup = measured.unwrap_or_else(|| match expected {
            Some(seconds) => Speedup::guessed(widest, seconds),
            None => Speedup::guessed(least, limit.map_or(UNKNOWN_SECONDS, |limit| limit / 2.0)),
        });
        let mut widths = spread((least, widest), needs.layout(offer)?.per_node.max(1));
        widths.push(speedup.fastest().clamp(least, widest));
        widths.sort_unstable();
        widths.dedup();
        let request = |processes| {
            let enough =
                (2.0 * speedup.worst_seconds(processes)).max(expected.unwrap_or(0.0)) + SLACK_SECONDS;
            let is_shorter = is_measured && limit.is_none_or(|limit| enough < limit);
            let time = is_shorter.then(|| units::seconds(enough.ceil()));
            (Tuned { processes, is_narrowed: processes < widest, time }, speedup.seconds(processes))
        };
        let fits = |(tuned, seconds): &(Tuned, f64)| {
            !tuned.is_narrowed || limit.is_none_or(|limit| *seconds <= HEADROOM * limit)
        };
        Some(Self { left: widths.into_iter().map(request).filter(fits).collect(), asked: None, best: None })
    }

    fn is_better(&self, end: f64) -> bool {
        self.best.is_none_or(|(_, best)| end + LEAST_GAIN <= best)
    }

    /// The next request to ask about. Those are skipped that would end later even if they started at once.
    pub fn next_request(&mut self) -> Option<Tuned> {
        loop {
            self.asked = self.left.pop();
            let (tuned, seconds) = self.asked?;
            if self.is_better(seconds) {
                return Some(tuned);
            }
        }
    }

    /// Notes how long the last request would wait. Without this call, that request is not chosen.
    pub fn note_wait(&mut self, wait: Duration) {
        let end = self.asked.take().map(|(tuned, seconds)| (tuned, wait.as_secs_f64() + seconds));
        self.best = end.filter(|(_, end)| self.is_better(*end)).or(self.best);
    }

    /// None if no request has had an answer.
    pub fn choice(&self) -> Option<Tuned> {
        self.best.map(|(tuned, _)| tuned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::{JobSpec, Parallel, Resources};
    use crate::wire::Width;

    fn offer() -> Offer {
        Offer { resources: Resources { cpus: 4, ..Resources::default() }, nodes: 2, ..Offer::default() }
    }

    fn job(widths: &[(u64, f64)]) -> Assignment {
        let mut spec = JobSpec::program("x");
        spec.requires.parallel =
            Some(Parallel { processes: Some(1), max_processes: Some(64), ..Parallel::default() });
        let widths = widths.iter().map(|&(processes, seconds)| Width { processes, seconds }).collect();
        Assignment { spec, attempt: 1, widths, ..Assignment::default() }
    }

    /// The widths that are asked about, and the chosen one with its time limit.
    fn tune(job: &Assignment, limit: Option<u64>, wait: fn(u64) -> u64) -> (Vec<u64>, u64, Option<u64>) {
        let (mut tuning, mut asked) =
            (Tuning::new(job, &offer(), limit.map(Duration::from_secs)).unwrap(), vec![]);
        while let Some(Tuned { processes, .. }) = tuning.next_request() {
            asked.push(processes);
            tuning.note_wait(Duration::from_secs(wait(processes)));
        }
        let choice = tuning.choice().unwrap();
        (asked, choice.processes, choice.time.map(|time| time.as_secs()))
    }

    fn two_are_free(processes: u64) -> u64 {
        if processes > 2 { 600 } else { 0 }
    }

    #[test]
    fn the_earliest_finish_wins() {
        let job = job(&[(2, 90.0), (8, 30.0)]);
        assert_eq!(tune(&job, None, |_| 0), (vec![8], 8, Some(70)));
        assert_eq!(tune(&job, None, two_are_free), (vec![8, 4, 2], 2, Some(190)));
        assert_eq!(tune(&job, None, |processes| if processes > 2 { 50 } else { 0 }).1, 8);
    }

    #[test]
    fn a_width_that_was_measured_to_be_fastest_is_tried_too() {
        assert_eq!(tune(&job(&[(2, 90.0), (3, 20.0), (4, 50.0), (8, 60.0)]), None, |_| 0).1, 3);
    }

    #[test]
    fn a_job_keeps_within_its_time_limit() {
        let job = job(&[(2, 90.0), (8, 30.0)]);
        assert_eq!(tune(&job, Some(100), two_are_free), (vec![8, 4], 8, Some(70)));
        assert_eq!(tune(&job, Some(150), two_are_free), (vec![8, 4, 2], 2, None));
        assert_eq!(tune(&job, Some(1), two_are_free), (vec![8], 8, None));
    }

    #[test]
    fn a_guess_may_narrow_a_job_but_never_shortens_its_time() {
        assert_eq!(tune(&job(&[]), Some(600), two_are_free), (vec![8, 4, 2], 2, None));
        assert_eq!(tune(&job(&[]), None, two_are_free), (vec![8, 4], 8, None));
    }

    #[test]
    fn only_the_first_attempt_of_a_job_that_may_run_again_is_tuned() {
        let (mut once, again) = (job(&[]), Assignment { attempt: 2, ..job(&[]) });
        once.spec.recovery.at_most_once = true;
        let plain = Assignment { spec: JobSpec::program("x"), ..job(&[]) };
        assert!([once, again, plain].iter().all(|job| Tuning::new(job, &offer(), None).is_none()));
    }

    #[test]
    fn a_large_range_is_asked_about_in_few_steps_of_whole_nodes() {
        assert_eq!(spread((16, 4800), 48), [4800, 1200, 336, 96, 16]);
    }
}
