//! Plans a site's queue as Slurm's backfill scheduler does: a job may start early if, by the time limits, it delays none that came
//! before it.

use space_model::spec::ExpectedStart;

/// How many queued jobs are looked at. It is Slurm's default for `bf_max_job_test`.
const DEPTH: usize = 500;

/// A job's cores, and how long it may hold them.
pub type Claim = (u64, u64);

/// Pairs of a time and the cores that are free from then on. The first time is now.
pub struct Profile(Vec<(u64, u64)>);

impl Profile {
    /// `running` has the time by which each running job must end, and its cores.
    pub fn new(now: u64, free: u64, running: impl Iterator<Item = (u64, u64)>) -> Self {
        let (mut ends, mut steps, mut free) = (running.collect::<Vec<_>>(), vec![(now, free)], free);
        ends.sort_unstable();
        for (end, cores) in ends {
            let end = end.max(now + 1);
            free += cores;
            steps.pop_if(|(time, _)| *time == end);
            steps.push((end, free));
        }
        Self(steps)
    }

    /// Books a job at the first step from which its cores stay free for long enough, and returns that step.
    fn reserve(&mut self, (cores, length): Claim) -> Option<usize> {
        let (mut first, mut after) = (0, 0);
        let end = loop {
            let end = self.0.get(first)?.0 + length.max(1);
            match self.0.get(after).filter(|(time, _)| *time < end) {
                Some((_, free)) if *free < cores => first = after + 1,
                Some(_) => {}
                None => break end,
            }
            after += 1;
        };
        if self.0.get(after).is_none_or(|(time, _)| *time > end) {
            self.0.insert(after, (end, self.0[after - 1].1));
        }
        self.0[first..after].iter_mut().for_each(|(_, free)| *free -= cores);
        Some(first)
    }

    /// The position in the queue of the first job that may start now.
    pub fn first_to_start(mut self, queue: impl Iterator<Item = Claim>) -> Option<usize> {
        let queue: Vec<_> = queue.take(DEPTH).collect();
        let last = queue.iter().rposition(|(cores, _)| *cores <= self.0[0].1)?;
        queue[..=last].iter().position(|claim| self.reserve(*claim) == Some(0))
    }

    /// What `sbatch --test-only` would answer: when the running jobs leave enough cores, plus the time that the queued jobs would
    /// take on all cores. It does not look for gaps.
    pub fn starts(&self, queue: impl Iterator<Item = Claim>) -> Vec<ExpectedStart> {
        let (now, all) = (self.0[0].0, self.0.last().map_or(1, |(_, free)| (*free).max(1)));
        let queued = queue.map(|(cores, length)| cores as f64 * length as f64).sum::<f64>() / all as f64;
        let start = |(time, free): &(u64, u64)| ExpectedStart {
            cpus: free / 1000,
            seconds: ((time - now) as f64 + queued) / 1000.0,
        };
        self.0.iter().map(start).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Eight cores, of which four are free at 300 s and two more at 600 s.
    fn profile() -> Profile {
        Profile::new(0, 2000, [(600_000, 2000), (300_000, 4000)].into_iter())
    }

    fn first(queue: &[(u64, u64)]) -> Option<usize> {
        profile().first_to_start(queue.iter().map(|(cores, seconds)| (cores * 1000, seconds * 1000)))
    }

    #[test]
    fn a_job_starts_early_only_if_it_delays_no_earlier_one() {
        assert_eq!(first(&[(8, 600), (1, 601), (3, 1), (2, 600)]), Some(3));
        assert_eq!(first(&[(4, 100), (2, 9999)]), Some(1));
        // The third job would delay only the second.
        assert_eq!(first(&[(4, 100), (6, 100), (2, 450)]), None);
    }

    /// These are the answers of Slurm 22.05 in the same situation.
    #[test]
    fn the_forecast_is_slurms() {
        let starts = profile().starts([(8000, 600_000)].into_iter());
        let starts: Vec<_> = starts.iter().map(|start| (start.cpus, start.seconds)).collect();
        assert_eq!(starts, [(2, 600.0), (6, 900.0), (8, 1200.0)]);
    }
}
