//! What each release has stored, sent and promised lies in `tests/releases`, and must hold for good.
//!
//! With `RECORD_RELEASE` set, each test first records this version's part, unless that exists.

mod exchange;
mod head_node;
mod stored;
mod surface;

pub use stored::unpack;

use serde_json::Value;
use std::path::{Path, PathBuf};
use test_support::world::REPOSITORY;

/// The folders of all releases. `record` is to make the file `part` in the one that it is given.
fn releases(part: &str, record: impl FnOnce(&Path)) -> Vec<PathBuf> {
    let all = Path::new(REPOSITORY).join("tests/releases");
    let own = all.join(env!("CARGO_PKG_VERSION"));
    if std::env::var_os("RECORD_RELEASE").is_some() && !own.join(part).exists() {
        std::fs::create_dir_all(&own).unwrap();
        record(&own);
    }
    assert!(
        own.join(part).exists(),
        "{part} is not recorded for this version; see docs/operating/compatibility.md"
    );
    std::fs::read_dir(all).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn read(release: &Path, part: &str) -> String {
    std::fs::read_to_string(release.join(part)).unwrap()
}

/// How takers name what they store.
fn fingerprint(text: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(text.as_bytes(), !0)
}

/// Objects may have gained keys, and nothing else may differ.
#[track_caller]
fn assert_kept(old: &Value, new: &Value, place: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, old) in old {
                let Some(new) = new.get(key) else { panic!("{place}/{key} is gone") };
                assert_kept(old, new, &format!("{place}/{key}"));
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_kept(old, new, place));
        }
        (Value::Number(old), Value::Number(new)) if old.is_f64() => {
            let [old, new] = [old, new].map(|number| number.as_f64().unwrap());
            assert!((old - new).abs() <= old.abs() * 1e-6, "{place}: {old} is now {new}");
        }
        _ => assert_eq!(old, new, "{place}"),
    }
}

/// Removes these keys at every depth.
fn without(mut value: Value, keys: &[&str]) -> Value {
    match &mut value {
        Value::Object(object) => {
            object.retain(|key, _| !keys.contains(&key.as_str()));
            object.values_mut().for_each(|value| *value = without(value.take(), keys));
        }
        Value::Array(list) => list.iter_mut().for_each(|value| *value = without(value.take(), keys)),
        _ => {}
    }
    value
}
