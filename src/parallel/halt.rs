//! `--halt`, and the exit status that follows from the jobs' outcomes.

use super::units::number;

#[derive(Clone, Copy, PartialEq)]
enum Counted {
    Failed,
    Succeeded,
    Done,
}

#[derive(Clone, Copy, PartialEq)]
enum Threshold {
    Never,
    Jobs(u64),
    Percent(f64),
}

#[derive(Clone, Copy)]
pub struct Halt {
    /// Whether running jobs are ended too.
    pub is_immediate: bool,
    counted: Counted,
    threshold: Threshold,
}

/// The jobs that have ended, out of how many.
#[derive(Default, Clone, Copy)]
pub struct Tally {
    pub done: u64,
    pub failed: u64,
    pub total: Option<u64>,
}

impl Halt {
    pub const NEVER: Self =
        Self { is_immediate: false, counted: Counted::Failed, threshold: Threshold::Never };

    pub fn parse(text: &str) -> Result<Self, String> {
        let long = match text {
            "0" | "never" => return Ok(Self::NEVER),
            "1" => "soon,fail=1".into(),
            "2" => "now,fail=1".into(),
            "-1" => "soon,success=1".into(),
            "-2" => "now,success=1".into(),
            _ if text.starts_with(|c: char| c.is_ascii_digit()) && text.ends_with('%') => {
                format!("soon,fail={text}")
            }
            _ => text.into(),
        };
        Self::parse_long(&long).ok_or_else(|| {
            "write now or soon, and then fail, success or done, as in now,fail=1 or soon,done=10%".into()
        })
    }

    fn parse_long(text: &str) -> Option<Self> {
        let [when @ ("now" | "soon"), what, amount] = text.split([',', '=']).collect::<Vec<_>>()[..] else {
            return None;
        };
        let counted = match what {
            "fail" => Counted::Failed,
            "success" => Counted::Succeeded,
            "done" => Counted::Done,
            _ => return None,
        };
        let threshold = match amount.strip_suffix('%') {
            Some(percent) => {
                Threshold::Percent(number(percent).filter(|percent| *percent > 0.0 && *percent <= 100.0)?)
            }
            None => Threshold::Jobs(amount.parse().ok().filter(|jobs| *jobs > 0)?),
        };
        Some(Self { is_immediate: when == "now", counted, threshold })
    }

    pub fn is_relative(&self) -> bool {
        matches!(self.threshold, Threshold::Percent(_))
    }

    pub fn is_never(&self) -> bool {
        self.threshold == Threshold::Never
    }

    /// The exit status, if the job that has just ended with `status` is the one to halt at.
    pub fn reached(&self, tally: Tally, status: i32) -> Option<i32> {
        let count = match self.counted {
            Counted::Failed => tally.failed,
            Counted::Succeeded => tally.done - tally.failed,
            Counted::Done => tally.done,
        };
        let is_reached = match self.threshold {
            Threshold::Never => false,
            Threshold::Jobs(jobs) => count >= jobs,
            Threshold::Percent(percent) => count as f64 * 100.0 >= percent * tally.total? as f64,
        };
        is_reached.then(|| match (self.counted, self.threshold) {
            (Counted::Succeeded, _) => 0,
            (_, Threshold::Jobs(1)) => status,
            _ => self.exit_status(tally),
        })
    }

    pub fn exit_status(&self, tally: Tally) -> i32 {
        match tally.total.filter(|total| self.is_relative() && *total > 0) {
            Some(total) => (tally.failed * 100).div_ceil(total) as i32,
            None => tally.failed.min(101) as i32,
        }
    }
}
