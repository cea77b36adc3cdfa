//! Data that stays at its site, and jobs of unequal size, on sites behind slow links.

use crate::{Samples, Size, time, verdict};
use std::net::SocketAddr;
use std::process::Command;
use test_support::world::{Process, World, noise};

/// Of each site's link, in each direction.
const RATE: &str = "200mbit";

/// A server and two sites with one core each. All three have a network namespace of their own.
struct Network {
    _takers: Vec<Process>,
    namespaces: Vec<Process>,
    world: World,
}

impl Network {
    /// None without the right to make namespaces.
    fn new() -> Option<Self> {
        let mut world = World::without_server();
        world.sh("unshare -n tc qdisc").code.filter(|code| *code == 0)?;
        let hold = ["-n", "sh", "-c", "ip link set lo up && echo up >&2 && exec sleep 3600"];
        let namespaces =
            (0..3).map(|_| world.spawn(world.command("unshare").args(hold), "net.log")).collect();
        world.words("net.log", 3);
        world.address = SocketAddr::from(([10, 9, 0, 1], 7878));
        let mut network = Self { _takers: Vec::new(), namespaces, world };
        network.sh(0, "ip address add 10.9.0.1/32 dev lo");
        for site in [1, 2] {
            let process = network.namespaces[site].0.id();
            network.sh(0, &format!("ip link add link{site} type veth peer name link{site} netns {process}"));
            for (side, address) in [(0, 1), (site, 2)] {
                let device = format!("dev link{site}");
                network.sh(
                    side,
                    &format!("ip address add 10.9.{site}.{address}/24 {device} && ip link set {device} up"),
                );
                network
                    .sh(side, &format!("tc qdisc add {device} root tbf rate {RATE} burst 256k latency 50ms"));
            }
            network.sh(site, &format!("ip route add default via 10.9.{site}.1"));
        }
        let mut server = network.inside(0);
        network.world.start_server_as(server.arg("space-server"));
        let taker = |site| {
            network
                .world
                .taker_as(&format!("site{site}"), network.inside(site).args(["job-taker", "--cpus", "1"]))
        };
        network._takers = vec![taker(1), taker(2)];
        Some(network)
    }

    fn inside(&self, namespace: usize) -> Command {
        let mut command = self.world.command("nsenter");
        command.args(["-n", "-t", &self.namespaces[namespace].0.id().to_string()]);
        command
    }

    fn sh(&self, namespace: usize, line: &str) -> String {
        test_support::world::Ran::of(self.inside(namespace).args(["sh", "-c", line]), b"").ok()
    }

    /// What has crossed the sites' links, in both directions.
    fn bytes(&self) -> f64 {
        self.sh(0, "awk '/link/ { sum += $2 + $10 } END { print sum }' /proc/net/dev").trim().parse().unwrap()
    }
}

pub fn kept(size: Size) {
    let (jobs, bytes) = (size.of(8, 2), size.of(250_000_000u64, 100_000));
    let pipeline = |keep| {
        format!(
            "keep = '{keep}'\n\
             [[step]]\nname = 'make'\nrange = '1-{jobs}'\ncommand = 'yes {{}} | head -c {bytes} >raw'\n\
             [[step]]\nname = 'turn'\nafter-each = 'make'\ninput = 'step:make/raw'\ncommand = 'tr 0-9 a-j <raw >turned'\n\
             [[step]]\nname = 'sum'\nafter-each = 'turn'\ninput = 'step:turn/turned'\ncommand = 'cksum <turned'\n"
        )
    };
    let run = |keep| {
        let (network, mut samples) = (Network::new()?, Samples::default());
        network.world.write("w.toml", pipeline(keep));
        let sums = samples
            .time(|| network.sh(0, "space submit w.toml >&2 && space wait 1 >&2 && space cat 1 --step sum"));
        println!(
            "  keep = {keep}: {}, and {:.1} MB through the server",
            time(samples.median()),
            network.bytes() / 1e6
        );
        Some((samples.median(), network.bytes(), sums))
    };
    let (Some(site), Some(server)) = (run("site"), run("server")) else {
        return println!("  left out, since it needs root and iproute2");
    };
    assert_eq!(site.2, server.2);
    verdict("percent of the bytes", 100.0 * site.1 / server.1, ..=5.0);
    verdict("times as soon", server.0 / site.0, 3.0..);
}

/// Each job sleeps for a time in proportion to its input. The largest come last, which is the worst order.
pub fn sizes(size: Size) {
    let (jobs, longest, bytes_per_second) = (size.of(24, 3), size.of(20.0, 0.1), 200_000.0);
    let seconds = |job: u32| longest / 100.0 * 100f64.powf((f64::from(job) / f64::from(jobs - 1)).powi(2));
    let best = ((0..jobs).map(seconds).sum::<f64>() / 2.0).max(longest);
    // Each run has sites of its own, since jobs would otherwise follow their cached inputs.
    let run = |option| {
        let (network, mut samples) = (Network::new()?, Samples::default());
        for job in 0..jobs {
            let mut bytes = format!("{:.3}\n", seconds(job)).into_bytes();
            bytes.extend(noise(job.into(), (seconds(job) * bytes_per_second) as usize));
            network.world.write(&format!("in/{job:02}"), bytes);
        }
        let line = format!("space run {option} --each-file 'in/*' --shell -- 'sleep $(head -n 1 {{}})'");
        samples.time(|| network.sh(0, &line));
        Some(samples.median())
    };
    let (Some(by_size), Some(as_equal)) = (run(""), run("--effort 1")) else {
        return println!("  left out, since it needs root and iproute2");
    };
    println!(
        "  {jobs} jobs: {}; as if all were equal {}; at best {}",
        time(by_size),
        time(as_equal),
        time(best)
    );
    verdict("times the best possible", by_size / best, ..=1.05);
}
