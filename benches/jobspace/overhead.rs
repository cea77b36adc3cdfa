//! The cost of a job with nothing spawned, beside beanstalkd.

use crate::drivers::{Connection, Http, block_on, distinct, finish_jobs};
use crate::peers::Beanstalkd;
use crate::{Samples, Size, verdict};
use futures_util::future::join_all;
use test_support::world::{Process, World};

/// Commands in flight on one connection to beanstalkd, and such connections.
const PIPELINE: u64 = 500;
const PIPELINES: u64 = 2;
const CONNECTIONS: u64 = 64;

/// Times `work` on each of some connections to a new beanstalkd.
fn time_beanstalkd(
    samples: &mut Samples,
    syncs: bool,
    connections: u64,
    work: impl AsyncFn(&mut Connection, u64),
) {
    let Some(server) = Beanstalkd::start(syncs) else { return };
    let on_each = async |number| work(&mut Connection::to(server.address).await, number).await;
    samples.time(|| block_on(join_all((0..connections).map(on_each))));
}

/// Prints a peer's rate, and ours over it.
fn compare(ours: (&Samples, u64), what: &str, (theirs, count): (&Samples, u64), target: f64) {
    if !theirs.0.is_empty() {
        println!("  {what}: {}", theirs.rates(count));
        verdict(
            &format!("times {what}"),
            (ours.1 as f64 / ours.0.median()) / (count as f64 / theirs.median()),
            target..,
        );
    }
}

pub fn batches(size: Size) {
    let (jobs, synced_jobs) = size.of((210_000, 3000), (1000, 1000));
    let [mut ours, mut in_memory, mut syncing] = Default::default();
    let lives = |jobs: u64| {
        async move |connection: &mut Connection, number: u64| {
            for first in (number * PIPELINE..jobs).step_by((PIPELINES * PIPELINE) as usize) {
                connection.put(first..first + PIPELINE).await;
                connection.reserve_and_delete(PIPELINE as usize).await;
            }
        }
    };
    for _ in 0..size.of(5, 1) {
        let world = World::new();
        let (client, batch) = (world.client(), jobs / 30 + 1);
        Samples::time(&mut ours, || {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    (0..jobs).step_by(batch as usize).for_each(|first| {
                        drop(client.submit((first..jobs.min(first + batch)).map(distinct)).unwrap())
                    })
                });
                finish_jobs(&world, jobs);
            })
        });
        assert_eq!(client.batches().map(|batch| batch.unwrap().succeeded).sum::<u64>(), jobs);
        drop(world);
        time_beanstalkd(&mut in_memory, false, PIPELINES, lives(jobs));
        time_beanstalkd(&mut syncing, true, PIPELINES, lives(synced_jobs));
    }
    println!("  {jobs} jobs submitted, taken and completed: {}", ours.rates(jobs));
    compare((&ours, jobs), "beanstalkd in memory", (&in_memory, jobs), 4.0);
    compare((&ours, jobs), "beanstalkd syncing", (&syncing, synced_jobs), 20.0);
}

pub fn tuples(size: Size) {
    let (each, synced_each) = size.of((250, 60), (2, 2));
    let (mut ours, mut syncing) = (Samples::default(), Samples::default());
    let tuple = |number| {
        let jsdl = space_model::jsdl::write(&distinct(number));
        format!("<Job xmlns='{}'><Status>NEW</Status><JSDL>{jsdl}</JSDL></Job>", space_model::job::NAMESPACE)
    };
    let tuples: Vec<String> = (0..each * CONNECTIONS).map(tuple).collect();
    for _ in 0..size.of(5, 1) {
        let world = World::new();
        let token = world.access().token;
        let lives = async |tuples: &[String]| {
            let mut http = Http::to(world.address, &token).await;
            for tuple in tuples {
                assert_eq!(
                    [
                        http.post("write", tuple).await,
                        http.post("take", "<Job><Status>NEW</Status></Job>").await
                    ],
                    [201, 200]
                );
                assert_eq!(
                    http.post(&format!("leases/{}/complete", http.lease), r#"{"exit_code":0}"#).await,
                    200
                );
            }
        };
        ours.time(|| block_on(join_all(tuples.chunks(each as usize).map(lives))));
        drop(world);
        time_beanstalkd(&mut syncing, true, CONNECTIONS, async |connection, number| {
            for job in number * synced_each..(number + 1) * synced_each {
                connection.put(job..job + 1).await;
                connection.reserve_and_delete(1).await;
            }
        });
    }
    println!("  job tuples written, taken and completed, one a request: {}", ours.rates(each * CONNECTIONS));
    compare((&ours, each * CONNECTIONS), "beanstalkd syncing", (&syncing, synced_each * CONNECTIONS), 4.0);
}

/// The client is this program again, so that its memory can be told apart.
const SUBMITTER: &str = "JOBSPACE_BENCH_SUBMIT";

pub fn submit(size: Size) {
    if let Ok(jobs) = std::env::var(SUBMITTER) {
        let jobs = jobs.parse().unwrap();
        return assert_eq!(
            space_client::blocking::Client::discover().unwrap().submit((0..jobs).map(distinct)).unwrap().jobs,
            jobs
        );
    }
    let (jobs, synced_jobs) = size.of((1_000_000, 10_000), (1000, 1000));
    let (mut ours, mut syncing, mut peaks) = (Samples::default(), Samples::default(), [0; 2]);
    for _ in 0..size.of(3, 1) {
        let world = World::new();
        let run = |jobs: u64| {
            let mut command = world.command(std::env::current_exe().unwrap());
            Process(
                command
                    .arg("submit")
                    .env(SUBMITTER, jobs.to_string())
                    .stdout(std::process::Stdio::null())
                    .spawn()
                    .unwrap(),
            )
            .peak_memory()
        };
        peaks = [ours.time(|| run(jobs)).max(peaks[0]), run(jobs / 10).max(peaks[1])];
        time_beanstalkd(&mut syncing, true, 1, async |connection, _| {
            for first in (0..synced_jobs).step_by(PIPELINE as usize) {
                connection.put(first..first + PIPELINE).await;
            }
        });
    }
    println!(
        "  {jobs} jobs through the client crate: {}; it peaks at {} MB, and at {} MB with a tenth",
        ours.rates(jobs),
        peaks[0] / 1_000_000,
        peaks[1] / 1_000_000
    );
    verdict("the client's peak over that with a tenth", peaks[0] as f64 / peaks[1] as f64, ..=1.5);
    compare((&ours, jobs), "beanstalkd's syncing puts", (&syncing, synced_jobs), 5.0);
}
