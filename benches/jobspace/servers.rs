//! The store in PostgreSQL, and several servers on it.

use crate::drivers::{block_on, distinct, finish_jobs};
use crate::{Samples, Size, verdict};
use futures_util::future::join_all;
use space_client::blocking::Client;
use space_client::{Access, Axis, JobSpec, Range};
use test_support::postgres::Postgres;
use test_support::world::{World, own_address, until};

fn database() -> Option<Postgres> {
    let is_installed = std::path::Path::new("/usr/lib/postgresql").is_dir();
    if !is_installed {
        println!("  postgresql: absent");
    }
    is_installed.then(Postgres::new)
}

/// Jobs go in a thousand at a time. Taking one and marking it done is one statement, which is the least that
/// such a queue can do.
async fn plain_queue(url: &str, jobs: u64, workers: u64, seconds: &mut Samples) {
    let connect = async || {
        let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        client
    };
    let owner = connect().await;
    let table = "CREATE TABLE jobs (id bigserial PRIMARY KEY, spec text, result text); CREATE INDEX ON jobs (id) WHERE result IS NULL";
    owner.batch_execute(table).await.unwrap();
    let (workers, start) = (join_all((0..workers).map(|_| connect())).await, std::time::Instant::now());
    for first in (0..jobs).step_by(1000) {
        let specs = Vec::from_iter(
            (first..jobs.min(first + 1000)).map(|number| serde_json::to_string(&distinct(number)).unwrap()),
        );
        owner.execute("INSERT INTO jobs (spec) SELECT unnest($1::text[])", &[&specs]).await.unwrap();
    }
    let work = async |worker: &tokio_postgres::Client| {
        let take = "UPDATE jobs SET result = 'exit 0' WHERE id =
            (SELECT id FROM jobs WHERE result IS NULL ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING spec";
        worker.batch_execute("SET enable_seqscan = off; SET enable_bitmapscan = off").await.unwrap();
        let (take, mut done) = (worker.prepare(take).await.unwrap(), 0);
        while worker.query_opt(&take, &[]).await.unwrap().is_some() {
            done += 1;
        }
        done
    };
    assert_eq!(join_all(workers.iter().map(work)).await.into_iter().sum::<u64>(), jobs);
    seconds.0.push(start.elapsed().as_secs_f64());
}

pub fn queue(size: Size) {
    let Some(postgres) = database() else { return };
    let (jobs, plain_jobs) = size.of((120_000, 10_000), (300, 50));
    let (mut ours, mut plain, mut bytes) =
        (Samples::default(), [2, 4, 16].map(|workers| (workers, Samples::default())), 0.0);
    for _ in 0..size.of(3, 1) {
        let url = postgres.new_database();
        let world = World::with_server(&["--store", &url]);
        let (client, batch) = (world.client(), jobs / 30);
        client.info().unwrap();
        ours.time(|| {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    (0..jobs)
                        .step_by(batch as usize)
                        .for_each(|first| drop(client.submit((first..first + batch).map(distinct)).unwrap()))
                });
                finish_jobs(&world, jobs);
            })
        });
        assert_eq!(client.batches().map(|batch| batch.unwrap().succeeded).sum::<u64>(), jobs);
        drop(world);
        let size = postgres
            .sql(url.rsplit('/').next().unwrap(), "SELECT pg_total_relation_size('jobspace_records')");
        bytes = size.parse::<f64>().unwrap() / jobs as f64;
        for (workers, seconds) in &mut plain {
            block_on(plain_queue(&postgres.new_database(), plain_jobs, *workers, seconds));
        }
    }
    println!(
        "  {jobs} jobs submitted, taken and completed: {}, and {bytes:.0} B of the database for each",
        ours.rates(jobs)
    );
    plain.iter().for_each(|(workers, seconds)| {
        println!("  SKIP LOCKED with {workers} connections: {}", seconds.rates(plain_jobs))
    });
    let best = plain.iter().map(|(_, seconds)| plain_jobs as f64 / seconds.median()).fold(0.0, f64::max);
    verdict("times the best of those", jobs as f64 / ours.median() / best, 3.0..);
}

/// From the kill of the owner until a client with both URLs has had a write acknowledged.
pub fn failover(size: Size) {
    let Some(postgres) = database() else { return };
    let (mut world, url, term) = (World::without_server(), postgres.url("postgres"), size.of(3, 1));
    let addresses = [world.address, own_address()];
    let options =
        ["--store", &url, "--files", "files", "--secret-file", "secret", "--term", &format!("{term}s")];
    let start = |world: &mut World, number: usize| {
        let (running, mut command) = (world.server.take(), world.command("space-server"));
        world.address = addresses[number];
        world.start_server_as(command.args(options).args((number > 0).then_some("--data=second")));
        std::mem::replace(&mut world.server, running)
    };
    let mut servers = [start(&mut world, 0), None];
    let client = Client::new(Access::new(
        addresses.map(|address| format!("http://{address}")).join(","),
        world.access().token,
    ))
    .unwrap();
    client.info().unwrap();
    servers[1] = start(&mut world, 1);
    let mut owner = 0;
    let mut measure = |world: &mut World, what: &str| {
        let mut seconds = Samples::default();
        for _ in 0..size.of(3, 1) {
            seconds.time(|| {
                servers[owner] = None;
                client.write("<after/>").unwrap();
            });
            servers[owner] = start(world, owner);
            owner = 1 - owner;
        }
        world.address = addresses[owner];
        println!("  {what}: {}", seconds.shown());
        verdict(&format!("times the term of {term} s"), seconds.median() / f64::from(term), ..=3.0);
    };
    measure(&mut world, "an empty space");
    let jobs = size.of(1_000_000, 100);
    let batch = client
        .submit([JobSpec::program("dock").sweep(Axis::range("", Range::new(1, jobs as i64, 1)))])
        .unwrap()
        .batch;
    finish_jobs(&world, jobs);
    until("all have finished", || (client.status(batch).unwrap().succeeded == jobs).then_some(()));
    client.submit((0..jobs).map(distinct)).unwrap();
    measure(&mut world, &format!("{jobs} finished jobs, and as many distinct ones queued"));
}
