//! Very many simulated takers, which reach the server through real relays.

use crate::drivers::{TakerState, block_on};
use crate::scale::{memory, sweep};
use crate::{Size, time, verdict};
use futures_util::StreamExt;
use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;
use test_support::world::{World, own_address, until};

const RELAYS: u64 = 10;

/// One HTTP/2 connection carries all of a relay's takers, since no process may open a socket for each.
struct Link {
    http: reqwest::Client,
    url: String,
    token: String,
}

impl Link {
    async fn exchange(&self, taker: &mut TakerState, wait_seconds: u32) -> u64 {
        let request = self.http.post(&self.url).bearer_auth(&self.token);
        let request = request.header("content-type", "application/json").body(taker.report(wait_seconds));
        let response = request.send().await.unwrap();
        let (status, body) = (response.status(), response.bytes().await.unwrap());
        assert!(status.is_success(), "{body:?}");
        taker.apply(&body)
    }
}

pub fn run(size: Size) {
    // The heartbeats are as rare as the two cores need, which also run the relays and the takers.
    let world = World::with_server(&["--lease", "10m", "--detect", "3m"]);
    let (count, mut relays, mut links) = (size.of(100_000, 20), Vec::new(), Vec::new());
    for number in 0..size.of(RELAYS, 2) {
        let (name, address) = (format!("relay{number}"), own_address().to_string());
        relays.push(world.taker(&name, &["--cpus", "0", "--relay-listen", &address]));
        links.push(Rc::new(Link {
            http: reqwest::Client::builder().http2_prior_knowledge().build().unwrap(),
            url: format!("http://{address}/v1/spaces/main/exchange"),
            token: world.enrol(&name, "--role taker"),
        }));
    }
    let (client, empty, jobs) = (world.client(), memory(&world), 2 * count);
    let (waiting, seconds) = block_on(async {
        let (done, finished) = (Rc::new(Cell::new(0)), Rc::new(tokio::sync::Notify::new()));
        let join = async |(number, link): (u64, &Rc<Link>)| {
            let (mut taker, link) = (TakerState::new(format!("t{number}"), 1), link.clone());
            let (done, finished) = (done.clone(), finished.clone());
            link.exchange(&mut taker, 0).await;
            tokio::task::spawn_local(async move {
                while done.get() < jobs {
                    let results = link.exchange(&mut taker, 600).await;
                    done.set(done.get() + results);
                }
                finished.notify_one();
            });
        };
        let joining = futures_util::stream::iter((0..count).zip(links.iter().cycle())).map(join);
        joining.buffer_unordered(200).count().await;
        let watcher = client.clone();
        let all_wait = move || until("all wait", || (watcher.info().unwrap().waiters >= count).then_some(()));
        tokio::task::spawn_blocking(all_wait).await.unwrap();
        let (waiting, start, submitter) = (memory(&world), Instant::now(), client.clone());
        tokio::task::spawn_blocking(move || submitter.submit([sweep(jobs)]).unwrap()).await.unwrap();
        finished.notified().await;
        (waiting, start.elapsed().as_secs_f64())
    });
    assert!(client.status(1).unwrap().succeeded == jobs && !world.read("server.log").contains("was lost"));
    let peak = world.server.as_ref().unwrap().memory("VmHWM").unwrap() as f64;
    println!("  {count} takers behind {} relays, none lost: {jobs} jobs in {}", relays.len(), time(seconds));
    verdict(
        "KB of the server's memory for each while they wait",
        (waiting - empty) / count as f64 / 1e3,
        ..=20.0,
    );
    verdict("KB of its peak for each", (peak - empty) / count as f64 / 1e3, ..=20.0);
}
