//! The paper's lookup test over HTTP: 100 random entries among ever more tuples of 1 KB.

use crate::{Samples, time, verdict};
use space_client::{Hints, WriteOptions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use test_support::world::World;

/// One kept-alive connection. It adds less to a request than any HTTP library would.
struct Connection(BufReader<TcpStream>, String);

impl Connection {
    fn to(world: &World) -> Self {
        let stream = TcpStream::connect(world.address).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream), world.access().token)
    }

    fn request(&mut self, route: &str, body: &str) -> String {
        let request = format!(
            "{route} HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer {}\r\ncontent-length: {}\r\n\r\n{body}",
            self.1,
            body.len()
        );
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let head: Vec<String> =
            self.0.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        assert!(head[0].contains(" 200 "), "{head:?}");
        let mut reply =
            vec![
                0;
                head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap()
            ];
        self.0.read_exact(&mut reply).unwrap();
        String::from_utf8(reply).unwrap()
    }

    fn look_up(&mut self, number: u64, hinted: bool) {
        let template = if hinted {
            format!("<Doc id='{number}'/>")
        } else {
            format!("<Doc><name>entry-{number}</name></Doc>")
        };
        assert!(self.request("POST /v1/spaces/main/read", &template).contains(&format!(">entry-{number}<")));
    }
}

/// Ten fields of random letters, so that the store cannot compress much.
fn document(number: u64) -> String {
    let mut random = fastrand::Rng::with_seed(number);
    let fields: String = (0..10)
        .map(|field| {
            format!("<f{field}>{}</f{field}>", (0..88).map(|_| random.alphanumeric()).collect::<String>())
        })
        .collect();
    format!("<Doc id='{number}'><name>entry-{number}</name>{fields}</Doc>")
}

/// A server with this many tuples, and an index on their ids.
fn filled(size: u64) -> World {
    let (world, mut writing) = (World::new(), Samples::default());
    let client = world.client();
    client.create_space(Some(&Hints { partitions: Vec::new(), indexes: vec!["/Doc/@id".into()] })).unwrap();
    let write = |first: u64| {
        client.write_all((first..size.min(first + 1000)).map(document), WriteOptions::default()).unwrap()
    };
    writing.time(|| (0..size).step_by(1000).map(write).for_each(drop));
    println!("{size} tuples written in {}", time(writing.median()));
    world
}

pub fn run(full: bool) {
    let sizes = if full { [2000, 10_000, 1_000_000, 10_000_000] } else { [20, 50, 100, 200] };
    let (worlds, mut random) = (sizes.map(filled), fastrand::Rng::with_seed(0));
    let mut connections = worlds.each_ref().map(Connection::to);
    // The sizes take turns, so that the machine's mood is the same for all.
    let mut samples = sizes.map(|_| [(); 3].map(|()| Samples::default()));
    for _ in 0..if full { 20 } else { 1 } {
        for ((size, connection), [hinted, _, health]) in sizes.iter().zip(&mut connections).zip(&mut samples)
        {
            for _ in 0..100 {
                health.time(|| connection.request("GET /healthz", ""));
                hinted.time(|| connection.look_up(random.u64(..*size), true));
            }
        }
    }
    for ((size, connection), [hinted, unhinted, health]) in
        sizes.iter().zip(&mut connections).zip(&mut samples)
    {
        (0..if *size > 1_000_000 { 5 } else { 100 })
            .for_each(|_| unhinted.time(|| connection.look_up(random.u64(..*size), false)));
        println!(
            "{size} tuples: hinted {}, unhinted {}, /healthz {}",
            hinted.shown(),
            unhinted.shown(),
            health.shown()
        );
    }
    let [[smallest, ..], _, [million, _, health], [largest, ..]] = samples;
    let ([.., world, _], [.., mut connection, _], [.., size, _]) = (worlds, connections, sizes);
    verdict("hinted, a million over the smallest space", million.median() / smallest.median(), ..=1.5);
    verdict("hinted, ten million over the smallest space", largest.median() / smallest.median(), ..=1.5);
    verdict("hinted in a million, times /healthz", million.median() / health.median(), ..=3.0);

    let mut lookups = || {
        let mut samples = Samples::default();
        (0..if full { 5000 } else { 20 })
            .for_each(|_| samples.time(|| connection.look_up(random.u64(..size), true)));
        samples.percentile(99)
    };
    let (idle, stop) = (lookups(), AtomicBool::new(false));
    let (busy, scans) = std::thread::scope(|scope| {
        let scanning = scope.spawn(|| {
            // No sketch rules out a prefix, so this reads and parses every tuple.
            let template = "<Doc xmlns:s='urn:jobspace:1'><name s:prefix='none'/></Doc>";
            let (mut connection, mut scans) = (Connection::to(&world), Samples::default());
            while scans.time(|| connection.request("POST /v1/spaces/main/count", template)) == "0\n"
                && !stop.load(Ordering::Relaxed)
            {}
            scans
        });
        let busy = lookups();
        stop.store(true, Ordering::Relaxed);
        (busy, scanning.join().unwrap())
    });
    println!(
        "99th percentile of hinted lookups: {} idle, {} beside a full scan, which took {}",
        time(idle),
        time(busy),
        time(scans.median())
    );
    verdict("times idle", busy / idle, ..=10.0);
    let megabytes = |key| world.server.as_ref().unwrap().memory(key).unwrap() as f64 / 1e6;
    println!("server's memory: {:.0} MB now", megabytes("VmRSS"));
    verdict("MB at the peak", megabytes("VmHWM"), ..=300.0);
}
