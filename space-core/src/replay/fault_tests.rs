//! Injects faults of five kinds into virtual sites, and checks what the server puts them down to.
//!
//! `SEEDS=0..500 cargo test --release -p space-core fault_tests -- --nocapture` prints the figures for other seeds.

use super::grid::Grid;
use super::site::VirtualSite;
use crate::state_machine::{GetStatus, ListIncidents};
use fastrand::Rng;
use space_model::id::Id;
use space_model::job::{Content, JobResult};
use space_model::spec::{Axis, JobSpec, Offer, Range};
use space_model::wire::{Assignment, IncidentCause};
use std::collections::BTreeMap;
use std::rc::Rc;

const KINDS: [IncidentCause; 5] = [
    IncidentCause::Node,
    IncidentCause::Site,
    IncidentCause::Input,
    IncidentCause::Program,
    IncidentCause::Outage,
];
/// What a failing job says: nothing, something of its own, or something that names trouble outside it.
const ERRORS: [&str; 4] =
    ["", "ValueError: bad record 17", "db:5432: Connection refused", "out.h5: Stale file handle"];

/// Times are in milliseconds.
#[derive(Debug, Clone)]
struct Fault {
    kind: IncidentCause,
    error: &'static str,
    during: std::ops::Range<u64>,
    /// The share of its run time after which a job fails.
    after: f64,
    /// For a bad input, the indexes of the jobs that have it.
    indexes: Vec<u64>,
}

impl Fault {
    fn is_at(&self, node: &str) -> bool {
        self.kind == IncidentCause::Node && node == "s0-n0"
            || self.kind == IncidentCause::Site && node.starts_with("s0-")
    }

    fn strikes(&self, node: &str, job: &Assignment, now: u64) -> bool {
        let is_first = job.id.starts_with("1.");
        match self.kind {
            IncidentCause::Input => is_first && self.indexes.contains(&job.index),
            IncidentCause::Program => is_first,
            IncidentCause::Outage => job.owner == "ann" && self.during.contains(&now),
            _ => job.owner == "ann" && self.during.contains(&now) && self.is_at(node),
        }
    }
}

fn failure(said: &'static str) -> JobResult {
    let mut result = JobResult::exited(1);
    result.stderr = Some(Content::inline(said));
    result
}

#[derive(Default, Debug)]
struct Tally {
    runs: u64,
    right: u64,
    healthy: u64,
    healthy_set_aside: u64,
    /// Of the jobs that only met a fault which was not theirs.
    jobs: u64,
    failed: u64,
}

fn run(seed: u64, tally: &mut Tally) {
    let random = &mut Rng::with_seed(seed);
    let (kind, length) = (KINDS[seed as usize % 5], (2000.0 * 60f64.powf(random.f64())) as u64);
    let shapes: Vec<_> = (0..random.usize(2..=3)).map(|_| (random.u64(2..=5), random.u64(1..=3))).collect();
    let slots: u64 = shapes.iter().map(|(nodes, cpus)| nodes * cpus).sum();
    let (jobs, batches) = (6 * slots, random.u64(1..=2));
    let begins =
        if kind != IncidentCause::Outage && random.bool() { 0 } else { length * 2 + random.u64(..length) };
    let (stretch, count) = (random.u64(2..jobs - 8), random.usize(2..8));
    let fault = Fault {
        kind,
        // An error of a job's own shows an outage only if it hits different programs.
        error: ERRORS[random.usize(if kind == IncidentCause::Outage { 3 - batches as usize } else { 0 }..4)],
        during: begins..if kind == IncidentCause::Outage { begins + 2 * length + 5000 } else { u64::MAX },
        after: [0.001, 0.001, 0.3][random.usize(..3)],
        indexes: if random.bool() {
            (stretch..).take(count).collect()
        } else {
            (0..count).map(|_| random.u64(1..=jobs)).collect()
        },
    };
    // Beside the fault, some runs have jobs that fail now and then, or another user whose jobs all fail.
    let (flaky, is_bob_broken) = ([0.0, 0.0, 0.01][random.usize(..3)], random.u8(..3) == 0);
    let mut grid = Grid::with_leases(seed);
    for (site, (nodes, cpus)) in shapes.into_iter().enumerate() {
        for node in (0..nodes).map(|node| format!("s{site}-n{node}")) {
            let mut offer = Offer::default();
            (offer.resources.cpus, offer.host, offer.site) = (cpus, node.clone(), Some(format!("s{site}")));
            let (mut taker, fault, own) =
                (VirtualSite::new(&node, offer, 1.0, false), fault.clone(), random.u64(..));
            taker.script = Some(Rc::new(move |job, now| {
                let random = &mut Rng::with_seed(own ^ now ^ job.index << 40);
                let run = (length as f64 * (0.5 + random.f64())) as u64;
                let early = 5 + (run as f64 * fault.after) as u64;
                match () {
                    _ if fault.strikes(&node, job, now + early) => (early, failure(fault.error)),
                    _ if job.owner == "bob" && is_bob_broken => {
                        (10, failure("ImportError: no module named x"))
                    }
                    _ if random.f64() < flaky => (run / 2, failure("did not converge")),
                    _ => (run, JobResult::exited(0)),
                }
            }));
            grid.add_site(taker).unwrap();
        }
    }
    let sweep = |program: &str, jobs| {
        vec![JobSpec::program(program).sweep(Axis::range("n", Range::new(1, jobs as i64, 1)))]
    };
    for batch in 0..batches {
        let jobs = crate::jobs::PreparedPage::pack(
            Default::default(),
            sweep(&format!("p{batch}"), jobs),
            Vec::new(),
        )
        .unwrap();
        // Two batches run side by side.
        let max_running = (batches > 1).then_some(slots.div_ceil(2));
        grid.ask("ann", crate::jobs::Upload { pages: jobs, last: true, max_running, ..Default::default() })
            .unwrap();
    }
    grid.submit("bob", 0, sweep("q", slots)).unwrap();
    let status = |grid: &mut Grid, batch| grid.ask("admin", GetStatus(Id::Batch(batch))).unwrap();
    while !(1..=batches + 1).all(|batch| status(&mut grid, batch).is_done()) {
        assert!(grid.now < 8_000_000, "seed {seed} never ends: {fault:?}");
        grid.advance(grid.now + length).unwrap();
    }

    let mut incidents = grid.ask("ann", ListIncidents).unwrap().incidents;
    assert!(incidents.iter().all(|incident| incident.user == "ann"));
    incidents.retain(|incident| incident.error.as_deref() != Some("did not converge"));
    let main = incidents.iter().max_by_key(|incident| incident.count);
    let is_right = main.is_some_and(|main| {
        main.cause == kind && (kind > IncidentCause::Site || ["s0-n0", "s0"][kind as usize] == main.subject)
    });
    let healthy = grid.machine.takers().iter().filter(|taker| !fault.is_at(&taker.name));
    let (healthy, set_aside) =
        (healthy.clone().count(), healthy.filter(|taker| !taker.aside.is_empty()).count());
    let failed: u64 = (1..=batches).map(|batch| status(&mut grid, batch).failed).sum();
    let is_blameless = flaky == 0.0 && !matches!(kind, IncidentCause::Input | IncidentCause::Program);
    if !is_right || set_aside > 0 || is_blameless && failed > 0 {
        let found: Vec<_> =
            incidents.iter().map(|incident| (incident.cause, &incident.subject, incident.count)).collect();
        println!(
            "seed {seed}: {fault:?} in jobs of {length} ms gave {found:?}, {set_aside} set aside, {failed} failed"
        );
    }
    (tally.runs, tally.right) = (tally.runs + 1, tally.right + u64::from(is_right));
    (tally.healthy, tally.healthy_set_aside) =
        (tally.healthy + healthy as u64, tally.healthy_set_aside + set_aside as u64);
    if is_blameless {
        (tally.jobs, tally.failed) = (tally.jobs + jobs * batches, tally.failed + failed);
    }
}

#[test]
fn faults_get_the_right_cause_and_healthy_takers_stay() {
    let mut tallies = BTreeMap::<_, Tally>::new();
    for seed in crate::simulation::seeds(0..200) {
        run(seed, tallies.entry(KINDS[seed as usize % 5]).or_default());
    }
    tallies.iter().for_each(|(kind, tally)| println!("{kind:?}: {tally:?}"));
    let sum = |of: fn(&Tally) -> u64| tallies.values().map(of).sum::<u64>() as f64;
    assert!(sum(|tally| tally.right) >= 0.95 * sum(|tally| tally.runs));
    assert!(sum(|tally| tally.healthy_set_aside) <= 0.01 * sum(|tally| tally.healthy));
}
