//! Files in and out.

use space_client::JobSpec;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering::SeqCst;
use test_support::relay::Relay;
use test_support::world::{World, noise, until};

const MEGABYTE: u64 = 1 << 20;

#[test]
fn modes_and_folders_survive_and_only_new_files_come_back() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write("job.sh", "#!/bin/sh\nset -e; tool/bin/x; ls -d tool/empty; cat a.dat renamed; echo B >b.dat; mkdir -p out/deep out/empty; cp tool/bin/x out/deep; echo $SET");
    world.sh("mkdir -p tool/bin tool/empty; printf '#!/bin/sh\\necho tool\\n' >tool/bin/x; chmod 750 tool/bin/x; echo a >a.dat; echo b >b.dat").ok();
    let run = "space run --input tool --input '*.dat' --input \"$PWD/a.dat=renamed\" --setup 'export SET=set' --into saved -- ./job.sh";
    assert_eq!(world.sh(run).ok(), "tool\ntool/empty\na\na\nset\n");
    assert_eq!(
        world.sh("cd saved/1; find . -type f -o -empty | sort").ok(),
        "./b.dat\n./out/deep/x\n./out/empty\n./stderr\n./stdout\n"
    );
    assert_eq!(
        std::fs::metadata(world.path("saved/1/out/deep/x")).unwrap().permissions().mode() & 0o777,
        0o750
    );

    world.write("saved/1/b.dat", "X\n");
    assert_eq!(
        world.space(&["fetch", "1", "--into", "saved", "--json", "--overwrite"]).json()[0]["written"],
        1
    );
    assert_eq!(world.read("saved/1/b.dat"), "B\n");
    world.sh("space run --setup false -- true").ends(1, "a setup line failed");
    world.sh("space submit --input a.dat=x --input b.dat=x -- true").ends(2, "two different inputs");
    world
        .sh("space run --param a=a --param b=b --input {a}.dat=x{a} --input {b}.dat=xa -- true")
        .ends(1, "two different inputs");
    world.sh("space submit --input nothing -- true").ends(2, "the input nothing");
}

#[test]
fn a_missing_output_fails_its_job_by_name_and_folders_can_be_kept() {
    let world = World::new();
    let _taker = world.taker("t", &["--keep-failed", "--work", "work"]);
    world
        .sh("space run --output '*.log' --output result.txt --shell -- 'touch a.log scratch'")
        .ends(1, "result.txt is missing");
    world.sh("space run --output d --shell -- 'mkdir d; touch d/f scratch; chmod 500 d'").ok();
    assert!(world.path("results-1/1/a.log").exists() && world.path("results-2/1/d/f").exists());
    assert_eq!(
        world.sh("find work -type f ! -name lock ! -name id | sed 's|-[0-9a-f]*/|/|' | sort").ok(),
        "work/failed/1.1/a.log\nwork/failed/1.1/scratch\n"
    );
}

#[test]
fn no_name_or_link_leads_outside() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let secret = world.write("private/secret", "s");
    world.sh(&format!("space submit --input {secret}=../x -- true")).ends(2, "stays inside");
    world
        .sh(&format!("space run --retry-delay 1ms --param n=../x --input {secret}={{n}} -- true"))
        .ends(1, "stays inside");
    world.sh("space run --into all --shell -- 'echo x >secret'").ok();
    world.sh("space run --param n=.. --into up --as {n} -- echo {n}").ends(2, "stays inside");
    world.sh("mkdir linked; ln -s ../private linked/1; space fetch 2 --into linked").ends(2, "is a link");
    assert_eq!(world.sh("ls private").ok(), "secret\n");
}

#[test]
fn a_shared_input_moves_once_and_cannot_be_spoilt() {
    let world = World::new();
    let (to_taker, to_client) = (Relay::to(&world), Relay::to(&world));
    let _taker = world.taker("t", &["--cpus", "4", "--access", &to_taker.access]);
    let original = world.write("db", noise(1, 4 << 20));
    for _ in 0..2 {
        let code = format!("cmp db {original} && echo spoilt >>db && rm db");
        world
            .space(&[
                "run",
                "--access",
                &to_client.access,
                "--range",
                "1-10",
                "--input",
                "db",
                "--shell",
                "--",
                &code,
            ])
            .ok();
    }
    assert_eq!(
        [to_client.up.bytes.load(SeqCst) / MEGABYTE, to_taker.down.bytes.load(SeqCst) / MEGABYTE],
        [4, 4]
    );
}

#[test]
fn the_cache_is_bounded() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "1", "--config", &world.write("site", "cache = '250K'")]);
    (0..10).for_each(|seed| drop(world.write(&format!("in/{seed}"), noise(seed, 100 << 10))));
    world.space(&["run", "--each-file", "in", "--", "test", "-s", "{}"]).ok();
    assert_eq!(
        world.files_in("tmp").iter().filter(|path| path.metadata().unwrap().len() == 100 << 10).count(),
        2
    );
}

#[test]
fn broken_transfers_resume() {
    let world = World::new();
    let relays = [Relay::to(&world), Relay::to(&world)];
    let _taker = world.taker("t", &["--access", &relays[0].access]);
    let flows = || relays.iter().flat_map(|relay| [&relay.up, &relay.down]);
    flows().for_each(|flow| flow.break_at.store(48 * MEGABYTE, SeqCst));
    world.write("in", noise(2, 64 << 20));
    world.sh(&format!("space run --access {} --input in --into out --shell -- 'cat in in | head -c -1 | tail -c 64M >copy'", relays[1].access)).ok();
    world.sh("cat in in | head -c -1 | tail -c 64M | cmp - out/1/copy").ok();
    // Starting again would make 112. What sockets held when the connection broke is sent twice.
    let sent: Vec<u64> = flows().map(|flow| flow.bytes.load(SeqCst) / MEGABYTE).collect();
    assert!(sent.iter().all(|megabytes| (64..100).contains(megabytes)), "{sent:?}");
}

#[test]
fn damage_is_found_by_its_hash() {
    let world = World::new();
    let (_taker, client) = (world.taker("t", &[]), world.client());
    let hash = client.put_bytes(noise(3, 50_000)).unwrap().hash;
    std::fs::write(world.stored(&hash), noise(4, 50_000)).unwrap();
    let mut job = JobSpec::program("true").input("x", &hash);
    job.recovery.retry_delay_seconds = Some(0.001);
    client.submit([job]).unwrap();
    world.space(&["wait", "1"]).ends(1, "1 failed");
    assert!(world.space(&["why", "1"]).ok().contains("do not match its hash"));
    assert_eq!(
        client.submit([JobSpec::program("true").input("x", "0".repeat(64))]).unwrap_err().status(),
        Some(400)
    );
}

#[test]
fn results_and_named_data_become_inputs_on_the_server() {
    let world = World::new();
    let (_taker, relay) = (world.taker("t", &[]), Relay::to(&world));
    world.sh("space wait $(space submit --range 1-3 --shell -- 'echo {}; mkdir d; seq 500000 >d/big')").ok();
    let merge = "--input job:1/stdout=parts --input job:1.2/d --input job:1.3/stdout=last --shell -- 'cat parts/*/stdout last; wc -l <d/big'";
    assert_eq!(
        world.sh(&format!("space run --access {} {merge}", relay.access)).ok(),
        "1\n2\n3\n3\n500000\n"
    );
    assert!(relay.up.bytes.load(SeqCst) + relay.down.bytes.load(SeqCst) < MEGABYTE);

    world.write("set/sub/a", "a\n");
    world.sh("space data put set set && space data put big job:1.1/d/big").ok();
    assert_eq!(
        world.sh("space run --input data:set --input data:big=b --shell -- 'cat set/sub/a; tail -1 b'").ok(),
        "a\n500000\n"
    );
    assert_eq!(
        world.sh("space data get set copy && cat copy/sub/a && space data get big - | wc -l").ok(),
        "a\n500000\n"
    );
    world.sh("space data rm set && space submit --input data:set -- true").ends(3, "no data is named");
    assert_eq!(world.space(&["data", "list", "--json"]).json().len(), 1);
}

#[test]
fn follow_shows_a_running_jobs_output_once() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world
        .space(&[
            "submit",
            "--range",
            "1-2",
            "--shell",
            "--",
            &format!("echo early{{}}; {}; seq 3000", world.gate("go")),
        ])
        .ok();
    let seen = std::fs::File::create(world.path("seen")).unwrap();
    let mut follow =
        world.spawn(world.command("space").args(["cat", "1", "--follow"]).stdout(seen), "follow.log");
    until("the first line shows", || (world.read("seen") == "early1\n").then_some(()));
    world.write("go", "");
    assert_eq!(follow.exit_code(), Some(0));
    assert_eq!(world.read("seen"), world.space(&["cat", "1"]).ok());
}

#[test]
fn cat_follows_each_job_once_although_others_are_purged() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let gated = format!("echo 5; {}; echo more", world.gate("go"));
    world.sh("space submit --open --range 1-4 -- echo {} && space wait 1.1-4 && space purge 1.2").ok();
    let seen = std::fs::File::create(world.path("seen")).unwrap();
    let mut follow =
        world.spawn(world.command("space").args(["cat", "1", "--follow"]).stdout(seen), "follow.log");
    world.words("seen", 3);
    world.space(&["purge", "1.1-4"]).ok();
    world.space(&["submit", "--append", "1", "--shell", "--", &gated]).ok();
    world.words("seen", 4);
    world.sh("touch go && space submit --append 1 -- echo 6 && space close 1").ok();
    assert_eq!((follow.exit_code(), &*world.read("seen")), (Some(0), "1\n3\n4\n5\nmore\n6\n"));
}

#[test]
fn an_input_does_not_come_back_and_a_swept_program_is_staged() {
    let world = World::without_server();
    world.write("db/a", "a\n");
    world.write("x.sh", "#!/bin/sh\ncat db/a in/a");
    let ran = world.sh("space run --local --param p=x --input db --input db/a=in/ -- ./{p}.sh");
    assert!(!world.path("results-1").exists(), "{ran:?}");
    assert_eq!(ran.ok(), "a\na\n");
}

#[test]
#[ignore = "needs root and setpriv"]
fn what_cannot_be_read_costs_no_other_file() {
    let world = World::new();
    let mut without_rights = world.command("setpriv");
    without_rights.args(["--bounding-set", "-dac_override,-dac_read_search", "job-taker"]);
    let _taker = world.taker_as("t", &mut without_rights);
    for closing in ["touch x; chmod 0 x", "mkdir x; chmod 0 x", "mkdir x; touch x/y; chmod 600 x"] {
        let job = format!("--shell -- 'echo kept >good; {closing}'");
        world
            .sh(&format!("rm -rf out; space run --retry-delay 1ms --into out {job}"))
            .ends(1, "the output x cannot be stored");
        assert_eq!(world.read("out/1/good"), "kept\n");
        world.sh(&format!("space run --output 'g*' {job}")).ok();
    }
}

#[test]
#[ignore = "needs nginx"]
fn a_proxy_that_has_lost_its_server_costs_no_output() {
    let (world, address) = (World::new(), test_support::world::own_address());
    let (statuses, server) = (["404", "403", "405"], world.address);
    let away = statuses.map(|status| format!("if (-f {}) {{ return {status}; }}", world.write(status, "")));
    let files = format!("location ~ /(files|uploads) {{ {} proxy_pass http://{server}; }}", away.concat());
    let _nginx =
        world.nginx_with(address, "", &format!("{files} location / {{ proxy_pass http://{server}; }}"));
    world.write("proxy.toml", format!("url = 'http://{address}'\ntoken = '{}'", world.access().token));
    let _taker = world.taker("t", &["--access", "proxy.toml"]);
    world.sh("space submit --at-most-once -- seq 9999").ok();
    for status in statuses {
        world.shows("cat t.log", &format!("HTTP {status}"));
        std::fs::remove_file(world.path(status)).unwrap();
    }
    assert_eq!(world.sh("space wait 1 >&2 && space cat 1 | tail -n 1").ok(), "9999\n");
}

#[test]
fn a_glob_that_ends_in_two_stars_means_every_file_below() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    for name in ["db/.hidden", "db/a", "db/sub/deep/a", "db/sub/x"] {
        world.write(name, format!("{name}\n"));
    }
    let staged =
        |input: &str| world.sh(&format!("space run --input {input} --shell -- 'find . -type f | sort'")).ok();
    let all = "./db/.hidden\n./db/a\n./db/sub/deep/a\n./db/sub/x\n";
    assert_eq!(staged("'db/**'"), all);
    assert_eq!(staged("'./db/**=to'"), all.replace("db", "to"));
    assert_eq!(staged("\"$PWD/db/**\""), all.replace("db/", ""));
    assert_eq!(world.sh("space run --each-file 'db/**' -- cat {}").ok(), all.replace("./", ""));
    world.sh("ln -s nowhere db/broken; ln -s .. db/sub/circle").ok();
    assert_eq!(staged("'db/**/a' --input 'd?/.h*'"), "./db/.hidden\n./db/a\n./db/sub/deep/a\n");
}

#[test]
fn files_that_a_glob_matches_keep_their_names_or_are_refused_by_name() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let names = ["${}.fa", "q1.fa", "q{#}{.fa", "q{}.fa", "{{n}}.fa"];
    for name in names {
        world.write(&format!("g/{name}"), format!("{name}\n"));
    }
    let listed = |folder: &str| names.map(|name| format!("{folder}/{name}:{name}\n")).concat();
    let run =
        |options: &str| world.sh(&format!("space run {options} --shell -- 'grep -r . | LC_ALL=C sort'")).ok();
    assert_eq!(run("--input 'g/*'"), listed("g"));
    assert_eq!(run("--range 1-1 --input 'g/*'"), listed("g"));
    assert_eq!(run("--param n=7 --input 'g/*=in{n}'"), listed("in7"));
    assert_eq!(run("--each-file 'g/*'"), listed("g"));
    world.sh("space retry 2 --input 'g/q?}.fa'").ends(2, "g/q{}.fa");

    world.sh(r#"touch "$(printf 'g/bad\377.txt')""#).ok();
    assert_eq!(run("--input 'g/*.fa'"), listed("g"));
    for options in ["--input 'g/*'", "--input 'g/**'", "--each-file 'g/*'", "--each-file g"] {
        world.sh(&format!("space submit {options} -- true")).ends(2, "g/bad\u{fffd}.txt is not UTF-8");
    }
    assert_eq!(world.client().batches().count(), 5);
}

#[test]
fn fetch_saves_all_that_is_intact_and_names_the_rest() {
    let world = World::new();
    let (_taker, client) = (world.taker("t", &[]), world.client());
    world.sh("space submit --range 1-5 --shell -- 'seq {} 200000 >big; echo {}' && space wait 1").ok();
    let stored = |index| {
        world.stored(client.job(space_client::Id::Job(1, index)).unwrap().files["big"].hash.as_ref().unwrap())
    };
    let open = |index| std::fs::File::options().write(true).open(stored(index)).unwrap();
    std::fs::remove_file(stored(1)).unwrap();
    std::io::Write::write_all(&mut open(2), b"X").unwrap();
    open(3).set_len(1000).unwrap();
    open(4).set_len(700_000).unwrap();
    let ran = world.sh("space fetch 1 --into out").ends(3, "4 files could not be saved");
    for index in 1..=4 {
        assert!(ran.stderr.contains(&format!("big of job 1.{index} ")), "{ran:?}");
        assert_eq!(world.sh(&format!("ls -A out/{index}")).ok(), "stderr\nstdout\n");
    }
    assert_eq!((world.read("out/5/big").lines().count(), &*world.read("out/1/stdout")), (199_996, "1\n"));
}
