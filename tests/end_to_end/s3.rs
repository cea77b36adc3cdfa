//! The file store and staging, against SeaweedFS.

use crate::servers::Servers;
use rustix::process::Signal;
use std::net::SocketAddr;
use test_support::world::{Process, World, noise, own_address, until};

struct Seaweed {
    address: SocketAddr,
    world: World,
    process: Process,
}

impl Seaweed {
    /// With the bucket `data`.
    fn start() -> Self {
        let (world, address) = (World::without_server(), SocketAddr::new(own_address().ip(), 8333));
        let users = r#"{"identities":[{"name":"all","credentials":[{"accessKey":"key","secretKey":"secret"}],"actions":["Admin","Read","Write","List"]}]}"#;
        let ip = address.ip();
        let options = format!(
            "server -dir=. -ip={ip} -ip.bind={ip} -master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=64 -volume.max=30 -s3 -s3.config=users.json"
        );
        world.write("users.json", users);
        let mut command = world.command("weed");
        let process = world.spawn(
            command
                .env("PATH", std::env::var_os("PATH").unwrap())
                .args(options.split(' '))
                .stdout(std::process::Stdio::null()),
            "weed.log",
        );
        let seaweed = Self { address, world, process };
        until("the bucket can be written to", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            seaweed.curl("-X PUT", "data");
            seaweed.curl("-T users.json", "data/first")
        });
        seaweed
    }

    fn curl(&self, options: &str, path: &str) -> Option<String> {
        let signed =
            "--aws-sigv4 aws:amz:us-east-1:s3 -u key:secret -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD'";
        let ran =
            self.world.sh(&format!("curl -sf -m 10 {signed} {options} 'http://{}/{path}'", self.address));
        (ran.code == Some(0)).then_some(ran.stdout)
    }

    fn variables(&self) -> [(String, String); 3] {
        [
            ("AWS_ENDPOINT_URL", &*format!("http://{}", self.address)),
            ("AWS_ACCESS_KEY_ID", "key"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
        ]
        .map(|(name, value)| (name.into(), value.into()))
    }

    fn count(&self, prefix: &str) -> usize {
        self.curl("", &format!("data?list-type=2&prefix={prefix}")).unwrap().matches("<Key>").count()
    }
}

fn holds_the_files_of_one_server(seaweed: &Seaweed) {
    let mut world = World::without_server();
    let files = ["--files", "s3://data/one"];
    world.sh("space-server --listen 127.0.0.1:0 --files s3://data/one").ends(2, "AWS_ACCESS_KEY_ID");
    world.env.extend(seaweed.variables());
    world.start_server(&files);
    let _taker = world.taker("t", &[]);
    // This one goes in parts.
    world.write("folder/large", noise(1, 20 << 20));
    world.sh("space run --input folder --into out --shell -- 'tail -c +2 folder/large >less; seq 9999' >/dev/null").ok();
    world
        .sh("tail -c +2 folder/large | cmp - out/1/less && space-server backup --files s3://data/one all")
        .ok();
    assert_eq!(seaweed.count("one"), 1 + 4);
    world.sh("space purge 1").ok();
    until("only the mark is left", || (seaweed.count("one") == 1).then_some(()));
    world.server = None;
    world.sh("space-server --listen 127.0.0.1:0").ends(2, "--files");
    world.sh("space-server --data other restore all && space-server --data other check").ends(0, "4 files");
    world
        .sh("space-server --data other --listen 127.0.0.1:0 --files s3://data/one")
        .ends(2, "backup and restore");
}

fn is_a_source_and_a_target(seaweed: &Seaweed) {
    let mut world = World::new();
    world.env.extend(seaweed.variables());
    let own = world.taker("own", &[]);
    let mut job =
        space_client::JobSpec::shell("mkdir -p out/deep; echo 1 >out/x; echo 2 >out/deep/y").output("out");
    (job.files.outputs[0].target, job.files.outputs[0].literal) = (Some("s3://data/a%20b/".into()), true);
    assert_eq!(world.client().wait(world.client().submit([job]).unwrap().batch).unwrap().succeeded, 1);
    assert_eq!(seaweed.curl("", "data/a%20b/deep/y").as_deref(), Some("2\n"));
    let reading = "space run --input 's3://data/a b=all' --input 's3://data/a b/x' --shell -- 'cat all/deep/y x; env | grep -c AWS; true'";
    assert_eq!(world.sh(reading).ok(), "2\n1\n0\n");
    for key in ["marked/", "marked/folder/", "marked/file"] {
        seaweed.curl("-X PUT", &format!("data/{key}")).unwrap();
    }
    world.sh("space run --input s3://data/marked/ -- test -d marked/folder -a -f marked/file").ok();
    world.sh("space run --retry-delay 1ms --input s3://data/none -- true").ends(1, "nothing of that name");
    drop(own);
    let _site = world.site("site", "staging.buckets = ['other']");
    world.sh(reading).ends(1, "does not allow staging with the bucket");
}

#[test]
fn a_folder_that_no_bucket_can_have_is_refused() {
    World::without_server()
        .sh("space-server --listen 127.0.0.1:0 --files s3://data/a//b")
        .ends(2, "is empty");
}

#[test]
#[ignore = "needs SeaweedFS, PostgreSQL and curl"]
fn s3_holds_files_and_an_outage_of_it_loses_none() {
    let seaweed = Seaweed::start();
    holds_the_files_of_one_server(&seaweed);
    is_a_source_and_a_target(&seaweed);

    let (mut servers, relay) = (Servers::planned(2), test_support::relay::Relay::to_address(seaweed.address));
    servers
        .world
        .env
        .extend(seaweed.variables().into_iter().chain([("AWS_ENDPOINT_URL".into(), relay.url.clone())]));
    servers.options[0] = "--files=s3://data/several".into();
    servers.started().under_load(|servers, progress| {
        let failures = |servers: &Servers| {
            [0, 1]
                .map(|number| servers.world.read(&format!("server{number}.log")))
                .concat()
                .matches("file store fails")
                .count()
        };
        relay.cut.store(true, std::sync::atomic::Ordering::SeqCst);
        seaweed.process.signal(Signal::STOP);
        until("uploads fail", || (failures(servers) > 0).then_some(()));
        // What needs no file goes on meanwhile.
        servers.client().write("<meanwhile/>").unwrap();
        let owner = servers.owner();
        servers.start(owner);
        servers.all[owner].process = None;
        relay.cut.store(false, std::sync::atomic::Ordering::SeqCst);
        until("the other has taken over", || (servers.owner() != owner).then_some(()));
        seaweed.process.signal(Signal::CONT);
        progress();
    });
}
