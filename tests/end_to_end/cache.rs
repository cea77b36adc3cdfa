//! Cached files that were changed, at a taker and at a relay.

use space_client::JobSpec;
use space_model::spec::{Creation, Input};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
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
