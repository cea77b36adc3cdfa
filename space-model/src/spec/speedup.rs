//! Predicts a job's run time with any number of processes, from the numbers that similar jobs have had.

use crate::wire::Width;

/// The part of the work that is taken to be serial while only one width is known. It is small, so that other widths look worth a
/// try.
const SERIAL_PART: f64 = 0.05;

/// The run time with `processes` by Amdahl's law, as a part of that with one process.
pub fn amdahl(serial_part: f64, processes: u64) -> f64 {
    serial_part + (1.0 - serial_part) / processes.max(1) as f64
}

/// Pairs of processes and seconds, the fewest processes first. There is at least one.
pub(super) struct Speedup(Vec<(u64, f64)>);

impl Speedup {
    /// None if no width is usable.
    pub fn measured(widths: &[Width]) -> Option<Self> {
        let usable =
            widths.iter().filter(|width| width.processes > 0 && (0.0..1e12).contains(&width.seconds));
        let mut points: Vec<_> = usable.map(|width| (width.processes, width.seconds)).collect();
        points.sort_by_key(|(processes, _)| *processes);
        points.dedup_by_key(|(processes, _)| *processes);
        (!points.is_empty()).then_some(Self(points))
    }

    pub fn guessed(processes: u64, seconds: f64) -> Self {
        Self(vec![(processes, seconds)])
    }

    /// Fits Amdahl's law to the two nearest widths, so a measured width gets its measured time.
    pub fn seconds(&self, processes: u64) -> f64 {
        let above = self.0.partition_point(|(known, _)| *known < processes);
        let first = above.saturating_sub(1).min(self.0.len().saturating_sub(2));
        let (narrow, slow) = self.0[first];
        let Some(&(wide, fast)) = self.0.get(first + 1) else {
            return slow * amdahl(SERIAL_PART, processes) / amdahl(SERIAL_PART, narrow);
        };
        let [own, narrow, wide] = [processes, narrow, wide].map(|count| count as f64);
        let fitted = slow + (fast - slow) * (1.0 / own - 1.0 / narrow) / (1.0 / wide - 1.0 / narrow);
        // Outside the measured widths, more processes are taken to be no slower, and at best faster in proportion.
        match () {
            () if own < narrow => fitted.max(slow).min(slow * narrow / own),
            () if own > wide => fitted.min(fast).max(fast * wide / own),
            () => fitted,
        }
    }

    /// The run time if a width that was not measured turns out badly: further processes gain nothing, or each one is missed.
    pub fn worst_seconds(&self, processes: u64) -> f64 {
        let from = |(known, seconds): &(u64, f64)| seconds * (*known as f64 / processes as f64).max(1.0);
        self.0.iter().map(from).fold(f64::INFINITY, f64::min).max(self.seconds(processes))
    }

    /// The known width with the shortest run time.
    pub fn fastest(&self) -> u64 {
        self.0.iter().min_by(|a, b| a.1.total_cmp(&b.1)).map_or(1, |(processes, _)| *processes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn predicted<const N: usize>(points: &[(u64, f64)], asked: [u64; N]) -> [f64; N] {
        let widths: Vec<_> =
            points.iter().map(|&(processes, seconds)| Width { processes, seconds }).collect();
        let speedup = Speedup::measured(&widths).unwrap();
        asked.map(|processes| speedup.seconds(processes).round())
    }

    #[test]
    fn two_widths_give_amdahls_law() {
        assert_eq!(predicted(&[(8, 30.0), (2, 90.0)], [1, 2, 4, 8, 16]), [170.0, 90.0, 50.0, 30.0, 20.0]);
    }

    #[test]
    fn measured_widths_win_and_no_prediction_runs_away() {
        let slower_when_wide = [(2, 100.0), (4, 40.0), (8, 60.0)];
        assert_eq!(predicted(&slower_when_wide, [1, 2, 4, 8, 64]), [200.0, 100.0, 40.0, 60.0, 60.0]);
        assert_eq!(predicted(&[(2, 1000.0), (4, 80.0)], [8]), [40.0]);
    }

    #[test]
    fn one_width_makes_wider_ones_look_faster_but_no_limit_counts_on_that() {
        assert_eq!(predicted(&[(4, 115.0)], [1, 4, 8]), [400.0, 115.0, 68.0]);
        let speedup = Speedup::guessed(4, 115.0);
        assert_eq!([1, 8].map(|processes| speedup.worst_seconds(processes)), [460.0, 115.0]);
    }

    #[test]
    fn senseless_widths_are_ignored() {
        let widths =
            [(0, 1.0), (2, f64::NAN), (3, -1.0)].map(|(processes, seconds)| Width { processes, seconds });
        assert!(Speedup::measured(&widths).is_none());
    }
}
