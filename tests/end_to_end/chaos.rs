//! Jobs run while the server, the takers and their spawners are killed, and their links cut, at random.
//!
//! `CHAOS=20000,150 cargo test --release --test end_to_end chaos -- --nocapture` sets the jobs and the kills.

use rustix::process::{Signal, kill_process};
use space_client::{Axis, JobInfo, JobSpec, Range};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use test_support::relay::Relay;
use test_support::world::{World, until};

const BATCHES: usize = 10;
const LEASE: [&str; 2] = ["--lease", "2s"];

#[test]
pub fn no_job_is_lost_and_none_gets_two_results() {
    let size = std::env::var("CHAOS").unwrap_or("1500,15".into());
    let [jobs, kills] = size.split(',').map(|number| number.parse().unwrap()).collect::<Vec<usize>>()[..]
    else {
        panic!("CHAOS=JOBS,KILLS")
    };
    let (mut world, mut random) = (World::without_server(), fastrand::Rng::with_seed(1));
    let often = [("SPACE_TEST_THRESHOLDS", "30000,100000"), ("SPACE_LOG", "debug")];
    let start_server =
        |world: &mut World| world.start_server_as(world.command("space-server").args(LEASE).envs(often));
    start_server(&mut world);
    let (relays, client, finished) =
        ([(); 3].map(|()| Relay::to(&world)), world.client(), Arc::new(AtomicUsize::new(0)));
    let start_taker = |world: &World, number: usize| {
        let (name, access) = (format!("t{number}"), &relays[number].access);
        world.spawn(
            world.command("job-taker").args(["--cpus", "4", "--name", &name, "--access", access]),
            "takers.log",
        )
    };
    let mut takers = [0, 1, 2].map(|number| Some(start_taker(&world, number)));
    // Each run has an output of its own, and every tenth one too large to travel with its result.
    // Two in three leave the same in a file.
    let code = format!(
        "{}; sleep 0.0$(({{}} % 10)); say() {{ echo $SPACE_JOB_ID $$; [ $(({{}} % 10)) != 0 ] || seq 9999; }}; say; [ $(({{}} % 3)) = 0 ] || say >out",
        world.note("runs", "$SPACE_JOB_ID")
    );
    let sweep = JobSpec::shell(code).sweep(Axis::range("", Range::new(1, (jobs / BATCHES) as i64, 1)));
    let (mut counts, mut heals) = (BTreeMap::<_, usize>::new(), [Instant::now(); 3]);
    // A scope would join this thread after a failure too, when it waits for a dead server.
    let owner = std::thread::spawn({
        let (client, finished) = (client.clone(), finished.clone());
        move || {
            let run = |_| {
                let results = client.results(client.submit([sweep.clone()]).unwrap().batch, 0);
                results
                    .map(|result| result.unwrap().job)
                    .inspect(|_| _ = finished.fetch_add(1, SeqCst))
                    .collect()
            };
            (0..BATCHES).map(run).collect()
        }
    });
    let mut wait_for = |jobs: usize, cut: Option<(usize, u64)>| {
        cut.into_iter()
            .for_each(|(number, millis)| heals[number] = Instant::now() + Duration::from_millis(millis));
        until("more jobs finish", || {
            relays
                .iter()
                .zip(heals)
                .for_each(|(relay, heals)| relay.cut.store(Instant::now() < heals, SeqCst));
            (finished.load(SeqCst) >= jobs || owner.is_finished()).then_some(())
        })
    };
    for kill in 1..=kills {
        let cut = (kill % 3 == 0).then(|| (random.usize(..3), random.u64(100..4000)));
        wait_for(kill * jobs / (kills + 2), cut);
        // Beside each other kill, since a spawner's death shows only in the moment after a job's end.
        let spawners = takers.iter().flatten().flat_map(|taker| taker.children()).collect::<Vec<_>>();
        let killed = random.choice(spawners).is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok());
        *counts.entry("kills of spawners").or_default() += usize::from(killed);
        wait_for(kill * jobs / (kills + 2) + jobs / (kills + 2) / 2, None);
        let victim = random.usize(..5);
        match takers.get_mut(victim) {
            Some(taker) => {
                drop(taker.take());
                *taker = Some(start_taker(&world, victim));
            }
            None => start_server(&mut world),
        }
        *counts.entry(if victim < 3 { "kills of takers" } else { "kills of the server" }).or_default() += 1;
        *counts.entry("cut links").or_default() += usize::from(cut.is_some());
    }
    wait_for(jobs, None);
    let seen: Vec<Vec<JobInfo>> = owner.join().unwrap();
    start_server(&mut world);
    for (batch, seen) in (1..).zip(&seen) {
        assert!(
            client.results(batch, 0).map(|result| result.unwrap().job).eq(seen.iter().cloned()),
            "batch {batch} has changed"
        );
    }
    let all: Vec<&JobInfo> = seen.iter().flatten().collect();
    let mut runs = BTreeMap::<_, u32>::new();
    world.words("runs", jobs).into_iter().for_each(|id| *runs.entry(id).or_default() += 1);
    assert_eq!(
        (
            all.len(),
            all.iter().map(|job| &job.id).collect::<BTreeSet<_>>().len(),
            client.info().unwrap().jobs
        ),
        (jobs, jobs, jobs as u64)
    );
    for job in all {
        let stdout = String::from_utf8(client.bytes(job.stdout.as_ref()).unwrap()).unwrap();
        assert!(
            job.succeeded() && stdout.starts_with(&format!("{} ", job.id)) && runs[&job.id] <= job.attempts,
            "{job:?}"
        );
        assert_eq!(stdout.lines().count(), if job.index % 10 == 0 { 10_000 } else { 1 });
        let files: Vec<_> =
            job.files.iter().map(|(name, file)| (&**name, client.bytes(Some(file)).unwrap())).collect();
        assert!(
            files == Vec::from_iter((job.index % 3 != 0).then(|| ("out", stdout.into_bytes()))),
            "{job:?}"
        );
    }
    assert!(
        counts["kills of spawners"] > kills / 2 && world.read("takers.log").contains("was killed"),
        "{counts:?}"
    );
    world.check();
    for event in ["merged the journal", "trimmed the journal", "reopened sled"]
        .into_iter()
        .filter(|_| world.store.is_none())
    {
        counts.insert(event, world.read("server.log").matches(event).count());
        assert!(counts[event] >= 5, "{counts:?}");
    }
    println!(
        "{jobs} jobs, {counts:?}; {} ran more than once, and none over {} times",
        runs.values().filter(|runs| **runs > 1).count(),
        runs.values().max().unwrap()
    );
}
