use super::super::handle::{Handle, LEAF_FANOUT};
use super::super::records::IN_PIECES;
use super::super::slabs::Slot;
use super::super::{Reserve, Thresholds, Tree};
use super::*;
use crate::{Key, Limit, Table};
use std::fs;

const HEX: &[u8] = b"0123456789abcdef";
const CUT_LENGTH: usize = 65_529;

type Records = Vec<(Key, Bytes)>;

fn read_only(database: &Path) -> Tree {
    let reserve = Reserve::new(database.parent().unwrap());
    Tree::read(database, Thresholds::new(1, 1 << 40).into(), reserve.into()).unwrap()
}

fn open(database: &Path) -> Tree {
    let mut tree = read_only(database);
    tree.make_writable().map(|()| tree).unwrap()
}

fn all(tree: &mut Tree) -> Records {
    let keys = Key::EMPTY.all();
    tree.scan(1, &keys.start..&keys.end, Limit { records: 99, bytes: usize::MAX }).unwrap()
}

fn only_slot(database: &Path) -> Slot {
    let [(_, slot, _)] = Metadata::read(database).unwrap().leaves[..] else { panic!("several leaves") };
    slot
}

fn is_cut(database: &Path) -> bool {
    Slab::open(database, SLOT_SIZE).unwrap().cut_leaf(only_slot(database)).unwrap().is_some()
}

fn is_padded(database: &Path) -> bool {
    only_slot(database).read_compressed(database).unwrap().ends_with(&PADDING)
}

/// Writes 16 records of these letters, and changes their lengths until their leaf has the one that sled cuts.
fn write_until_cut(database: &Path, letters: &[u8], mut write: impl FnMut(&Records)) -> Records {
    let (mut random, mut total) = (fastrand::Rng::with_seed(1), 60_000);
    let text: Bytes = (0..300_000).map(|_| letters[random.usize(..letters.len())]).collect();
    for _ in 0..500 {
        let key = |number| Key::new(Table::Body).number(number as u64);
        let part = |number: usize| text.slice(number * total / 16..(number + 1) * total / 16);
        let records = (0..16).map(|number| (key(number), part(number))).collect();
        write(&records);
        match only_slot(database).read_compressed(database).unwrap().len() {
            _ if is_cut(database) || is_padded(database) => return records,
            length => total = total * CUT_LENGTH / length + random.usize(..41) - 20,
        }
    }
    panic!("no leaf had the length");
}

/// Writes through sled alone, as 0.1.0 did, and as if a crash followed the flush.
fn leave_cut_leaf(database: &Path, letters: &[u8]) -> Records {
    let handle = Handle::open(database).unwrap();
    let records = write_until_cut(database, letters, |records| {
        for (key, value) in records {
            handle.set(&[&1_u32.to_be_bytes(), key.as_bytes()].concat(), Some(value)).unwrap();
        }
        handle.flush().unwrap();
    });
    assert!(is_cut(database));
    records
}

#[test]
fn a_merge_leaves_no_leaf_cut() {
    let folder = tempfile::tempdir().unwrap();
    let database = &folder.path().join("sled");
    let mut tree = open(database);
    let records = write_until_cut(database, HEX, |records| {
        tree.merge(&Vec::from_iter(records.iter().map(|(key, value)| (1, key, Some(value)))), None).unwrap();
    });
    assert!(!is_cut(database) && all(&mut tree) == records);
    drop(tree);
    assert!(all(&mut open(database)) == records);
}

#[test]
fn a_leaf_that_was_left_cut_is_read_whole_and_repaired() {
    for letters in [&Vec::from_iter((0..=u8::MAX).filter(|byte| *byte != IN_PIECES))[..], HEX, b"0123456789"]
    {
        let folder = tempfile::tempdir().unwrap();
        let database = &folder.path().join("sled");
        let records = leave_cut_leaf(database, letters);
        assert!(all(&mut read_only(database)) == records && is_cut(database));
        assert!(all(&mut open(database)) == records && !is_cut(database));
    }
}

#[test]
fn a_repair_that_a_crash_has_interrupted_is_made_again() {
    let folder = tempfile::tempdir().unwrap();
    let database = &folder.path().join("sled");
    let records = leave_cut_leaf(database, HEX);
    let files = fs::read_dir(database.join("metadata")).unwrap().map(|entry| entry.unwrap().path());
    let log = files.filter(|path| path.to_str().unwrap().contains("/log_")).max().unwrap();
    for lost in [1, 20] {
        store(database, &complete_all(database).unwrap()).unwrap();
        assert!(!is_cut(database));
        let bytes = fs::read(&log).unwrap();
        fs::write(&log, &bytes[..bytes.len() - lost]).unwrap();
        assert!(is_cut(database));
    }
    assert!(all(&mut open(database)) == records);
}

/// sled compacts its files where the file system has no holes.
#[test]
fn a_repaired_leaf_stays_whole_when_sled_moves_it() {
    let folder = tempfile::tempdir().unwrap();
    let database = &folder.path().join("sled");
    let records = leave_cut_leaf(database, HEX);
    let completed = complete_all(database).unwrap();
    (0..2).for_each(|_| store(database, &completed).unwrap());
    let (first, larger) = (only_slot(database), Slab::open(database, NEXT_SLOT_SIZE).unwrap());
    // A free slot before the leaf's makes sled move it.
    let second = larger.append(&first.read_compressed(database).unwrap(), [first].into_iter()).unwrap();
    metadata::append(database, completed[0].object, &[], second).unwrap();
    drop(sled::Config::new().path(database).flush_every_ms(None).open::<LEAF_FANOUT>().unwrap());
    assert!(only_slot(database) == first && all(&mut read_only(database)) == records);
}

/// A leaf with one row, as sled compresses it.
fn compressed(value: &[u8]) -> Vec<u8> {
    let numbers = |numbers: &[usize]| Vec::from_iter(numbers.iter().flat_map(|each| each.to_le_bytes()));
    let plain = [&[0; 17][..], &numbers(&[1, 0, value.len()]), value, &numbers(&[value.len(), 1])].concat();
    zstd::encode_all(&*plain, COMPRESSION_LEVEL).unwrap()
}

/// Past 128 KiB a second block of zstd begins, so a wrong byte changes the value and leaves the leaf's structure intact.
#[test]
fn a_byte_that_gives_other_rows_is_never_chosen() {
    let leaf = |compressed: &[u8]| Leaf::decode(zstd::decode_all(compressed).ok()?.into());
    let rows = |compressed: &[u8]| Some(leaf(compressed)?.rows);
    let folder = tempfile::tempdir().unwrap();
    let handle = Handle::open(folder.path()).unwrap();
    let (random, mut with_rivals) = (&mut fastrand::Rng::with_seed(1), 0);
    for _ in 0..20 {
        let table = String::from_iter((0..60).map(|row| format!("{row},{:.3},done\n", random.f64())));
        let whole = compressed((" ".repeat(128 << 10) + &table).as_bytes());
        let (cut, right) = (&whole[..whole.len() - 1], rows(&whole).unwrap());
        handle.set(&right[0].0, Some(&right[0].1)).unwrap();
        let possible = Vec::from_iter((0..=u8::MAX).filter_map(|byte| leaf(&[cut, &[byte]].concat())));
        with_rivals += usize::from(possible.iter().any(|leaf| leaf.rows != right));
        assert!(possible.into_iter().all(|leaf| has_rows(&handle, &leaf).unwrap() == (leaf.rows == right)));
        assert!(rows(&complete(cut, |leaf| has_rows(&handle, leaf)).unwrap()).unwrap() == right);
        assert!(complete(cut, |_| Ok(true)).ok().is_none_or(|leaf| rows(&leaf).unwrap() == right));
    }
    assert!(with_rivals > 0);
}
