//! Whether rate, memory and disk stay as they are when the numbers grow.

use crate::drivers::{Http, Taker, block_on, distinct, finish_jobs};
use crate::peers::HyperQueue;
use crate::{Samples, Size, verdict};
use futures_util::StreamExt;
use space_client::{Axis, JobSpec, Range};
use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};
use test_support::world::World;

pub fn sweep(jobs: u64) -> JobSpec {
    JobSpec::program("dock").arg("{}").sweep(Axis::range("", Range::new(1, jobs as i64, 1)))
}

pub fn memory(world: &World) -> f64 {
    world.server.as_ref().unwrap().memory("VmRSS").unwrap() as f64
}

pub fn queued(size: Size) {
    let (few, many, unfit) = size.of((10_000, 10_000_000, 1_000_000), (10, 1000, 100));
    let worlds = [(); 3].map(|()| World::new());
    worlds[1].client().submit((0..many).map(distinct)).unwrap();
    worlds[2]
        .client()
        .submit((0..unfit).map(|number| distinct(number).tag(format!("absent-{}", number / (unfit / 100)))))
        .unwrap();
    let mut samples = <[Samples; 3]>::default();
    for _ in 0..size.of(21, 1) {
        for ((world, samples), stock) in worlds.iter().zip(&mut samples).zip([few, many, unfit + few]) {
            // No queue may run dry, or only the longest would pay for the jobs that its takers hand back.
            let queued = world.client().account(None).unwrap().usage.queued;
            world.client().submit((queued..stock + few).map(distinct)).unwrap();
            samples.time(|| finish_jobs(world, few));
        }
    }
    for (case, samples) in [
        "as many more queued",
        "ten million queued",
        "a million ahead that fit nobody, with 100 different needs",
    ]
    .iter()
    .zip(&samples)
    {
        println!("  {few} jobs taken and completed with {case}: {}", samples.rates(few));
    }
    samples[1..]
        .iter()
        .for_each(|other| verdict("times the first", samples[0].median() / other.median(), 0.8..));
}

pub fn restart(size: Size) {
    let (jobs, mut world, mut hq) =
        (size.of(1_000_000, 100), World::new(), HyperQueue::start("hq-zero", 1024));
    let empty = memory(&world);
    world.client().submit([sweep(jobs)]).unwrap();
    let queued = (memory(&world) - empty) / jobs as f64;
    finish_jobs(&world, jobs);
    let finished = (memory(&world) - empty) / jobs as f64;
    println!("  the server's memory for each job of a sweep: {queued:.1} B queued, {finished:.0} B finished");
    verdict("bytes for each", queued.max(finished), ..=40.0);
    if let Some(hq) = &hq {
        let memory = || hq.server.as_ref().unwrap().memory("VmRSS").unwrap() as f64;
        let empty = memory();
        hq.run(&format!("submit --array 1-{jobs} --stdout none --stderr none dock"));
        let theirs = (memory() - empty) / jobs as f64;
        hq.run("job wait last");
        let theirs = [theirs, (memory() - empty) / jobs as f64];
        println!("  HyperQueue's: {:.0} B queued, {:.0} B finished", theirs[0], theirs[1]);
        verdict("times HyperQueue's, queued", queued / theirs[0], ..=1.0 / 3.0);
        verdict("times HyperQueue's, finished", finished / theirs[1], ..=1.0 / 3.0);
    }
    let (mut ours, mut theirs) = (Samples::default(), Samples::default());
    for _ in 0..size.of(3, 1) {
        world.server = None;
        ours.time(|| {
            world.start_server(&[]);
            assert_eq!(world.client().status(1).unwrap().succeeded, jobs);
        });
        if let Some(hq) = &mut hq {
            hq.stop_server();
            theirs.time(|| hq.start_server());
        }
    }
    println!("  a restart with {jobs} finished jobs: {}", ours.shown());
    if hq.is_some() {
        verdict(&format!("times HyperQueue's {}", theirs.shown()), ours.median() / theirs.median(), ..=1.0);
    }
    // Most of the first figure is buffers and caches, which have a fixed size.
    let [before, after] = [jobs, 3 * jobs].map(|more| {
        world.client().submit([sweep(more)]).unwrap();
        finish_jobs(&world, more);
        memory(&world)
    });
    verdict("bytes for each further finished job", (after - before) / (3 * jobs) as f64, ..=40.0);
}

/// Returns the seconds that the jobs took, and the server's memory for each taker.
fn with_takers(count: u64, jobs: u64, idle: Duration) -> (f64, f64) {
    let world = World::with_server(&["--lease", "15s"]);
    let (address, token, client, empty) =
        (world.address, world.access().token, world.client(), memory(&world));
    let (seconds, peak) = block_on(async {
        let joining = futures_util::stream::iter(0..count)
            .map(|number| Taker::join(address, &token, format!("t{number}"), 1));
        let (done, finished) = (Rc::new(Cell::new(0)), Rc::new(tokio::sync::Notify::new()));
        for mut taker in joining.buffer_unordered(500).collect::<Vec<_>>().await {
            let (done, finished) = (done.clone(), finished.clone());
            tokio::task::spawn_local(async move {
                while done.get() < jobs {
                    let results = taker.exchange(30).await;
                    done.set(done.get() + results);
                }
                finished.notify_one();
            });
        }
        let submitter = client.clone();
        let submit = move || {
            test_support::world::until("all wait", || {
                (submitter.info().unwrap().waiters == count).then_some(())
            });
            std::thread::sleep(idle);
            let start = Instant::now();
            submitter.submit([sweep(jobs)]).map(|_| start).unwrap()
        };
        let start = tokio::task::spawn_blocking(submit).await.unwrap();
        finished.notified().await;
        (start.elapsed().as_secs_f64(), world.server.as_ref().unwrap().memory("VmHWM").unwrap() as f64)
    });
    assert!(client.status(1).unwrap().succeeded == jobs && !world.read("server.log").contains("was lost"));
    (seconds, (peak - empty) / count as f64)
}

pub fn takers(size: Size) {
    let (many, jobs) = size.of((10_000, 200_000), (20, 100));
    let (mut few_takers, mut many_takers, mut bytes) = (Samples::default(), Samples::default(), 0.0f64);
    // In the first run the takers live on their heartbeats for more than a lease.
    for idle in size.of(&[16, 0, 0][..], &[0]) {
        few_takers.0.push(with_takers(10, jobs, Duration::ZERO).0);
        let (seconds, each) = with_takers(many, jobs, Duration::from_secs(*idle));
        many_takers.0.push(seconds);
        bytes = bytes.max(each);
    }
    println!(
        "  one slot each and prefetching, none lost: 10 takers {}, {many} takers {}",
        few_takers.rates(jobs),
        many_takers.rates(jobs)
    );
    verdict("times the rate with 10", few_takers.median() / many_takers.median(), 0.5..);
    verdict("KB of the server's peak for each", bytes / 1e3, ..=20.0);
}

/// Each figure is the mean over a fifth of the jobs, since merges make all of them swing.
pub fn churn(size: Size) {
    let (batch, batches) = size.of((10_000, 100), (20, 1));
    let world = World::with_server(&["--retain", "1s"]);
    let (client, mut fifths) = (world.client(), Vec::new());
    for fifth in 1..=5 {
        let (mut seconds, mut bytes, mut disk) = (Samples::default(), Samples::default(), Samples::default());
        for _ in 0..batches {
            seconds.time(|| {
                client.submit((0..batch).map(distinct)).unwrap();
                finish_jobs(&world, batch);
            });
            bytes.0.push(memory(&world));
            disk.0.push(
                world
                    .files_in("jobspace")
                    .iter()
                    .filter_map(|path| Some(path.metadata().ok()?.len() as f64))
                    .sum(),
            );
        }
        let [seconds, bytes, disk] =
            [seconds, bytes, disk].map(|samples| samples.0.iter().sum::<f64>() / batches as f64);
        println!(
            "  up to {} jobs: {:.0}/s, {:.0} MB of memory, {:.0} MB on disk",
            fifth * batch * batches,
            batch as f64 / seconds,
            bytes / 1e6,
            disk / 1e6
        );
        fifths.push([bytes, disk, 1.0 / seconds]);
    }
    for (position, what) in ["memory", "disk", "rate"].into_iter().enumerate() {
        verdict(
            &format!("{what}, the last million over the second"),
            fifths[4][position] / fifths[1][position],
            0.8..=1.2,
        );
    }
}

/// Ever more writers send large bodies at once. The server's memory must not follow their number.
pub fn overload(size: Size) {
    let tuples = format!(
        "<Tuples xmlns='urn:jobspace:1'>{}</Tuples>",
        format!("<a xmlns=''>{}</a>", "x".repeat(4000)).repeat(size.of(1000, 2))
    );
    let peaks = size.of([50, 400], [1, 2]).map(|writers| {
        let world = World::new();
        let token = world.access().token;
        let write = async |_| {
            assert_eq!(Http::to(world.address, &token).await.post("write?ttl=1s", &tuples).await, 201)
        };
        let start = Instant::now();
        block_on(futures_util::future::join_all((0..writers).map(write)));
        let peak = world.server.as_ref().unwrap().memory("VmHWM").unwrap() as f64;
        println!(
            "  {writers} writers of {} MB at once: all served in {:?}, with a peak of {:.0} MB",
            tuples.len() / 1_000_000,
            Duration::from_millis(start.elapsed().as_millis() as u64),
            peak / 1e6
        );
        peak
    });
    verdict("the peak with eight times the writers", peaks[1] / peaks[0], ..=1.5);
}
