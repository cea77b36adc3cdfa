//! Tests how a taker takes over the spool of a dead one.

use super::entry::RESULT;
use super::folder::LOCK;
use super::takeover::Recovered;
use super::*;

const FIRST_FORMAT: &str =
    r#"{"format": 1, "boot": null, "has_files": false, "lease": "a", "result": {"exit_code": 3}}"#;

fn open(location: Location, host: &str, pilot_of: Option<&str>, incarnation: &str) -> Arc<Spool> {
    let spool = Spool::new(&location, &Owner { host, space: "main", pilot_of }, incarnation).unwrap();
    spool.prepare().unwrap();
    spool
}

/// Takes over a dead taker's spool with these two records. Returns what was recovered, and the records that were left behind.
fn inherit(results: [&str; 2]) -> (Recovered, Vec<String>) {
    let place = tempfile::tempdir().unwrap();
    let spool =
        open(Location { unsynced: place.path().into(), persistent: Vec::new() }, "host", None, "heir");
    let dead = spool.folders.unsynced.base.join(format!("{}dead", spool.prefix));
    let leases = ["a", "b"].map(|lease| dead.join(lease));
    for (folder, result) in leases.iter().zip(results) {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join(RESULT), result).unwrap();
    }
    fs::write(dead.join(LOCK), "").unwrap();
    let recovered = spool.inherit();
    (recovered, leases.iter().filter_map(|folder| fs::read_to_string(folder.join(RESULT)).ok()).collect())
}

#[test]
fn the_first_format_is_taken_over_and_a_torn_result_is_dropped() {
    let (recovered, left) = inherit([FIRST_FORMAT, &FIRST_FORMAT[..30]]);
    let codes: Vec<_> = recovered.results.iter().map(|(finished, _)| finished.result.exit_code).collect();
    assert_eq!((codes, recovered.incarnations, left.len()), (vec![Some(3)], vec!["dead".to_owned()], 0));
}

#[test]
fn a_spool_with_a_result_that_is_whole_but_not_understood_stays_as_it_is() {
    let newer = FIRST_FORMAT.replace(": 1,", ": 99,");
    for other in [&newer, r#"{"format": 99, "result": []}"#, r#"{"format": 1, "result": []}"#] {
        let (recovered, left) = inherit([FIRST_FORMAT, other]);
        assert!(recovered.results.is_empty() && recovered.incarnations.is_empty());
        assert_eq!(left, [FIRST_FORMAT, other]);
    }
}

fn finished(lease: &str) -> Finished {
    Finished { lease: lease.into(), result: JobResult::exited(0) }
}

#[tokio::test]
async fn in_a_shared_home_only_a_pilot_s_results_go_to_another_host() {
    for (pilot_of, elsewhere) in [(Some("north"), 1), (None, 0)] {
        let root = tempfile::tempdir().unwrap();
        let start = |host: &str, pilot_of, incarnation| {
            let location =
                Location { unsynced: root.path().join(host), persistent: vec![root.path().join("home")] };
            open(location, host, pilot_of, incarnation)
        };
        let leaving = start("a", pilot_of, "1");
        leaving.keep_synced(finished("x"), false).await;
        assert!(start("a", pilot_of, "2").inherit().results.is_empty());
        assert!(start("b", pilot_of, "3").inherit().results.is_empty());
        leaving.close(false).await;
        assert!(start("b", Some("south"), "4").inherit().results.is_empty());
        assert_eq!(start("b", pilot_of, "5").inherit().results.len(), elsewhere);
        assert_eq!(start("a", pilot_of, "6").inherit().results.len(), 1 - elsewhere);
    }
}

#[tokio::test]
async fn a_taker_with_another_work_folder_gets_the_unsynced_results_too() {
    let root = tempfile::tempdir().unwrap();
    let start = |work: &str| {
        // The first place cannot be made, so the second serves.
        let persistent = vec!["/dev/null/state".into(), root.path().join("state")];
        open(Location { unsynced: root.path().join(work), persistent }, "host", None, work)
    };
    let dead = start("one");
    dead.keep_synced(finished("synced"), false).await;
    dead.keep(finished("unsynced"), true);
    dead.close(false).await;
    assert!(dead.folders.persistent[1].of_lease("synced").join(RESULT).exists());
    let recovered = start("two").inherit();
    assert_eq!((recovered.results.len(), recovered.incarnations), (2, vec!["one".to_owned()]));
}

#[tokio::test]
async fn a_result_that_lies_in_both_places_is_taken_once_and_stays_persistent() {
    let root = tempfile::tempdir().unwrap();
    let start = |incarnation| {
        let location = Location { unsynced: root.path().join("a"), persistent: vec![root.path().join("b")] };
        open(location, "host", None, incarnation)
    };
    let dead = start("dead");
    dead.keep_synced(finished("x"), true).await;
    dead.keep(finished("x"), true);
    dead.close(false).await;
    assert!(dead.folders.all().all(|folder| folder.of_lease("x").join(RESULT).exists()));
    let heir = start("heir");
    assert_eq!(heir.inherit().results.len(), 1);
    assert!(heir.folders.persistent[0].of_lease("x").join(RESULT).exists());
}
