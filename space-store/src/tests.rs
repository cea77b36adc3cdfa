//! Checks that every store behaves as the trait says.

use super::*;
use bytes::Bytes;
use space_core::error::Kind;

fn conforms(store: &dyn Store) {
    let key = |number| Key::new(Table::Body).number(number);
    let epoch = store.claim().unwrap();
    store.commit(epoch, (0..1000).map(|n| (key(n), encode(&n).ok())).collect()).unwrap();
    store.commit(epoch, [(key(1), None), (Key::new(Table::Result), encode(&0).ok())].into()).unwrap();
    assert_eq!(store.get(&key(1)).unwrap(), None);

    let mut seen: Vec<u64> = Vec::new();
    store
        .each(&Key::new(Table::Body), |_, number| {
            seen.push(number);
            Ok(())
        })
        .unwrap();
    assert_eq!(seen, (0..1000).filter(|n| *n != 1).collect::<Vec<_>>());

    assert!(store.claim().unwrap() > epoch);
    assert!(store.commit(epoch, [(key(2), None)].into()).is_err());
    assert!(store.get(&key(2)).unwrap().is_some());
}

/// Writes and deletes random ranges of small and large records, in a bundled table and in an unbundled one.
fn agrees_with_memory(database: &Postgres) {
    assert!(database.take(1, None).unwrap());
    let store = database.owned_space(1);
    let (random, model, epoch) =
        (&mut fastrand::Rng::with_seed(1), memory::MemoryStore::default(), store.claim().unwrap());
    let key = |number: u64| {
        Key::new(if number < 100 { Table::Page } else { Table::Result }).number(1).number(number)
    };
    for _ in 0..200 {
        let (first, length) = (random.u64(..400), random.choice([0, 10, 10, 2000]).unwrap());
        let value = (length > 0).then(|| Bytes::from(vec![random.u8(..); length]));
        let changes: Changes =
            (first..first + random.u64(1..40)).map(|number| (key(number), value.clone())).collect();
        model.commit(0, changes.clone()).and(store.commit(epoch, changes)).unwrap();
        let (from, limit) = (key(random.u64(..440)), random.usize(1..50));
        assert_eq!(store.get(&from).unwrap(), model.get(&from).unwrap());
        let keys = if random.bool() { from } else { from.successor() }..key(random.u64(440..500));
        let limit = Limit { records: limit, bytes: random.choice([100, 5000, usize::MAX]).unwrap() };
        assert_eq!(store.scan_up_to(&keys, limit).unwrap(), model.scan_up_to(&keys, limit).unwrap());
    }
    let (copy, all) = (memory::MemoryStore::default(), key(0)..key(500));
    database.copy(|_, changes| copy.commit(0, changes)).unwrap();
    assert_eq!(copy.scan(&all, 999).unwrap(), model.scan(&all, 999).unwrap());
}

#[test]
fn memory_conforms() {
    conforms(&memory::MemoryStore::default());
}

#[test]
fn sled_conforms_and_keeps_spaces_apart() {
    let folder = Local::temporary();
    let database = Local::open(folder.path(), Thresholds::new(1, 1).into()).unwrap();
    conforms(&database.space(2));
    assert_eq!(database.space(1).scan(&Key::EMPTY.all(), 10).unwrap(), []);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_conforms_and_only_the_latest_owner_commits() {
    let server = test_support::postgres::Postgres::shared();
    let url = server.new_database();
    let [first, second] = [(); 2].map(|()| Postgres::open(&url).unwrap());
    assert!(first.take(2, None).unwrap() && first.take(3, None).unwrap() && !second.take(2, None).unwrap());
    conforms(&first.space(2));
    conforms(&*Database::Postgres(first.clone()).owned_space(3));
    agrees_with_memory(&Postgres::open(&server.new_database()).unwrap());
    assert_eq!(first.space(1).scan(&Key::EMPTY.all(), 10).unwrap(), []);

    let (store, key) = (first.space(2), Key::new(Table::Data));
    let epoch = store.claim().unwrap();
    assert!(second.space(2).claim().is_err() && store.confirm(epoch).is_ok());
    assert!(second.take(2, Some(&first.id)).unwrap());
    let late = [
        store.commit(epoch, [(key.clone(), Some("v".into()))].into()),
        store.confirm(epoch),
        store.claim().map(drop),
    ];
    assert_eq!(
        (late.map(|late| late.unwrap_err().kind), store.get(&key).unwrap()),
        ([Kind::Fenced; 3], None)
    );
}
