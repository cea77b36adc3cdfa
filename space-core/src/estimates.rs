//! Estimates run times from the jobs that have succeeded.

use crate::error::Result;
use crate::size_fit::SizeFit;
use crate::store::{Key, Table, Tx};
use serde::{Deserialize, Serialize};
use space_model::limits;
use space_model::wire::Width;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

const GENERAL: &str = "run times";
/// The windows of the moving averages, in runs: for one batch or task type, and for all jobs.
const RECENT: u32 = 32;
const OVERALL: u32 = 1024;
/// The most CPU types whose speeds are learned.
const SPEEDS: usize = 256;
/// Runs shorter than this many seconds measure process start-up more than processor speed.
const MIN_COMPARABLE_SECONDS: f64 = 0.05;

/// The most numbers of processes whose run times a task type keeps.
const WIDTHS: usize = 16;

/// How much work a job is.
#[derive(Debug, Clone, Copy)]
pub struct Effort {
    pub amount: f64,
    /// A hash of the expression, or zero for the bytes of the inputs. Only efforts of one unit can be compared.
    pub unit: u64,
}

impl Effort {
    /// What a parallel job's run time is taken to be proportional to, with its unit. Small inputs hold settings and not work.
    fn scale(effort: Option<Self>) -> (f64, Option<u64>) {
        let telling = effort.filter(|effort| effort.unit != 0 || effort.amount >= f64::from(1 << 20));
        telling.map_or((1.0, None), |effort| (effort.amount, Some(effort.unit)))
    }
}

/// What a job runs on.
#[derive(Debug, Clone, Default)]
pub struct Processor {
    pub kind: Arc<str>,
    pub stated_speed: Option<f64>,
}

/// The runs that an estimate is based on, the most reliable first.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Basis {
    Batch,
    Task,
    /// The job's time limit is used in place of measured runs.
    Limit,
    Overall,
}

#[derive(Debug, Clone, Copy)]
pub struct Estimate {
    pub mean: f64,
    /// The standard deviation.
    pub spread: f64,
    pub runs: u32,
    pub basis: Basis,
}

impl Estimate {
    pub fn of_limit(seconds: f64) -> Self {
        Self { mean: seconds, spread: 0.0, runs: 1, basis: Basis::Limit }
    }

    /// `fit` holds run times at speed 1.
    pub fn by_size(fit: &SizeFit, effort: f64, speed: f64, basis: Basis) -> Option<Self> {
        let predicted = fit.predict(effort)?;
        let mean = (predicted.mean / speed).min(space_model::units::LONGEST.as_secs_f64());
        Some(Self { mean, spread: mean * predicted.variation, runs: fit.runs(), basis })
    }

    /// An estimate from the run time that the job's owner has declared.
    pub fn declared(seconds: f64) -> Self {
        Self { mean: seconds, spread: seconds / 2.0, runs: 1, basis: Basis::Task }
    }

    /// A bound that few runs exceed: the mean plus two standard deviations.
    pub fn upper(&self) -> f64 {
        self.mean + 2.0 * self.spread
    }

    /// Caps the estimate at the job's time limit.
    pub fn within(self, limit: f64) -> Self {
        let mean = self.mean.min(limit);
        Self { mean, spread: self.spread.min((limit - mean) / 2.0), ..self }
    }
}

/// A moving mean and variance of run times, with the mean speed of the processors that they were measured on.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct RunTimes {
    runs: u32,
    mean: f64,
    variance: f64,
    speed: f64,
}

impl RunTimes {
    fn add(&mut self, seconds: f64, speed: f64, window: u32) {
        self.runs = (self.runs + 1).min(window);
        let (weight, deviation) = (1.0 / f64::from(self.runs), seconds - self.mean);
        self.mean += weight * deviation;
        self.variance = (1.0 - weight) * (self.variance + weight * deviation * deviation);
        self.speed += weight * (speed - self.speed);
    }

    pub fn note(&mut self, seconds: f64, speed: f64) {
        self.add(seconds, speed, RECENT);
    }

    pub fn mean(&self) -> Option<f64> {
        (self.runs > 0).then_some(self.mean)
    }

    pub fn speed(&self) -> f64 {
        self.speed
    }

    /// Whether there are so few runs that one more may still change the mean much.
    pub fn has_few_runs(&self) -> bool {
        self.runs < RECENT
    }

    /// The estimate for a processor of this speed. With `None`, it is not scaled.
    fn at(&self, speed: Option<f64>, basis: Basis) -> Option<Estimate> {
        let (mean, scale) = (self.mean()?, speed.map_or(1.0, |speed| self.speed / speed));
        // The spread has a floor, since a few runs that agree do not prove that all will.
        let spread = self.variance.sqrt().max(mean / f64::from(2 * self.runs));
        Some(Estimate { mean: mean * scale, spread: spread * scale, runs: self.runs, basis })
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Task {
    all: RunTimes,
    /// The most recently used CPU type comes first.
    by_cpu: Vec<(Arc<str>, RunTimes)>,
    /// The sequence number of its latest run, for evicting the least recently used type.
    latest: u64,
    /// The unit of the latest efforts, and the run times against them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    by_size: Option<Box<(u64, SizeFit)>>,
    /// For each number of processes, the latest first, the run time for one of `width_unit`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    by_width: Vec<(u64, RunTimes)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    width_unit: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
struct General {
    all: RunTimes,
    runs: u64,
    /// For each CPU type, its speed and the number of comparisons behind it.
    speeds: BTreeMap<Arc<str>, (f64, u32)>,
}

#[derive(Default)]
pub struct Estimates {
    tasks: HashMap<Arc<str>, Task>,
    general: General,
    /// The task types whose records are out of date.
    unsaved: BTreeSet<Arc<str>>,
}

impl Estimates {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let mut estimates = Self { general: tx.setting(GENERAL)?, ..Self::default() };
        tx.committed().each(&Key::new(Table::Estimate), |key, task: Task| {
            estimates.tasks.insert(key.text()?.into(), task);
            Ok(())
        })?;
        Ok(estimates)
    }

    pub fn save(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        if !self.unsaved.is_empty() {
            tx.set(GENERAL, &self.general)?;
        }
        for name in std::mem::take(&mut self.unsaved) {
            let key = Key::new(Table::Estimate).name(&name);
            match self.tasks.get(&name) {
                Some(task) => tx.put(key, task)?,
                None => tx.delete(key),
            }
        }
        Ok(())
    }

    pub fn speed(&self, processor: &Processor) -> f64 {
        processor.stated_speed.or_else(|| Some(self.general.speeds.get(&processor.kind)?.0)).unwrap_or(1.0)
    }

    /// The mean speed of the processors that ran the latest jobs.
    pub fn usual_speed(&self) -> f64 {
        self.general.all.mean().map_or(1.0, |_| self.general.all.speed)
    }

    pub fn overall(&self, processor: &Processor) -> Option<Estimate> {
        self.general.all.at(Some(self.speed(processor)), Basis::Overall)
    }

    /// Estimates from the first of these that has runs: the batch, its task type on this CPU type, its task
    /// type on any, all jobs.
    pub fn expect(&self, batch: &RunTimes, task: &str, processor: &Processor) -> Option<Estimate> {
        let speed = Some(self.speed(processor));
        let of_task = || {
            let task = self.tasks.get(task)?;
            match task.by_cpu.iter().find(|(kind, _)| *kind == processor.kind) {
                Some((_, times)) => times.at(processor.stated_speed, Basis::Task),
                None => task.all.at(speed, Basis::Task),
            }
        };
        batch.at(speed, Basis::Batch).or_else(of_task).or_else(|| self.overall(processor))
    }

    pub fn expect_by_size(&self, task: &str, effort: Effort, processor: &Processor) -> Option<Estimate> {
        let (_, fit) = self.tasks.get(task)?.by_size.as_deref().filter(|(unit, _)| *unit == effort.unit)?;
        Estimate::by_size(fit, effort.amount, self.speed(processor), Basis::Task)
    }

    /// The run time with each number of processes that this task type has had.
    pub fn widths(&self, task: &str, effort: Option<Effort>, processor: &Processor) -> Vec<Width> {
        let (scale, unit) = Effort::scale(effort);
        let known = self.tasks.get(task).filter(|task| task.width_unit == unit);
        let width = |(processes, times): &(u64, RunTimes)| {
            let seconds = times.at(Some(self.speed(processor)), Basis::Task)?.mean * scale;
            seconds.is_finite().then_some(Width { processes: *processes, seconds })
        };
        known.into_iter().flat_map(|task| &task.by_width).filter_map(width).collect()
    }

    pub fn mean_of(&self, task: &str) -> Option<f64> {
        self.tasks.get(task)?.all.mean()
    }

    pub fn learn(
        &mut self,
        name: &Arc<str>,
        processor: &Processor,
        (effort, processes): (Option<Effort>, Option<u64>),
        seconds: f64,
    ) {
        let speed = self.speed(processor);
        self.general.all.add(seconds, speed, OVERALL);
        self.general.runs += 1;
        if self.tasks.len() >= limits::TASK_TYPES
            && !self.tasks.contains_key(name)
            && let Some(oldest) =
                self.tasks.iter().min_by_key(|(_, task)| task.latest).map(|(name, _)| name.clone())
        {
            self.tasks.remove(&oldest);
            self.unsaved.insert(oldest);
        }
        let task = self.tasks.entry(name.clone()).or_default();
        task.latest = self.general.runs;
        task.all.note(seconds, speed);
        let known = task.by_cpu.iter().position(|(kind, _)| *kind == processor.kind);
        let mut times =
            known.map_or_else(|| (processor.kind.clone(), RunTimes::default()), |at| task.by_cpu.remove(at));
        times.1.note(seconds, speed);
        task.by_cpu.insert(0, times);
        task.by_cpu.truncate(limits::CPU_TYPES);
        if let Some(Effort { amount, unit }) = effort {
            task.by_size.take_if(|earlier| earlier.0 != unit);
            task.by_size
                .get_or_insert_with(|| (unit, SizeFit::default()).into())
                .1
                .note(amount, seconds * speed);
        }
        if let Some(processes) = processes {
            let (scale, unit) = Effort::scale(effort);
            let is_comparable = std::mem::replace(&mut task.width_unit, unit) == unit;
            task.by_width.truncate(if is_comparable { WIDTHS } else { 0 });
            let known = task.by_width.iter().position(|(width, _)| *width == processes);
            let mut times = known.map(|at| task.by_width.remove(at).1).unwrap_or_default();
            times.note(seconds / scale, speed);
            task.by_width.insert(0, (processes, times));
        }
        self.unsaved.insert(name.clone());
    }

    /// Learns speeds from two runs of one batch. Runs of different batches would make a fast site
    /// look slow, since it is given the long jobs.
    pub fn compare(&mut self, runs: [(&Processor, f64); 2]) {
        let [(one, first), (other, second)] = runs;
        if one.kind == other.kind || first.min(second) < MIN_COMPARABLE_SECONDS {
            return;
        }
        let surprise = (second * self.speed(other) / (first * self.speed(one))).clamp(0.25, 4.0);
        for (processor, surprise) in [(one, surprise), (other, 1.0 / surprise)] {
            let speeds = &mut self.general.speeds;
            if processor.stated_speed.is_none()
                && (speeds.len() < SPEEDS || speeds.contains_key(&processor.kind))
            {
                let (speed, comparisons) = speeds.entry(processor.kind.clone()).or_insert((1.0, 0));
                *comparisons = (*comparisons + 1).min(RECENT);
                *speed = (*speed * surprise.powf(0.5 / f64::from(*comparisons))).clamp(0.01, 100.0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::memory::MemoryStore;
    use crate::store::{Now, Store};

    fn cpu(kind: &str) -> Processor {
        Processor { kind: kind.into(), stated_speed: None }
    }

    #[test]
    fn an_estimate_falls_back_to_the_task_type_and_then_to_all_runs() {
        let (mut estimates, mut batch) = (Estimates::default(), RunTimes::default());
        assert!(estimates.expect(&batch, "dock", &cpu("a")).is_none());
        for (task, kind, seconds) in [("dock", "a", 10.0), ("dock", "b", 30.0), ("blast", "a", 80.0)] {
            estimates.learn(&task.into(), &cpu(kind), (None, None), seconds);
        }
        let expect = |batch: &RunTimes, task, kind| estimates.expect(batch, task, &cpu(kind)).unwrap();
        let means = [("dock", "a"), ("dock", "b"), ("dock", "c"), ("other", "a")];
        assert_eq!(
            means.map(|(task, kind)| expect(&batch, task, kind).mean.round()),
            [10.0, 30.0, 20.0, 40.0]
        );
        assert_eq!(expect(&batch, "dock", "c").spread, 10.0);
        batch.note(3.0, 1.0);
        assert_eq!(expect(&batch, "dock", "a").mean, 3.0);
    }

    #[test]
    fn the_types_that_ran_last_are_kept_in_memory_and_in_the_store() {
        let (mut estimates, store) = (Estimates::default(), MemoryStore::default());
        for round in [0..limits::TASK_TYPES, limits::TASK_TYPES..limits::TASK_TYPES + 9] {
            let mut tx = Tx::new(&store, Now::default());
            round.for_each(|task| estimates.learn(&task.to_string().into(), &cpu("a"), (None, None), 1.0));
            (0..40).for_each(|kind| estimates.learn(&"0".into(), &cpu(&kind.to_string()), (None, None), 1.0));
            estimates.save(&mut tx).unwrap();
            store.commit(0, tx.into_changes()).unwrap();
        }
        let tasks = Estimates::load(&Tx::new(&store, Now::default())).unwrap().tasks;
        assert_eq!((tasks.len(), tasks["0"].by_cpu.len()), (limits::TASK_TYPES, limits::CPU_TYPES));
        assert_eq!(["9", "10"].map(|task| tasks.contains_key(task)), [false, true]);
    }

    #[test]
    fn speeds_are_learned_from_runs_of_one_batch() {
        let (mut estimates, mut random) = (Estimates::default(), fastrand::Rng::with_seed(1));
        for _ in 0..100 {
            estimates.compare([
                (&cpu("fast"), 10.0 + 5.0 * random.f64()),
                (&cpu("slow"), 30.0 + 15.0 * random.f64()),
            ]);
        }
        let ratio = estimates.speed(&cpu("fast")) / estimates.speed(&cpu("slow"));
        assert!((2.7..3.3).contains(&ratio), "{ratio}");
    }
}
