//! A job succeeds only if all that it has left comes back whole.

use space_client::{Cause, Id};
use test_support::world::{World, until};

#[test]
fn a_job_whose_folder_is_removed_runs_again() {
    for option in ["", "--output f"] {
        let world = World::new();
        let _taker = world.taker("t", &["--work", world.path("work").to_str().unwrap()]);
        let code = format!("echo result >f; {}; {}", world.note("runs", "x"), world.gate("go"));
        world.sh(&format!("space submit {option} --retry-delay 10ms --shell -- '{code}'")).ok();
        world.words("runs", 1);
        world.sh("rm -rf work/*; touch go").ok();
        assert_eq!(world.sh("space wait 1 && space fetch 1 --into r && cat r/1/f").ok(), "result\n");
        let first = world.client().job(Id::Job(1, 1)).unwrap().history.remove(0);
        assert!(first.cause == Some(Cause::Staging) && first.reason.unwrap().contains("folder was removed"));
    }
}

#[test]
fn processes_that_a_job_leaves_finish_its_files() {
    let world = World::without_server();
    world.write(
        "commands",
        "seq 100000 > >(sort -r | gzip >out.gz)
        (echo start; sleep 1; echo end) >out.txt &
        (for i in 1 2 3 4; do sleep 1; echo $i >>out.txt; done) &
        sleep 600 >log &
        while sleep 0.2; do :; done &
        for i in 1 2 3 4; do echo $i; sleep 1; done | sort -r >$TMPDIR/x && mv $TMPDIR/x out.txt &
        (sleep 2; sleep 2; echo late >out.txt) &",
    );
    world.sh("space run --local -j7 --into r --commands commands").ok();
    assert_eq!(
        world.sh("zcat r/1/out.gz | wc -l; cat r/[2367]/out.txt").ok(),
        "100000\nstart\nend\n1\n2\n3\n4\n4\n3\n2\n1\nlate\n"
    );
}

#[test]
fn a_job_whose_file_we_cut_short_fails() {
    let world = World::without_server();
    let late = |file: &str| format!("echo >kept; (echo start; sleep 600; echo end) >{file} &");
    let outside = world.path("outside").display().to_string();
    let cases = [
        (vec![], late("out.txt"), 1, "still had out.txt open"),
        (vec![], late(&outside), 1, "outside open for writing"),
        (vec!["--output=kept"], late("out.txt"), 0, ""),
        (vec![], late("$TMPDIR/log"), 0, ""),
        (vec!["--time=1s"], "yes >/dev/null &".into(), 1, "time limit"),
    ];
    std::thread::scope(|scope| {
        for (number, (options, code, status, words)) in cases.iter().enumerate() {
            let (world, into) = (&world, format!("--into=r{number}"));
            scope.spawn(move || {
                world
                    .space(&[&["run", "--local", &into], &options[..], &["--shell", "--", code]].concat())
                    .ends(*status, words)
            });
        }
    });
    assert_eq!(world.read("r0/1/out.txt"), "start\n");
}

#[test]
fn shell_code_means_what_it_does_in_bash() {
    let world = World::without_server();
    world.write("commands", "(sleep 0.1; echo said; exit 3) &> t.log\nset -o pipefail; false | true\nfalse | true; cat <(echo {1..3})");
    let ran = world.sh("space run --local --json --into r --commands commands");
    let mut codes: Vec<_> =
        ran.json().iter().map(|job| (job["index"].as_i64(), job["exit_code"].as_i64())).collect();
    codes.sort();
    assert_eq!(codes, [(1, 3), (2, 1), (3, 0)].map(|(index, code)| (Some(index), Some(code))));
    assert_eq!(world.read("r/1/t.log"), "said\n");
    assert_eq!(world.sh("space run --local --shell -- 'source <(echo x={1..2}); echo $x'").ok(), "2\n");
}

#[test]
fn shell_code_waits_for_a_taker_that_has_the_feature() {
    let world = World::new();
    world.sh("space submit --shell -- true; space submit -- true").ok();
    let report = r#"{"takers":[{"name":"old","incarnation":"i","number":1,"state":"working","holding":[],"offer":{"resources":{"cpus":4}}}]}"#;
    let reply = reqwest::blocking::Client::new()
        .post(format!("{}/v1/spaces/main/exchange", world.access().url))
        .bearer_auth(world.access().token)
        .header("content-type", "application/json")
        .header("accept", "application/json")
        .body(report);
    let reply = reply.send().unwrap().text().unwrap();
    assert!(reply.contains(r#""2.1""#) && !reply.contains(r#""1.1""#), "{reply}");
    world.shows("space why 1", "the feature bash (upgrade its job-taker)");
}

#[test]
fn a_link_comes_back_as_its_content_or_fails_the_job_by_name() {
    let world = World::new();
    let (data, secret) = (world.write("data/big", "big\n"), world.write("private/secret", "s"));
    let _taker = world.site("t", &format!("staging.folders = [{:?}]", world.path("data")));
    let good = format!(
        "mkdir out; ln -s {data} out/x; echo t >$TMPDIR/t; ln -s $TMPDIR/t out/t; ln -s ../in out/in; ln -s out all"
    );
    world.write("in", "in\n");
    world.space(&["run", "--into=r", "--input=in", "--shell", "--", &good]).ok();
    assert_eq!(world.sh("cat r/1/out/* r/1/all/*; find r -type l").ok(), "in\nt\nbig\n".repeat(2));
    let private = world.path("private").display().to_string();
    for (target, words) in [
        (&*secret, "does not allow"),
        (&private, "does not allow"),
        ("nowhere", "No such file"),
        (".", "lies in"),
    ] {
        let code = format!("echo a >a.txt; ln -s {target} x");
        let run = |more: &[&str]| {
            world.space(&[&["run", "--site-retries=0"], more, &["--shell", "--", &code]].concat())
        };
        run(&[]).ends(1, "the output x cannot be stored").ends(1, words);
        run(&["--output=*.txt"]).ok();
        run(&["--output=**/*.txt"]).ok();
    }
    world
        .sh(&format!("space run --site-retries 0 --output x/secret --shell -- 'ln -s {private} x'"))
        .ends(1, "does not allow");
    world.sh(&format!("space run --site-retries 0 --output '*/a.txt' --shell -- 'mkdir d; touch d/a.txt; ln -s {private} x'")).ends(1, "does not allow");
    assert_eq!(world.sh("find results-* -type f ! -name a.txt ! -name 'std*'").ok(), "");
}

#[test]
fn a_declared_output_is_whole_and_of_this_job() {
    let world = World::without_server();
    world.write("old", "old");
    world.sh("space run --local --cwd . --output old -- true").ends(1, "was there before");
    world.sh("space run --local --into r --output '{a/b,c}/*/x' --shell -- 'mkdir -p a/b/d c/d; touch {a/b,c}/d/x'").ok();
    assert_eq!(world.sh("cd r/1; find . -name x | sort").ok(), "./a/b/d/x\n./c/d/x\n");
}

#[test]
fn an_input_that_is_edited_comes_back_whatever_its_size_and_time() {
    let world = World::without_server();
    for name in ["small", "same"] {
        world.write(name, "aaaa");
    }
    for name in ["large", "same-large"] {
        world.write(name, vec![b'a'; 1 << 20]);
    }
    let code = "for f in small large; do touch -r $f $TMPDIR/t; printf b | dd of=$f conv=notrunc; touch -r $TMPDIR/t $f; done";
    world.sh(&format!("space run --local --into r --input 's*' --input large --shell -- '{code}'")).ok();
    assert_eq!(world.sh("cd r/1; ls; head -qc2 small large").ok(), "large\nsmall\nstderr\nstdout\nbaba");
}

#[test]
fn more_files_than_can_be_listed_come_back_and_feed_later_jobs() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write(
        "flow.toml",
        r#"
        [[step]]
        name = "make"
        command = "mkdir d; cd d; for i in {1..10500}; do echo $i >$i; done; head -c 2000000 /dev/zero >large"
        [[step]]
        name = "sum"
        input = ["step:make/d/105*=some", "step:make/d/7=seven"]
        command = "cat seven; ls some/d | wc -l"
        "#,
    );
    world.sh("space submit flow.toml && space wait 1 && space fetch 1.1 --into r").ok();
    assert_eq!(
        world.sh("cd r/make; ls; ls d | wc -l; cat d/10500").ok(),
        "d\nstderr\nstdout\n10501\n10500\n"
    );
    assert_eq!(world.sh("space cat 1.2").ok(), "7\n12\n");
    assert_eq!(world.sh("space run --input job:1.1/d/9=nine -- cat nine").ok(), "9\n");
    let files = world.client().job(Id::Job(1, 1)).unwrap().files;
    assert_eq!(files.values().map(|file| file.packed).collect::<Vec<_>>(), [0, 10_500]);
}

#[test]
fn each_job_has_a_tmpdir_of_its_own() {
    let world = World::new();
    // Its jobs' folders lie on another disk than its own TMPDIR.
    let taker = world.taker("t", &["--cpus=2", "--work", world.path("work").to_str().unwrap()]);
    let meet = format!(
        "{}; until [ $(wc -l <{}) = 2 ]; do sleep 0.01; done",
        world.note("met", "x"),
        world.path("met").display()
    );
    let code = format!("ls -A $TMPDIR; echo {{}} >$TMPDIR/part; {meet}; cat $TMPDIR/part");
    assert_eq!(world.space(&["run", "--range=1-2", "--shell", "--", &code]).ok(), "1\n2\n");
    let names = world.sh("space run --range 1-9 --shell -- 'stat -c \"%a %n\" $TMPDIR; [ {} != 3 ] || rm -r $TMPDIR' | sort -u").ok();
    assert_eq!(
        names.lines().filter(|line| line.starts_with("700 ") && line.contains("/tmp/job-tmp-")).count(),
        9
    );
    until("they are removed", || (world.temporary().len() == 1).then_some(()));
    assert!(!world.path("results-1").exists());
    drop(taker);
    until("their parent is removed", || world.temporary().is_empty().then_some(()));
}

#[test]
fn thread_variables_follow_the_cores_unless_they_are_set() {
    let world = World::without_server();
    let show = |before: &str, options: &str| {
        let code = "echo $OMP_NUM_THREADS/$OPENBLAS_NUM_THREADS/$MKL_NUM_THREADS/$NUMBA_NUM_THREADS";
        world.sh(&format!("{before} space run --local -j4 {options} --shell -- '{code}'")).ok()
    };
    assert_eq!(show("", "--cpus 1"), "1/1/1/1\n");
    assert_eq!(show("", "--cpus 3 --env MKL_NUM_THREADS=2"), "3/3/2/3\n");
    assert_eq!(show("", "--env OMP_NUM_THREADS=4"), "4/4/4/1\n");
    assert_eq!(show("OMP_NUM_THREADS=5", "--cpus 2"), "5///2\n");
}

#[test]
#[ignore = "needs Python"]
fn a_job_is_not_killed_for_memory_that_it_shares_or_maps() {
    let world = World::without_server();
    world.write(
        "job.py",
        "import mmap, multiprocessing, subprocess, sys, time
held = b'x' * (200 << 20)
for _ in range(10):
    with multiprocessing.get_context('fork').Pool(4) as pool:
        pool.map(time.sleep, [0.05] * 4)
    subprocess.run('true')
with open(sys.argv[1], 'rb') as file:
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    sum(mapped[at] for at in range(0, len(mapped), 4096))
    time.sleep(0.3)
",
    );
    world.sh("truncate -s 300M data; space run --local --memory 300M --input job.py -- python3 job.py $PWD/data").ok();
    world
        .sh("space run --local --memory 150M --input job.py -- python3 job.py $PWD/data")
        .ends(1, "memory limit");
}
