//! A taker's machine loses power while results wait for the server, and its temporary folder is emptied at boot.

use super::disk::{Crash, Disk, Image};
use super::points::{Checked, Outcome, Run, checks_all, sample};
use super::trace::{self, Call};
use rustix::process::Signal;
use space_client::Id;
use std::path::PathBuf;
use test_support::world::{Process, World, until};

const SAFE: &str = "a result is safe in the spool";
/// The lines of each job's output. The second is too large to travel with its result.
const LINES: [usize; 2] = [3, 9999];

fn state_folder(world: &World) -> PathBuf {
    world.data().with_file_name("state")
}

fn boot(world: &World, image: &Image) {
    until("the temporary folder is empty", || {
        world.sh(r#"rm -rf "$TMPDIR"/* t.log"#).code.filter(|code| *code == 0)
    });
    image.write(&state_folder(world));
}

fn await_log(world: &World, words: &str, count: usize) {
    until(&format!("the taker logs {words:?}"), || {
        (world.read("t.log").matches(words).count() >= count).then_some(())
    });
}

fn start_traced(world: &World, disk: &Disk) -> Process {
    boot(world, &disk.image(Crash::Kill));
    let mut strace = world.command("strace");
    world.spawn(
        strace.args(trace::arguments(&world.path("trace"))).args(["job-taker", "--name", "t", "--cpus", "2"]),
        "t.log",
    )
}

fn is_safe(call: &Call) -> bool {
    matches!(call, Call::Output(line) if String::from_utf8_lossy(line).contains(SAFE))
}

/// Each result that the log calls safe is an acknowledgement.
fn finish(world: &World, mut strace: Process, disk: Disk) -> Run {
    trace::end(&mut strace, Signal::KILL);
    let calls = trace::read(&world.path("trace"), &state_folder(world));
    let acknowledgements =
        (1..).zip(&calls).filter(|(_, call)| is_safe(call)).map(|(count, _)| count).collect();
    Run::new(disk, calls, acknowledgements, &state_folder(world))
}

/// The results that were safe must arrive, and none may arrive cut.
fn deliver(world: &mut World, image: &Image, safe: usize, checked: &Checked) -> Outcome {
    if !checked.is_new(image, safe) {
        return Ok(());
    }
    world.sh(&format!("rm -r {0} && cp -a waiting {0}", world.data().display())).ok();
    world.start_server(&[]);
    boot(world, image);
    let (mut taker, client) = (world.taker("t", &[]), world.client());
    (1..=safe as u64).for_each(|job| {
        _ = client.status_within(Id::Job(1, job), std::time::Duration::from_secs(30)).unwrap()
    });
    taker.signal(Signal::TERM);
    assert_eq!(taker.exit_code(), Some(0));
    for (number, lines) in (1..).zip(LINES) {
        let job = client.job(Id::Job(1, number as u64)).unwrap();
        let output = client.bytes(job.stdout.as_ref()).unwrap();
        let is_whole = job.succeeded()
            && output == String::from_iter((1..=lines).map(|line| format!("{line}\n"))).as_bytes();
        (is_whole || number > safe && !job.succeeded()).then_some(()).ok_or_else(|| format!("{job:?}"))?;
    }
    world.server = None;
    Ok(())
}

#[test]
#[ignore = "needs strace"]
fn a_result_that_is_safe_in_the_spool_arrives_after_any_crash_point() {
    let (mut world, disk, [checked, taken_over]) =
        (World::new(), Disk::with(&Image::default()), [(); 2].map(|()| Checked::default()));
    let strace = start_traced(&world, &disk);
    let command =
        |lines| format!("{}; {}; seq {lines}\n", world.note("runs", "x"), world.gate(&format!("go{lines}")));
    world.write("commands", LINES.map(command).concat());
    world.sh("space submit --at-most-once --commands commands").ok();
    world.words("runs", 2);
    world.server = None;
    world.sh(&format!("rm {0}/store/reserve && cp -a {0} waiting", world.data().display())).ok();
    for (count, lines) in (1..).zip(LINES) {
        world.write(&format!("go{lines}"), "");
        await_log(&world, SAFE, count);
    }
    // A write that is killed before strace has seen it return is missing from the trace.
    until("the trace has both", || {
        let calls = trace::read(&world.path("trace"), &state_folder(&world));
        (calls.iter().filter(|call| is_safe(call)).count() == 2).then_some(())
    });
    let run = finish(&world, strace, disk);
    assert_eq!(run.acknowledgements.len(), 2);

    let mut points = run.share(4, 3);
    points.extend(run.points().into_iter().filter(|point| point.calls == run.acknowledgements[1]));
    for point in &points {
        let (disk, safe) = (run.disk_after(point.calls), point.acknowledged);
        let image = disk.image(point.crash);
        deliver(&mut world, &image, safe, &checked)
            .unwrap_or_else(|failure| panic!("{}", run.describe(*point, failure)));
        // The next taker moves the results into a folder of its own, while the server is still away.
        if safe > 0 && taken_over.is_new(&image, (safe, point.crash == Crash::Kill)) {
            let disk = disk.after(point.crash);
            let strace = start_traced(&world, &disk);
            await_log(&world, "spooled=", 1);
            let takeover = finish(&world, strace, disk);
            let count = if checks_all() && point.crash == Crash::Kill { usize::MAX } else { 3 };
            for point in sample(takeover.points(), count, point.calls as u64) {
                let image = takeover.disk_after(point.calls).image(point.crash);
                deliver(&mut world, &image, safe, &checked)
                    .unwrap_or_else(|failure| panic!("{}", takeover.describe(point, failure)));
            }
        }
    }
    println!(
        "spool: {} crash points, {} takeovers, {} different states",
        points.len(),
        taken_over.count(),
        checked.count()
    );

    // Without the sync of the large output, it arrives cut or not at all.
    let mut unsynced = run.clone();
    let is_output = |call: &&mut Call| matches!(call, Call::Sync(path, _) if path.file_name().is_some_and(|name| name.len() == 64));
    assert_eq!(
        unsynced.calls.iter_mut().filter(is_output).map(|call| *call = Call::Output(Vec::new())).count(),
        1
    );
    assert!(
        deliver(&mut world, &unsynced.disk_after(run.calls.len()).image(Crash::LoseAll), 2, &checked)
            .is_err()
    );
}
