//! The caches of takers and relays: what they save, and that a changed file never reaches a job.

use space_client::JobSpec;
use space_model::spec::{Creation, Input};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use test_support::relay::Relay;
use test_support::world::{World, noise, own_address, until};

const DAMAGED: &str = "is damaged, and is fetched anew";

/// Waits until there are so many, since damaged ones are removed in the background.
fn cached(world: &World, count: usize) -> Vec<PathBuf> {
    until("the cache has its files", || {
        let mut files = world.files_in("tmp");
        files.retain(|path| path.parent().is_some_and(|folder| folder.ends_with("cache")));
        Some(files).filter(|files| files.len() == count)
    })
}

/// Keeps the size and the time.
fn flip_a_bit(path: &Path) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let (before, mut byte) = (file.metadata().unwrap(), [0]);
    file.read_exact_at(&mut byte, before.len() / 2).unwrap();
    file.write_all_at(&[byte[0] ^ 1], before.len() / 2).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
}

#[test]
fn a_changed_file_or_list_of_files_is_fetched_anew() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let original = world.write("db/a", noise(1, 3 << 20));
    let run = || world.sh(&format!("space run --site-retries 0 --input db -- cmp db/a {original}")).ok();
    run();
    let damages: [fn(&Path); 3] = [
        flip_a_bit,
        |path| File::options().write(true).open(path).unwrap().set_len(9).unwrap(),
        |path| std::fs::remove_file(path).unwrap(),
    ];
    for damage in damages {
        cached(&world, 2).iter().for_each(|path| damage(path));
        run();
    }
    run();
    assert_eq!(world.read("t.log").matches(DAMAGED).count(), 6);
}

#[test]
fn nothing_of_a_changed_file_is_appended() {
    let world = World::new();
    let (_taker, client, bytes) = (world.taker("t", &[]), world.client(), noise(1, 2 << 20));
    let hash = client.put_bytes(bytes.clone()).unwrap().hash;
    let expected = world.write("expected", [b"start", &bytes[..]].concat());
    let mut job = JobSpec::program("cmp").args(["x", &expected]).input("x", "data:,start");
    job.files.inputs.push(Input::new("x", hash));
    (job.files.inputs[1].creation, job.recovery.site_retries) = (Creation::Append, Some(0));
    let run = || client.wait(client.submit([job.clone()]).unwrap().batch).unwrap().is_success();
    assert!(run());
    flip_a_bit(&cached(&world, 1)[0]);
    assert!(run() && world.read("t.log").contains(DAMAGED));
}

#[test]
fn a_relay_serves_no_byte_of_a_changed_file() {
    let (world, address, bytes) = (World::new(), own_address().to_string(), noise(1, 3 << 20));
    let _relay = world.taker("gate", &["--cpus", "0", "--relay-listen", &address]);
    let hash = world.client().put_bytes(bytes.clone()).unwrap().hash;
    // Unlike a taker, this client does not check the hash and ask again.
    let http = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let get = |start: usize| {
        let request = http.get(format!("http://{address}/v1/spaces/main/files/{hash}"));
        let request = request.bearer_auth(world.access().token).header("range", format!("bytes={start}-"));
        assert!(request.send().unwrap().bytes().unwrap() == bytes[start..]);
    };
    get(0);
    for start in [0, 700_001] {
        flip_a_bit(&cached(&world, 1)[0]);
        get(start);
    }
    get(0);
    assert_eq!(world.read("gate.log").matches(DAMAGED).count(), 2);
}

#[test]
fn a_cache_outlasts_its_taker_and_the_link_is_measured() {
    let world = World::new();
    let (relay, original) = (Relay::to(&world), world.write("db", noise(1, 8 << 20)));
    let start = || world.taker("t", &["--access", &relay.access]);
    let run =
        || world.sh(&format!("space run --input db --shell -- 'cmp db {original} && cat db >copy'")).ok();
    let taker = start();
    run();
    let link = until("the rates are reported", || {
        let link = world.space(&["takers", "--json"]).json()[0]["link"].clone();
        (link["download_rate"].is_number() && link["upload_rate"].is_number()).then_some(link)
    });
    assert!(link["download_rate"].as_f64().unwrap() > 1e5 && world.sh("space takers").ok().contains("/s"));
    drop(taker);
    let (_taker, before) = (start(), relay.down.bytes.load(SeqCst));
    run();
    assert!(before > 8 << 20 && relay.down.bytes.load(SeqCst) - before < 1 << 20);
}

#[test]
fn a_large_input_is_passed_on_without_a_copy_unless_a_job_has_changed_it() {
    let world = World::new();
    let (_taker, original) = (world.taker("t", &["--cpus", "1"]), world.write("db", noise(1, 8 << 20)));
    let script = format!(
        "cmp db {original} && stat -c %i.%w db && if [ {{}} = 3 ]; then printf x | dd of=db conv=notrunc; fi"
    );
    let printed = world.space(&["run", "--range", "1-5", "--input", "db", "--shell", "--", &script]).ok();
    let files: std::collections::BTreeSet<_> = printed.lines().collect();
    assert!(printed.lines().count() == 5 && files.len() < 5, "{printed}");
}

#[test]
#[ignore = "needs root and XFS"]
fn an_input_shares_its_blocks_with_the_cache_where_files_can_be_cloned() {
    let world = World::new();
    let original = world.write("db", noise(1, 8 << 20));
    world.sh("truncate -s 400M disk && mkfs.xfs -q disk && mkdir work").ok();
    let start = ["-m", "sh", "-c", "mount -o loop disk work && exec job-taker --work work \"$@\"", "sh"];
    let _taker = world.taker_as("t", world.command("unshare").args(start));
    let script =
        format!("cmp db {original} && filefrag -v db | grep -q shared && printf x | dd of=db conv=notrunc");
    for _ in 0..2 {
        world.space(&["run", "--input", "db", "--shell", "--", &script]).ok();
    }
    assert!(!world.read("t.log").contains(DAMAGED));
}

#[test]
#[ignore = "needs nginx"]
fn a_url_is_fetched_once_for_each_owner_until_its_etag_changes() {
    let (world, address) = (World::new(), own_address());
    let _nginx = world.nginx_with(address, "", "root web; access_log access combined;");
    world.enrol("site", "--role taker");
    let site = format!("cpus = 2\nshared_account = true\nstaging.hosts = ['{}']", address.ip());
    let _taker = world.taker("t", &["--access", "site.toml", "--config", &world.write("t.site", site)]);
    let run =
        format!("space run --range 1-6 --input http://{address}/db --shell -- 'wc -c <db # {{}}' | uniq");
    let downloads = |requests| {
        until("nginx has logged them", || (world.read("access").lines().count() == requests).then_some(()));
        world.read("access").matches("\" 200 ").count()
    };
    // A file that has changed in this very second is not cached.
    world.write("web/db", noise(1, 100_000));
    world.sh("touch -d '2 hours ago' web/db").ok();
    assert_eq!((&*world.sh(&run).ok(), downloads(6)), ("100000\n", 1));
    world.write("web/db", noise(2, 100_001));
    world.sh("touch -d '1 hour ago' web/db").ok();
    assert_eq!((&*world.sh(&run).ok(), downloads(12)), ("100001\n", 2));
    world.enrol("ann", "--role user");
    assert_eq!((&*world.sh_as("ann", &run).ok(), downloads(18)), ("100001\n", 3));
}
