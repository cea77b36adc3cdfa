//! What TLS and permissions cost.

use crate::drivers::{block_on, distinct};
use crate::{Samples, Size, verdict};
use space_client::{Access, Client};
use space_model::job::JobResult;
use space_model::wire::{Exchange, Finished, Report};
use std::cell::Cell;
use std::time::Duration;
use test_support::world::World;

/// A world with the access files `user.toml` and `site.toml`, and the site file `policy.toml`. Without
/// security both hold the admin's token. With it there are TLS, roles, quotas and another user.
fn world(is_secure: bool) -> World {
    let world = World::with_server(if is_secure { &["--tls"] } else { &[] });
    world.write("policy.toml", format!("shared_account = {is_secure}"));
    if is_secure {
        for (name, role) in [("user", "user"), ("other", "user"), ("site", "taker")] {
            world.enrol(name, &format!("--role {role}"));
        }
        world.sh("space quota set '*' --queued 1000000 --running 100000 --tuples 1000 --bytes 10G").ok();
        world.sh_as("other", "space submit --tag none -- true").ok();
    } else {
        world.sh("for name in user site; do cp ../jobspace/access.toml $name.toml; done").ok();
    }
    world
}

/// Submits and finishes jobs through the client crate, with four takers that start no process.
async fn lives(world: &World, jobs: u64) {
    let client = |name| Client::new(Access::from_file(world.path(name)).unwrap()).unwrap();
    let (user, site, left, batch) =
        (client("user.toml"), client("site.toml"), Cell::new(jobs), jobs / 30 + 1);
    let submit = async {
        for first in (0..jobs).step_by(batch as usize) {
            user.submit((first..jobs.min(first + batch)).map(distinct)).await.unwrap();
        }
    };
    let take = async |name: u32| {
        let offer = serde_json::from_str(r#"{"resources": {"cpus": 1000}, "many_owners": true}"#).unwrap();
        let new = Report { name: name.to_string(), incarnation: name.to_string(), ..Report::default() };
        let mut report = Report { number: 1, offer: Some(offer), holding: Some(Vec::new()), ..new.clone() };
        while left.get() > 0 {
            let (number, done) = (report.number + 1, report.finished.len() as u64);
            let exchange = Exchange { takers: vec![report], wait_seconds: 0.01 };
            let orders = site.exchange(&exchange, Duration::from_secs(60)).await.unwrap().takers.remove(0);
            left.set(left.get() - done);
            let mut result = JobResult::default();
            result.exit_code = Some(0);
            let finished =
                orders.jobs.into_iter().map(|job| Finished { lease: job.lease, result: result.clone() });
            report = Report { number, finished: finished.collect(), ..new.clone() };
        }
    };
    tokio::join!(submit, futures_util::future::join_all((0..4).map(take)));
}

pub fn run(size: Size) {
    let (real_jobs, bare_jobs) = size.of((5000, 210_000), (10, 100));
    let [mut real, mut bare] = <[[Samples; 2]; 2]>::default();
    for is_secure in [false, true].repeat(size.of(7, 1)) {
        let (world, side) = (world(is_secure), usize::from(is_secure));
        let taker = world.taker("t", &["--access", "site.toml", "--config", "policy.toml", "--cpus", "2"]);
        real[side].time(|| world.sh_as("user", &format!("space run --range 1-{real_jobs} -- date")).ok());
        drop(taker);
        bare[side].time(|| block_on(lives(&world, bare_jobs)));
    }
    for (what, jobs, [open, secure]) in [("date", real_jobs, real), ("nothing spawned", bare_jobs, bare)] {
        println!(
            "  {jobs} jobs, {what}: {} without security, {} with it",
            open.rates(jobs),
            secure.rates(jobs)
        );
        verdict("percent of the rate lost", 100.0 * (1.0 - open.median() / secure.median()), ..=15.0);
    }
}
