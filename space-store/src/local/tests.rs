//! Tests the journal and sled together, comparing them with the in-memory store.

use super::*;
use crate::memory::MemoryStore;
use crate::{Room, Table};
use bytes::Bytes;
use std::fs;

fn thresholds() -> Arc<Thresholds> {
    Thresholds::new(20_000, 400_000).into()
}

fn open(folder: &Path) -> Local {
    Local::open(folder, thresholds()).unwrap()
}

fn key(number: u64) -> Key {
    if number < 1000 { Key::new(Table::Body) } else { Key::new(Table::Result).number(1) }.number(number)
}

/// Writes or deletes a range of keys, so that whole leaves get emptied. Some values are too large for a bundle, and some
/// are split into pieces.
fn changes(random: &mut fastrand::Rng) -> Changes {
    let (first, byte) = (random.u64(..2000), random.choice([0xc1, 1, 2, 3]).unwrap());
    let (length, count) = match random.u8(..20) {
        0 => (random.usize(30_000..140_000), random.u64(1..4)),
        1 | 2 => (random.usize(1000..1400), random.u64(1..150)),
        _ => (random.usize(..200), random.u64(1..150)),
    };
    let value = random.bool().then(|| Bytes::from(vec![byte; length]));
    (first..first + count).map(|number| (key(number), value.clone())).collect()
}

fn all(store: &dyn Store) -> Vec<(Key, Bytes)> {
    store.scan(&(key(0)..key(9999)), 9999).unwrap()
}

fn files(folder: &Path, start: &str) -> Vec<(PathBuf, Vec<u8>)> {
    let entries = fs::read_dir(folder).unwrap().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    named.map(|entry| (entry.path(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn merges_and_restarts_change_nothing() {
    let (folder, random, model) =
        (Local::temporary(), &mut fastrand::Rng::with_seed(1), MemoryStore::default());
    let thresholds = thresholds();
    for _ in 0..6 {
        assert!(all(&Local::open_read_only(folder.path()).unwrap().space(1)) == all(&model));
        let store = Local::open(folder.path(), thresholds.clone()).unwrap().space(1);
        assert!(all(&store) == all(&model));
        let epoch = store.claim().unwrap();
        for _ in 0..100 {
            let changes = changes(random);
            model.commit(0, changes.clone()).and(store.commit(epoch, changes)).unwrap();
            let from = key(random.u64(..2200));
            assert_eq!(store.get(&from).unwrap(), model.get(&from).unwrap());
            let limit =
                Limit { records: random.usize(1..50), bytes: random.choice([1, 3000, usize::MAX]).unwrap() };
            let keys = from..key(2200);
            assert!(store.scan_up_to(&keys, limit).unwrap() == model.scan_up_to(&keys, limit).unwrap());
        }
    }
    thresholds.assert_reached();
    assert!(fs::read_dir(folder.path().join("journal")).unwrap().count() <= 3);
}

#[test]
fn a_copy_shows_one_moment_although_commits_go_on() {
    let (folder, random, copy) =
        (Local::temporary(), &mut fastrand::Rng::with_seed(2), MemoryStore::default());
    let database = open(folder.path());
    (0..100).for_each(|_| database.apply(1, changes(random)).unwrap());
    // The first two visits are sure to come from the scan.
    let mut slices = 0..2;
    assert!(all(&database.space(1)).len() > 2 * Limit::SOME.records);
    let visit = |_, copied| {
        slices
            .next()
            .into_iter()
            .flat_map(|_| 0..50)
            .for_each(|_| database.apply(1, changes(random)).unwrap());
        copy.commit(0, copied)
    };
    database.copy(|| Ok(vec![1]), visit).unwrap();
    assert!(all(&copy) == all(&database.space(1)));
}

#[test]
fn a_crash_during_the_first_start_is_got_over() {
    for settings in [&[][..], &[0; 64]] {
        let folder = Local::temporary();
        let sled = folder.path().join("sled");
        fs::create_dir(&sled).and_then(|()| fs::write(sled.join("durability_cookie"), settings)).unwrap();
        open(folder.path()).apply(1, [(key(1), Some("v".into()))].into()).unwrap();
        assert_eq!(all(&open(folder.path()).space(1)).len(), 1);
    }
}

/// Simulates a kill after sled has written its new snapshot and deleted its logs, but before it has made a new log.
#[test]
fn a_kill_while_sled_opens_loses_nothing() {
    for old_snapshot_is_left in [true, false] {
        let (folder, random) = (Local::temporary(), &mut fastrand::Rng::with_seed(3));
        let files = |kind| files(&folder.path().join("sled/metadata"), kind);
        let database = open(folder.path());
        (0..100).for_each(|_| database.apply(1, changes(random)).unwrap());
        let records = all(&database.space(1));
        drop(database);
        let old = files("snapshot_");
        drop(open(folder.path()));
        assert!(!old.is_empty() && files("snapshot_") != old);
        files("log_").into_iter().for_each(|(log, _)| fs::remove_file(log).unwrap());
        for (path, bytes) in old.into_iter().filter(|_| old_snapshot_is_left) {
            fs::write(path, bytes).unwrap();
        }
        (0..3).for_each(|_| assert!(all(&open(folder.path()).space(1)) == records));
        assert_eq!(files("snapshot_").len(), 1);
    }
}

#[test]
fn no_damage_to_the_journal_passes_unnoticed() {
    let folder = Local::temporary();
    let database = open(folder.path());
    (0..3).for_each(|number| database.apply(1, [(key(number), Some("v".into()))].into()).unwrap());
    let end = lock(&database.writer).journal.end() as usize;
    drop(database);
    let path = folder.path().join("journal/0000000000000000");
    let whole = fs::read(&path).unwrap()[..end].to_vec();
    for position in (0..end).step_by(7) {
        let mut flipped = whole.clone();
        flipped[position] ^= 1;
        for bytes in [&flipped[..], &whole[..position]] {
            fs::write(&path, bytes).unwrap();
            let error = Local::open(folder.path(), thresholds()).err().unwrap();
            assert!(error.is_damage() && error.detail.contains(path.to_str().unwrap()), "{error}");
        }
    }
    let mark = folder.path().join("journal/mark");
    fs::write(&mark, "").and_then(|()| fs::write(&path, "")).unwrap();
    assert!(Local::open(folder.path(), thresholds()).err().unwrap().detail.contains(mark.to_str().unwrap()));
    // A power cut can leave an empty mark in format 1, and a torn last frame in any format.
    fs::write(folder.path().join("format"), "1\n").unwrap();
    fs::write(&path, [&whole[..], &whole[..20]].concat()).unwrap();
    assert_eq!(all(&open(folder.path()).space(1)).len(), 3);
}

/// Writes random values, so that the leaves have equal sizes and do not compress.
fn fill(database: &Local, numbers: Range<u64>, length: usize) {
    for number in numbers {
        let mut value = vec![0; length];
        fastrand::Rng::with_seed(number).fill(&mut value[1..]);
        database.apply(1, [(Key::new(Table::Body).number(number), Some(value.into()))].into()).unwrap();
    }
}

/// The moved leaves still have valid checksums, so sled assumes a race with another thread and retries.
#[test]
fn a_leaf_in_the_wrong_slot_is_named_and_hangs_nothing() {
    let folder = Local::temporary();
    fill(&open(folder.path()), 0..400, 1000);
    let slabs = files(&folder.path().join("sled/slabs"), "");
    let (path, mut bytes) = slabs.into_iter().max_by_key(|(_, bytes)| bytes.len()).unwrap();
    bytes.rotate_left(path.file_name().unwrap().to_str().unwrap().parse().unwrap());
    fs::write(&path, bytes).unwrap();
    for database in [Local::open_read_only(folder.path()).unwrap(), open(folder.path())] {
        let error = database.space(1).scan(&Key::EMPTY.all(), 9999).unwrap_err();
        assert!(error.is_damage() && error.detail.contains(path.to_str().unwrap()), "{error}");
    }
}

#[test]
fn the_room_of_deleted_records_goes_back_to_the_file_system() {
    use std::os::unix::fs::MetadataExt;
    let folder = Local::temporary();
    let used = || {
        let slabs = fs::read_dir(folder.path().join("sled/slabs")).unwrap().flatten();
        slabs.map(|slab| slab.metadata().unwrap().blocks() * 512).sum::<u64>()
    };
    let database = Local::open(folder.path(), Thresholds::new(1 << 20, 1 << 30).into()).unwrap();
    fill(&database, 0..400, 20_000);
    let before = used();
    database.apply(1, (0..360).map(|number| (key(number), None)).collect()).unwrap();
    let kept = all(&database.space(1));
    assert_eq!(database.space(1).room(u64::MAX), Room::Lacking);
    assert!(before > 5 << 20 && used() < 2 << 20, "{before} {}", used());
    drop(database);
    assert!(kept.len() == 40 && all(&open(folder.path()).space(1)) == kept);
}
