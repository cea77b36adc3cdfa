//! Tests the scheduling rules on virtual sites. Times are in seconds here.

use super::grid::Grid;
use super::site::VirtualSite;
use crate::caller::Caller;
use crate::state_machine::{Control, ControlJobs, ExplainWaiting, GetStatus, GetUsageReport};
use space_model::id::Id;
use space_model::spec::{Axis, Goal, JobSpec, Offer, Queue, Range};
use space_model::wire::{BatchStatus, Quota, Quotas, Rerun, Role, SiteUsage, WaitingGroup};
use space_model::workflow::{Step, When, Workflow};
use std::time::Duration;

fn site(name: &str, cpus: u64, speed: f64, change: impl FnOnce(&mut Offer)) -> VirtualSite {
    let mut offer = Offer::default();
    (offer.resources.cpus, offer.cpu_type) = (cpus, name.into());
    change(&mut offer);
    VirtualSite::new(name, offer, speed, false)
}

fn plain(cpus: u64) -> VirtualSite {
    site("plain", cpus, 1.0, |_| {})
}

/// A core-second costs `price`.
fn priced(name: &str, cpus: u64, price: f64) -> VirtualSite {
    site(name, cpus, 1.0, |offer| offer.price = price * 3600.0)
}

fn grid(sites: impl IntoIterator<Item = VirtualSite>) -> Grid {
    let mut grid = Grid::new(1).unwrap();
    sites.into_iter().for_each(|site| _ = grid.add_site(site).unwrap());
    grid
}

fn job(seconds: u64) -> JobSpec {
    JobSpec::program(format!("takes-{seconds}")).arg((seconds * 1000).to_string())
}

fn limited(seconds: u64) -> JobSpec {
    job(seconds).time(Duration::from_secs(seconds))
}

fn by(seconds: u64, job: JobSpec) -> JobSpec {
    job.deadline(Duration::from_secs(seconds))
}

impl Grid {
    fn add(&mut self, user: &str, count: u64, job: JobSpec) -> u64 {
        let range: Range = format!("1-{count}").parse().unwrap();
        self.submit(user, 0, vec![job.sweep(Axis::range("n", range))]).unwrap().batch
    }

    fn pass(&mut self, seconds: u64) {
        self.advance(self.now + seconds * 1000).unwrap();
    }

    fn status(&mut self, batch: u64) -> BatchStatus {
        self.ask("admin", GetStatus(Id::Batch(batch))).unwrap()
    }

    fn why(&mut self, batch: u64) -> WaitingGroup {
        self.ask("admin", ExplainWaiting(Id::Batch(batch))).unwrap().groups.remove(0)
    }

    fn usage(&mut self) -> Vec<SiteUsage> {
        self.ask("admin", GetUsageReport).unwrap().usage
    }

    fn of(&self, batch: u64) -> impl Iterator<Item = &super::Run> {
        self.runs.iter().filter(move |run| run.batch == batch)
    }

    /// The first start and the last end.
    fn span(&self, batch: u64) -> (u64, u64) {
        (
            self.of(batch).map(|run| run.start).min().unwrap() / 1000,
            self.of(batch).map(|run| run.end).max().unwrap() / 1000,
        )
    }

    /// The runs at each site.
    fn shares(&self, batch: u64) -> Vec<usize> {
        (0..self.sites.len()).map(|site| self.of(batch).filter(|run| run.site == site).count()).collect()
    }

    /// Runs enough of these jobs for the space to learn their run time.
    fn teach(&mut self, user: &str, job: JobSpec) {
        self.add(user, 64, job);
        self.finish().unwrap();
    }
}

#[track_caller]
fn assert_near(value: f64, wanted: f64) {
    assert!((value / wanted - 1.0).abs() < 0.03, "{value} is not near {wanted}");
}

#[test]
fn estimates_outlive_a_restart_and_give_a_finish_and_a_start() {
    let mut grid = grid([plain(4)]);
    let unknown = grid.add("ann", 8, job(100));
    assert_eq!(grid.status(unknown).finish_seconds, None);
    grid.finish().unwrap();
    grid.restart().unwrap();
    let [first, second] = [40, 4].map(|count| grid.add("ann", count, job(100)));
    grid.pass(30);
    let status = grid.status(first);
    assert_near(status.finish_seconds.unwrap(), 970.0);
    assert!(status.finish_spread_seconds.unwrap() > 0.0);
    assert_near(grid.why(second).start_seconds.unwrap(), 970.0);
    assert_near(grid.status(second).finish_seconds.unwrap(), 1070.0);
    let other = grid.add("bob", 400, job(100));
    assert_near(grid.status(first).finish_seconds.unwrap(), 1870.0);
    assert_near(grid.why(other).start_seconds.unwrap(), 70.0);
}

#[test]
fn ten_jobs_do_not_wait_behind_a_million() {
    let mut grid = grid([plain(4)]);
    grid.submit("ann", 1000, vec![job(60).sweep(Axis::range("n", "1-1000000".parse::<Range>().unwrap()))])
        .unwrap();
    grid.pass(3590);
    let ten = grid.add("bob", 10, job(60));
    grid.pass(600);
    assert_eq!(grid.span(ten), (3600, 3780));
}

#[test]
fn much_use_in_the_past_slows_a_user_and_does_not_shut_them_out() {
    let mut grid = grid([plain(4)]);
    grid.teach("bob", job(10_000));
    grid.restart().unwrap();
    let (began, _, ten) =
        (grid.now / 1000, grid.add("ann", 1_000_000, job(60)), grid.add("bob", 10, job(60)));
    grid.pass(3000);
    assert_eq!(grid.of(ten).count(), 10);
    assert!(grid.span(ten).1 > began + 2000, "{:?}", grid.span(ten));
}

#[test]
fn weights_divide_the_core_time_however_long_the_jobs_are() {
    for (cpus, seconds) in [(1, 10), (2, 10), (64, 100)] {
        let mut grid = grid([plain(cpus)]);
        let users = [("ann".into(), Quota { weight: Some(3), ..Quota::default() })].into();
        grid.machine.set_quotas(Quotas { users }.into());
        let [ann, bob] =
            [("ann", 10), ("bob", seconds)].map(|(user, seconds)| grid.add(user, 1_000_000, job(seconds)));
        grid.pass(if cpus > 2 { 3000 } else { 10_000 });
        let ratio = (10 * grid.of(ann).count()) as f64 / (seconds as usize * grid.of(bob).count()) as f64;
        assert!((2.8..3.3).contains(&ratio), "{ratio} on {cpus} cores");
    }
}

#[test]
fn one_users_jobs_go_by_priority_and_then_age() {
    let mut grid = grid([]);
    for (priority, cpus) in [(0, 1), (0, 2), (5, 2), (0, 1)] {
        grid.submit("ann", priority, vec![job(10).cpus(cpus)]).unwrap();
    }
    grid.add_site(plain(2)).unwrap();
    grid.finish().unwrap();
    assert_eq!([1, 2, 3, 4].map(|batch| grid.span(batch).0), [10, 20, 0, 30]);
}

#[test]
fn small_jobs_fill_in_around_a_reservation_without_delaying_it() {
    let mut grid = grid([plain(4)]);
    grid.add("ann", 1, limited(100));
    let [wide, long, short] = [(1, limited(50).cpus(4)), (3, limited(500)), (1000, limited(30))]
        .map(|(count, job)| grid.add("ann", count, job));
    assert!(grid.why(wide).reason.contains("plain keeps room"));
    assert_near(grid.why(wide).start_seconds.unwrap(), 100.0);
    grid.pass(700);
    assert_eq!((grid.span(wide).0, grid.span(long).0), (100, 150));
    assert_eq!(grid.of(short).filter(|run| run.end <= 100_000).count(), 9);
}

#[test]
fn only_one_taker_keeps_room_for_one_job() {
    let mut grid = grid(["a", "b", "c"].map(|name| site(name, 2, 1.0, |_| {})));
    (0..3).for_each(|_| _ = grid.submit("ann", 0, vec![limited(100), limited(10)]).unwrap());
    let (wide, narrow) = (grid.add("ann", 1, job(1).cpus(2)), grid.add("ann", 9, limited(200)));
    grid.finish().unwrap();
    assert_eq!((grid.span(wide).0, grid.of(narrow).filter(|run| run.start == 10_000).count()), (100, 2));
}

#[test]
fn a_wide_job_starts_however_wrong_the_estimates_are() {
    for seed in 0..20 {
        let (mut grid, mut random) =
            (grid([plain(8), site("other", 6, 1.0, |_| {})]), fastrand::Rng::with_seed(seed));
        let mut stream = |grid: &mut Grid, user| {
            let jobs =
                (0..200).map(|_| JobSpec::program("x").arg((1000 << random.u32(0..8)).to_string())).collect();
            grid.submit(user, 0, jobs).unwrap();
        };
        stream(&mut grid, "ann");
        grid.pass(60);
        let wide = grid.add("bob", 1, job(5).cpus(8));
        ["ann", "bob", "cat"].into_iter().for_each(|user| stream(&mut grid, user));
        grid.finish().unwrap();
        // The wide job's turn comes at the next start. After that, one running job and one backfilled job can
        // outlast their estimates.
        assert!(grid.span(wide).0 <= 60 + 3 * 128, "{:?} with seed {seed}", grid.span(wide));
        assert_eq!(grid.runs.len(), 801);
    }
}

fn queueing(name: &str, cpus: u64) -> VirtualSite {
    let mut offer = Offer::default();
    offer.resources.cpus = cpus;
    VirtualSite::new(name, offer, 1.0, true)
}

#[test]
fn a_job_goes_to_the_site_that_starts_it_first() {
    let mut grid = grid([queueing("a", 1), queueing("b", 1)]);
    let batches = [300, 100, 50, 500, 7].map(|seconds| grid.add("ann", 1, job(seconds)));
    grid.finish().unwrap();
    assert_eq!(batches.map(|batch| grid.span(batch).0), [0, 0, 100, 150, 300]);
}

#[test]
fn a_long_queue_gets_only_what_a_busy_taker_cannot_start_sooner() {
    let mut grid = grid([plain(1), queueing("far", 1)]);
    let mut blocker = job(1000);
    blocker.requires.sites = vec!["far".into()];
    grid.add("bob", 1, blocker);
    let few = grid.add("ann", 5, limited(100));
    grid.pass(500);
    let many = grid.add("ann", 20, limited(100));
    grid.finish().unwrap();
    assert_eq!((grid.shares(few), grid.span(many).1), (vec![5, 0], 1800));
}

#[test]
fn a_site_that_tells_nothing_still_gets_work() {
    let mut queue = Queue::default();
    (queue.jobs, queue.waiting, queue.patience_seconds) = (2, 1, 1e6);
    let mut grid = grid([queueing("tells", 1), site("silent", 1, 1.0, |offer| offer.queue = Some(queue))]);
    let batch = grid.add("ann", 3, job(100));
    grid.finish().unwrap();
    assert!(grid.shares(batch).iter().all(|runs| *runs > 0));
}

#[test]
fn long_jobs_lean_to_fast_sites_and_short_ones_to_slow_sites() {
    for states_speed in [true, false] {
        let mut grid =
            grid([("slow", 1.0), ("fast", 3.0)].map(|(name, speed)| {
                site(name, 1, speed, |offer| offer.speed = states_speed.then_some(speed))
            }));
        [900, 30].into_iter().for_each(|seconds| grid.teach("ann", job(seconds)));
        for (seconds, shares) in [(900, [0, 1]), (900, [0, 1]), (30, [1, 0]), (30, [1, 0])] {
            let batch = grid.add("ann", 1, job(seconds));
            grid.finish().unwrap();
            assert_eq!(grid.shares(batch), shares, "{seconds}");
        }
        let [long, short] = [(6, 900), (60, 30)].map(|(count, seconds)| grid.add("ann", count, job(seconds)));
        grid.finish().unwrap();
        // The slow site takes one long job before the short ones arrive, and then skips the waiting long ones.
        assert_eq!(grid.shares(long), [1, 5]);
        assert!(grid.span(short).0 * 1000 < grid.of(long).map(|run| run.start).max().unwrap());
    }
}

fn market() -> Grid {
    grid([priced("dear", 8, 10.0), priced("middle", 4, 2.0), priced("cheap", 2, 1.0)])
}

#[test]
fn a_deadline_gets_the_cheapest_sites_that_meet_it() {
    for knows_the_task in [true, false] {
        for (deadline, used) in [(7000, [false, false, true]), (2500, [false, true, true]), (1100, [true; 3])]
        {
            let mut grid = market();
            knows_the_task.then(|| grid.teach("ann", job(100)));
            let (began, batch) = (grid.now / 1000, grid.add("ann", 100, by(deadline, job(100))));
            assert_eq!(grid.status(batch).out_of_reach, None);
            grid.finish().unwrap();
            assert!(grid.span(batch).1 <= began + deadline, "{:?} for {deadline}", grid.span(batch));
            assert!(
                grid.shares(batch).iter().map(|runs| *runs > 0).eq(used),
                "{:?} for {deadline}",
                grid.shares(batch)
            );
        }
    }
}

#[test]
fn a_goal_that_is_out_of_reach_is_told_at_once_or_as_soon_as_it_shows() {
    let mut grid = market();
    let late = grid.add("ann", 100, by(500, job(100)));
    assert_eq!(grid.status(late).out_of_reach, None);
    grid.pass(102);
    assert!(grid.status(late).out_of_reach.unwrap().contains("the deadline is in 6m3"));
    grid.finish().unwrap();
    assert_eq!((grid.status(late).succeeded, grid.status(late).out_of_reach), (100, None));
    let told = grid.submit("ann", 0, vec![job(100).budget(150.0); 2]).unwrap().out_of_reach;
    assert_eq!(told.unwrap(), "the jobs cost at least 200, and the budget is 150");
}

#[test]
fn no_work_starts_beyond_the_budget_even_across_a_restart() {
    for job in [limited(100), job(100)] {
        let mut grid = grid([priced("only", 8, 1.0)]);
        let batch = grid.add("ann", 50, job.budget(1050.0));
        grid.pass(150);
        grid.restart().unwrap();
        grid.pass(2000);
        let status = grid.status(batch);
        assert_eq!((status.done, status.cost, status.new), (10, 1000.0, 40));
        assert!(status.blocked.unwrap().contains("50 is left of their budget"));
        let mut goal = Goal::default();
        goal.budget = Some(6000.0);
        let raise = || ControlJobs(Id::Batch(batch), Control::SetGoal(goal.clone()));
        assert!(grid.ask("bob", raise()).is_err() && grid.ask("ann", raise()).is_ok());
        grid.finish().unwrap();
        grid.restart().unwrap();
        let usage = &grid.usage()[0];
        assert_eq!((&*usage.user, &*usage.site, usage.attempts, usage.cost), ("ann", "only", 50, 5000.0));
        assert_near(usage.core_hours, 5000.0 / 3600.0);
    }
}

#[test]
fn a_cancelled_attempt_is_paid_for() {
    let mut grid = grid([priced("only", 2, 1.0)]);
    let batch = grid.add("ann", 1, job(100).cpus(2));
    grid.pass(30);
    grid.ask("ann", ControlJobs(Id::Batch(batch), Control::Cancel)).unwrap();
    grid.finish().unwrap();
    assert_eq!(grid.status(batch).cost, 60.0);
}

#[test]
fn failure_rates_choose_retries_with_time_to_spare_and_replicas_without() {
    let flaky = |name| {
        let mut site = site(name, 4, 1.0, |_| {});
        site.fails_each = 5;
        site
    };
    let mut grid = grid(["a", "b", "c"].map(flaky));
    let plain = grid.add("ann", 120, job(100));
    grid.finish().unwrap();
    // The last failures are held back briefly, until their takers' next results.
    grid.pass(2);
    assert_eq!(grid.status(plain).failed, 24);
    let relaxed = grid.add("ann", 24, by(3000, job(100)));
    grid.pass(1000);
    assert!(grid.status(relaxed).succeeded == 24 && grid.of(relaxed).count() < 34);
    let urgent = grid.add("ann", 3, by(130, job(100)));
    assert_eq!(grid.status(urgent).out_of_reach, None);
    grid.pass(130);
    assert!(grid.status(urgent).succeeded == 3 && grid.of(urgent).count() >= 6);
}

#[test]
fn a_batch_that_fails_everywhere_does_not_make_its_site_look_dear() {
    let mut grid = grid([priced("cheap", 4, 1.0)]);
    grid.sites[0].fails_each = 1;
    grid.teach("ann", job(1));
    grid.sites[0].fails_each = 0;
    grid.add_site(priced("dear", 4, 1.5)).unwrap();
    let batch = grid.add("ann", 8, limited(10).budget(1000.0));
    grid.finish().unwrap();
    assert_eq!(grid.shares(batch), [8, 0]);
}

#[test]
fn a_plan_passes_over_a_site_that_the_budget_bars() {
    let fast = site("fast", 1, 4.0, |offer| (offer.price, offer.speed) = (7200.0, Some(4.0)));
    let mut grid = grid([fast, priced("slow", 1, 1.0)]);
    let batch = grid.add("ann", 1, limited(10).budget(15.0));
    grid.finish().unwrap();
    assert_eq!(grid.shares(batch), [0, 1]);
}

#[test]
fn a_job_that_needs_a_dear_site_does_not_open_it_to_its_batch() {
    let mut grid = market();
    let mut jobs = vec![limited(10).budget(1e6); 20];
    jobs[19].requires.cpus = Some(8.into());
    let batch = grid.submit("ann", 0, jobs).unwrap().batch;
    grid.finish().unwrap();
    assert_eq!(grid.shares(batch), [1, 0, 19]);
}

#[test]
fn without_a_time_limit_one_job_shows_what_the_others_cost() {
    let mut grid = market();
    let batch = grid.add("ann", 4, job(100).budget(1e6));
    assert!(grid.why(batch).reason.contains("one job runs first"));
    grid.finish().unwrap();
    assert_eq!(grid.span(batch), (0, 300));
}

#[test]
fn a_plan_allows_the_pilots_of_the_site_that_it_has_chosen() {
    ["sites", "sites for ann"].into_iter().for_each(plan_with_a_pilot_of);
}

fn plan_with_a_pilot_of(user: &str) {
    let mut queue = Queue::default();
    (queue.jobs, queue.waiting, queue.pilot_seconds, queue.cpus) = (1, 1, Some(1e6), 8);
    let mut pilot = site("slow", 1, 0.5, |offer| (offer.price, offer.site) = (1.0, Some("head".into())));
    pilot.caller = Some(Caller::new(user.into(), Role::Taker, false));
    let head = site("head", 8, 1.0, |offer| (offer.price, offer.queue) = (1.0, Some(queue)));
    let mut grid = grid([head, pilot, priced("dear", 1, 1.0)]);
    grid.teach("ann", job(10));
    let batch = grid.add("ann", 2, limited(10).budget(100.0));
    grid.finish().unwrap();
    assert_eq!(grid.shares(batch), [0, 2, 0]);
}

/// The steps in the order in which one core starts them.
fn started(grid: &mut Grid, steps: Vec<Step>) -> String {
    let stages = steps.into_iter().fold(Workflow::new(), Workflow::step).compile().unwrap();
    let (nodes, jobs): (Vec<_>, Vec<_>) = stages.into_iter().map(|stage| (stage.node, stage.jobs)).unzip();
    grid.submit_steps("ann", 0, jobs.concat(), nodes.clone()).unwrap();
    grid.finish().unwrap();
    grid.runs.drain(..).map(|run| nodes[run.index as usize - 1].name.clone()).collect::<Vec<_>>().join(" ")
}

#[test]
fn ready_steps_go_by_their_longest_path_as_declared_or_learned() {
    let steps = |declared: bool| {
        let step = |name: &str, seconds, job: JobSpec| {
            declared
                .then(|| Duration::from_secs(seconds))
                .into_iter()
                .fold(Step::new(name, job), Step::estimate)
        };
        let behind = step("tail", 5, job(5)).after("head", When::Success);
        // The last step has a time limit, which puts it in another ready queue.
        vec![
            step("small", 3, job(3)),
            step("head", 1, job(1)),
            behind,
            step("large", 9, job(9).time(Duration::from_secs(1000))),
        ]
    };
    assert_eq!(started(&mut grid([plain(1)]), steps(true)), "large head tail small");
    let learning = &mut grid([plain(1)]);
    assert_eq!(started(learning, steps(false)), "large head small tail");
    assert_eq!(started(learning, steps(false)), "large head tail small");
}

#[test]
fn a_failure_skips_a_long_chain_in_slices_and_a_retry_brings_it_back() {
    let link = |n: u32| {
        (n > 0)
            .then(|| format!("s{}", n - 1))
            .iter()
            .fold(Step::new(format!("s{n}"), job(1)), |step, parent| step.after(parent, When::Success))
    };
    let stages = (0..3000).map(link).fold(Workflow::new(), Workflow::step).compile().unwrap();
    let (nodes, jobs): (Vec<_>, Vec<_>) = stages.into_iter().map(|stage| (stage.node, stage.jobs)).unzip();
    let mut grid = grid([]);
    grid.submit_steps("ann", 0, jobs.concat(), nodes).unwrap();
    grid.ask("ann", ControlJobs(Id::Job(1, 1), Control::Cancel)).unwrap();
    grid.restart().unwrap();
    assert!(grid.status(1).waiting > 0);
    grid.pass(1);
    assert_eq!(grid.status(1).skipped, 2999);
    let rerun = Rerun { cancelled: true, ..Rerun::default() };
    grid.ask("ann", ControlJobs(Id::Batch(1), Control::Rerun(Box::new(rerun)))).unwrap();
    grid.restart().unwrap();
    assert_eq!((grid.status(1).new, grid.status(1).waiting), (1, 2999));
}
