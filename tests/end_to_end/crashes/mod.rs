//! Kills and power cuts at each call to the file system, and again during the recovery from each.
//!
//! The real program runs once under strace. Its calls are replayed into a model of a disk, and what a crash
//! can leave there is written out for the program to start on. A seeded share of the crash points is checked, and
//! `CRASHES=all cargo test --release --test end_to_end crashes -- --include-ignored --nocapture` checks all.

mod disk;
mod kills;
pub mod model;
mod points;
mod rig;
mod spool;
mod trace;

use disk::{Crash, Disk, Image};
use model::{State, Step, expect, states};
use points::{Checked, Outcome, Point, Run, check_each, checks_all, sample, share};
use rig::Rig;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use trace::Call;

/// They split and empty leaves, and make records of each kind: in a bundle, apart from it, and in pieces.
fn steps() -> Vec<Step> {
    use Step::*;
    vec![
        Write(0..40, 100),
        Store(0),
        Submit(3, 17_000),
        Lease,
        Finish(2000),
        Write(40..41, 7000),
        Lease,
        Finish(10),
        Take(41),
        Submit(2, 100),
        Cancel(1),
        Store(1),
        Write(41..43, 4000),
        Purge(1),
        MentionFiles,
        Write(43..44, 6000),
        Write(44..45, 10),
    ]
}

/// The run of a server from its first start on, and the model's state after each of its acknowledgements.
fn first_run() -> (Run, Vec<State>) {
    let (run, state) = Rig::new().record_server(Disk::with(&Image::default()), &steps()).unwrap();
    assert!(state.is_empty());
    (run, states(state, &steps()))
}

/// The states that may be found at a point: that which was acknowledged, and that which was under way.
fn allowed(states: &[State], point: Point) -> &[State] {
    &states[point.acknowledged.saturating_sub(1)..states.len().min(point.acknowledged + 1)]
}

fn assert_logs(run: &Run, least: usize, events: &[&str]) {
    for event in events {
        let tells = |call: &&Call| matches!(call, Call::Output(line) if String::from_utf8_lossy(line).contains(event));
        assert!(run.calls.iter().filter(tells).count() >= least, "the run has not {event} {least} times");
    }
}

fn restart(rig: &Rig, image: &Image, allowed: &[State], checked: &Checked) -> Outcome {
    if checked.is_new(image, allowed) {
        image.write(&rig.root());
        rig.restart_twice(allowed)?;
    }
    Ok(())
}

/// Has a server recover and write again, and crashes it at so many points of that. After a kill, a power cut can
/// still take what the first server had not synced.
fn crash_the_recovery(rig: &Rig, disk: Disk, before: &[State], checked: &Checked, count: usize) -> Outcome {
    let steps = [Step::Write(900..901, 10)];
    let (run, state) = rig.record_server(disk, &steps)?;
    expect(&state, before)?;
    let states = states(state, &steps);
    sample(run.points(), count, run.calls.len() as u64).into_iter().try_for_each(|point| {
        let allowed = if point.acknowledged == 0 { before } else { allowed(&states, point) };
        restart(rig, &run.disk_after(point.calls).image(point.crash), allowed, checked)
            .map_err(|failure| run.describe(point, failure))
    })
}

#[test]
#[ignore = "needs strace"]
fn a_power_cut_after_a_killed_first_start_leaves_a_store_that_opens() {
    let ((run, states), rig, checked) = (first_run(), Rig::without_merges(), Checked::default());
    let names_format = |call: &Call| matches!(call, Call::Rename(_, to) if to.ends_with("store/format"));
    let killed = run.disk_after(run.calls.iter().position(names_format).unwrap() + 1);
    let (next, _) = rig.record_server(killed, &[]).unwrap();
    let makes_sled = |call: &Call| matches!(call, Call::MakeFolder(path) if path.ends_with("store/sled"));
    let disk = next.disk_after(next.calls.iter().position(makes_sled).unwrap() + 1);
    (0..12)
        .try_for_each(|seed| restart(&rig, &disk.image(Crash::Tear(seed)), &states[..1], &checked))
        .unwrap();
    assert!(checked.count() > 1);
}

#[test]
#[ignore = "needs strace"]
fn a_server_loses_nothing_at_any_crash_point() {
    let ((run, states), [checked, recovered]) = (first_run(), [(); 2].map(|()| Checked::default()));
    assert_logs(&run, 2, &["merged the journal", "trimmed the journal", "reopened sled"]);
    assert_logs(&run, 1, &["freed sled's unused slots"]);
    let (points, done) = (run.share(40, 1), AtomicUsize::new(0));
    let outcome = check_each(&run, &points, Rig::new, |rig, point| {
        let (disk, allowed) = (run.disk_after(point.calls), allowed(&states, point));
        let image = disk.image(point.crash);
        restart(rig, &image, allowed, &checked)?;
        if recovered.is_new(&image, (allowed, point.crash == Crash::Kill)) {
            crash_the_recovery(rig, disk.after(point.crash), allowed, &checked, 2)?;
            // That recovery goes on to merge, which has hundreds of points. Here each point of the start itself is tried.
            if point.crash == Crash::Kill && checks_all() {
                crash_the_recovery(&Rig::without_merges(), disk, allowed, &checked, usize::MAX)?;
            }
        }
        if checks_all() && done.fetch_add(1, Relaxed) % 100 == 0 {
            println!("server: {done:?} of {} crash points", points.len());
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    println!(
        "server: {} crash points, {} recoveries, {} different states",
        points.len(),
        recovered.count(),
        checked.count()
    );
}

/// Once its log has 64 KiB, sled makes a new snapshot on a thread of its own, while merges go on.
#[test]
#[ignore = "needs strace"]
fn a_server_loses_nothing_while_sled_compacts_its_log() {
    let (mut rig, steps, checked) = (Rig::new(), vec![Step::WriteEmpty(10_000); 18], Checked::default());
    rig.thresholds = "6000,1000000000";
    let (run, state) = rig.record_server(Disk::with(&Image::default()), &steps).unwrap();
    let find = |name: &str| {
        let is_it = |call: &Call| matches!(call, Call::Open { path, .. } | Call::Remove(path) if path.ends_with(name));
        1 + run.calls.iter().rposition(is_it).unwrap_or_else(|| panic!("sled has not touched {name}"))
    };
    let (compaction, states) =
        (find("log_0000000000000002")..=find("snapshot_0000000000000000"), states(state, &steps));
    let mut points = run.points();
    let is_on_metadata =
        |call: &Call| call.path().is_some_and(|path| path.starts_with("data/store/sled/metadata"));
    points.retain(|point| compaction.contains(&point.calls) && is_on_metadata(&run.calls[point.calls - 1]));
    assert!(points.len() >= 4 * 7, "{points:?}");
    let points = share(points, 2, 4);
    let outcome = check_each(&run, &points, Rig::new, |rig, point| {
        restart(rig, &run.disk_after(point.calls).image(point.crash), allowed(&states, point), &checked)
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    println!("compaction: {} crash points, {} different states", points.len(), checked.count());
}

/// Taking a sync out of the record is the same as taking it out of the program.
#[test]
#[ignore = "needs strace"]
fn a_missing_sync_is_noticed() {
    let (whole, states) = first_run();
    type Selector = fn(&Path) -> bool;
    let syncs: [(&str, Selector); 6] = [
        ("the journal's files", |path| path.parent().is_some_and(|folder| folder.ends_with("journal"))),
        ("the journal's folder", |path| path.ends_with("journal")),
        ("sled's slabs", |path| path.parent().is_some_and(|folder| folder.ends_with("slabs"))),
        ("sled's metadata", |path| path.parent().is_some_and(|folder| folder.ends_with("metadata"))),
        ("uploads", |path| {
            path.parent().and_then(Path::parent).is_some_and(|folder| folder.ends_with("uploads"))
        }),
        ("the files' folders", |path| path.parent().is_some_and(|folder| folder.ends_with("files/1"))),
    ];
    for (what, is_removed) in syncs {
        let mut run = whole.clone();
        let removed =
            run.calls.iter_mut().filter(|call| matches!(call, Call::Sync(path, _) if is_removed(path)));
        assert!(removed.map(|call| *call = Call::Output(Vec::new())).count() > 0, "{what}");
        let (checked, mut points) = (Checked::default(), run.points());
        points.retain(|point| point.crash != Crash::Kill);
        points.reverse();
        let outcome = check_each(&run, &points, Rig::new, |rig, point| {
            restart(rig, &run.disk_after(point.calls).image(point.crash), allowed(&states, point), &checked)
        });
        assert!(outcome.is_err(), "nothing is lost without the syncs of {what}");
    }
}

/// A stopped server's folder with an earlier backup beside it, and what the server holds.
fn with_backup(rig: &Rig) -> (Image, State) {
    drop(rig.start(false).unwrap());
    rig.run(&["backup", "backup"]).ok();
    let (run, state) = rig.record_server(Disk::with(&Image::read(&rig.root())), &steps()).unwrap();
    (run.disk_after(run.calls.len()).image(Crash::Kill), states(state, &steps()).pop().unwrap())
}

#[test]
#[ignore = "needs strace"]
fn a_backup_leaves_the_old_one_or_the_new_one_at_any_crash_point() {
    let (rig, checked) = (Rig::new(), Checked::default());
    let (before, state) = with_backup(&rig);
    let run = rig.record_task(Disk::with(&before), &["backup", "backup", "--force"]).unwrap();
    let backups = [&before, &Image::read(&rig.root())].map(|image| image.0[Path::new("backup")].clone());
    assert!(backups[0] != backups[1]);
    let points = run.points();
    let outcome = check_each(&run, &points, Rig::new, |rig, point| {
        let image = run.disk_after(point.calls).image(point.crash);
        let backup = image.0.get(Path::new("backup")).ok_or("the backup is gone")?;
        backups[point.acknowledged..]
            .contains(backup)
            .then_some(())
            .ok_or("the backup is neither of the two")?;
        restart(rig, &image, std::slice::from_ref(&state), &checked)?;
        image.write(&rig.root());
        let again = rig.run(&["backup", "backup", "--force"]);
        (again.code == Some(0)).then_some(()).ok_or(again.stderr)
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    println!("backup: {} crash points, {} different states", points.len(), checked.count());
}

const RESTORE: [&str; 2] = ["restore", "backup"];

/// A restore that has not finished keeps servers out, and can be run again.
fn finish_restore(rig: &Rig, image: &Image, state: &State, point: Point, checked: &Checked) -> Outcome {
    if !checked.is_new(image, point.acknowledged) {
        return Ok(());
    }
    image.write(&rig.root());
    if !is_restored(image) {
        (point.acknowledged == 0).then_some(()).ok_or("a finished restore is undone")?;
        if image.has("data/store") {
            rig.start(false)
                .err()
                .filter(|log| log.contains("was not finished"))
                .ok_or("a server starts on half a restore")?;
        }
        let again = rig.run(&RESTORE);
        (again.code == Some(0)).then_some(()).ok_or(again.stderr)?;
    }
    rig.restart_twice(std::slice::from_ref(state)).map(drop)
}

fn is_restored(image: &Image) -> bool {
    image.has("data/store") && !image.has("data/restoring")
}

#[test]
#[ignore = "needs strace"]
fn a_restore_is_whole_or_can_be_repeated_at_any_crash_point() {
    let (rig, [checked, repeated]) = (Rig::new(), [(); 2].map(|()| Checked::default()));
    let (_, state) = with_backup(&rig);
    rig.run(&["backup", "backup", "--force"]).ok();
    std::fs::remove_dir_all(rig.root().join("data")).unwrap();
    let run = rig.record_task(Disk::with(&Image::read(&rig.root())), &RESTORE).unwrap();
    assert_logs(&run, 1, &["merged the journal", "trimmed the journal"]);
    let points = run.share(20, 2);
    let outcome = check_each(&run, &points, Rig::without_merges, |rig, point| {
        let disk = run.disk_after(point.calls);
        let image = disk.image(point.crash);
        finish_restore(rig, &image, &state, point, &checked)?;
        // A second restore removes the store unread, so only its names matter. From there on it does as the first has.
        let is_slab = |path: &Path| path.starts_with("data/store/sled/slabs");
        let names = Image(
            image
                .0
                .keys()
                .filter(|path| !is_slab(path) && !path.starts_with("data/files"))
                .map(|path| (path.clone(), None))
                .collect(),
        );
        if point.crash == Crash::Kill && !is_restored(&image) && repeated.is_new(&names, ()) {
            let again = rig.record_task(disk, &RESTORE)?;
            let is_anew = |call: &Call| matches!(call, Call::Rename(_, to) if to.ends_with("store/format"));
            let anew = again.calls.iter().position(is_anew).unwrap() + 1;
            let mut points = again.points();
            points.retain(|point| {
                point.calls <= anew && !again.calls[point.calls - 1].path().is_some_and(is_slab)
            });
            for point in share(points, 3, point.calls as u64) {
                let image = again.disk_after(point.calls).image(point.crash);
                finish_restore(rig, &image, &state, point, &checked)
                    .map_err(|failure| again.describe(point, failure))?;
            }
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    println!(
        "restore: {} crash points, {} repeats, {} different states",
        points.len(),
        repeated.count(),
        checked.count()
    );
}
