//! What the dashboard costs the server. A browser's own work is on its reader's machine, and not counted.

use crate::drivers::{Http, block_on, distinct, end_jobs};
use crate::{Samples, Size, time, verdict};
use futures_util::future::join_all;
use space_client::Access;
use std::time::{Duration, Instant};
use test_support::pages::PAGES;
use test_support::world::World;

/// How often an open page loads again.
const PAUSE: Duration = Duration::from_secs(2);

async fn connect(world: &World) -> Http {
    let mut http = Http::to(world.address, &world.access().token).await;
    http.wants_json = true;
    http
}

async fn load(http: &mut Http, requests: &[&str]) {
    for path in requests {
        assert_eq!(http.send(format_args!("GET /v1/spaces{path}"), "").await, 200, "{path}");
    }
}

pub fn pages(size: Size) {
    let worlds = size.of([1_000, 1_000_000], [1_000, 1_000]).map(|jobs| {
        let mut world = World::new();
        world.client().submit((0..jobs).map(distinct)).unwrap();
        end_jobs(&world, jobs, true);
        // What was just written would otherwise come from memory.
        world.start_server(&[]);
        let taker = world.taker("t", &[]);
        (world, taker)
    });
    block_on(async {
        let mut both = [connect(&worlds[0].0).await, connect(&worlds[1].0).await];
        for (page, requests) in PAGES {
            let mut samples = <[Samples; 2]>::default();
            for side in [0, 1].repeat(size.of(300, 2)) {
                let start = Instant::now();
                load(&mut both[side], requests).await;
                samples[side].0.push(start.elapsed().as_secs_f64());
            }
            let [few, many] = samples
                .each_ref()
                .map(|samples| format!("{} (at first {})", time(samples.median()), time(samples.0[0])));
            println!("  /{page}: {few} with a thousand jobs, {many} with a million");
            verdict("times as long", samples[1].median() / samples[0].median(), ..=3.0);
        }
    });
}

/// Half of them show the running batch, which costs the most, and the others each another page.
async fn load_once(http: &mut Http, number: usize, pause: Duration) {
    let (page, requests) = PAGES.get(number).unwrap_or(&PAGES[1]);
    tokio::time::sleep(pause * number as u32 / 10).await;
    load(http, requests).await;
    load(http, if *page == "batches/1" { &["/main/batches/1/why"] } else { &[] }).await;
}

/// The rates without and with ten dashboards, while batch 1 runs. A machine's speed drifts by far more than is to be
/// measured, so the two take turns in short stretches, and each pair of stretches gives a ratio.
fn take_turns(world: &World, pause: Duration) -> ([Samples; 2], Samples) {
    let (mut rates, mut ratios) = (<[Samples; 2]>::default(), Samples::default());
    let client =
        space_client::Client::new(Access::from_file(world.data().join("access.toml")).unwrap()).unwrap();
    block_on(async {
        let mut open = join_all((0..10).map(|_| connect(world))).await;
        for order in [[0, 1], [1, 0]].into_iter().cycle() {
            let (mut pair, mut is_done) = ([0.0; 2], false);
            for side in order {
                let (before, start) = (client.status(1).await.unwrap().done, Instant::now());
                let loads = open
                    .iter_mut()
                    .take(10 * side)
                    .enumerate()
                    .map(|(number, http)| load_once(http, number, pause));
                tokio::join!(join_all(loads), tokio::time::sleep(pause));
                let status = client.status(1).await.unwrap();
                (pair[side], is_done) =
                    ((status.done - before) as f64 / start.elapsed().as_secs_f64(), status.is_done());
            }
            if is_done && !ratios.0.is_empty() {
                break;
            }
            rates.iter_mut().zip(pair).for_each(|(rates, rate)| rates.0.push(rate));
            ratios.0.push(pair[1] / pair[0]);
        }
    });
    (rates, ratios)
}

pub fn cost(size: Size) {
    let on_a_taker: fn(&World, u64) =
        |world, _| drop((world.taker("t", &["--cpus", "2"]), world.client().wait(1).unwrap()));
    for (what, jobs, finish) in [
        ("date", size.of(150_000, 10), on_a_taker),
        ("nothing spawned", size.of(3_000_000, 100), |world, jobs| end_jobs(world, jobs, true)),
    ] {
        let world = World::new();
        world.sh(&format!("space submit --range 1-{jobs} -- date")).ok();
        let ([alone, watched], ratios) = std::thread::scope(|scope| {
            let turns = scope.spawn(|| take_turns(&world, size.of(PAUSE, PAUSE / 20)));
            finish(&world, jobs);
            turns.join().unwrap()
        });
        let [median, most, least] = [50, 25, 75].map(|percent| 100.0 * (1.0 - ratios.percentile(percent)));
        println!(
            "  {jobs} jobs, {what}: {:.0}/s alone, {:.0}/s with ten dashboards; the middle half of {} pairs lost {least:.1} to {most:.1}%",
            alone.median(),
            watched.median(),
            ratios.0.len()
        );
        verdict("percent of the rate lost", median, ..=5.0);
    }
}
