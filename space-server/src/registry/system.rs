//! The system space, number 0, which stores the names of the spaces, the tokens, the sessions and the quotas.
//!
//! Every server keeps a copy in memory, and any server may change the space. It claims a new epoch, refreshes its copy,
//! and commits. The commit fails if another server has claimed the space in between, and is then retried.

use crate::engine::Signals;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use space_core::error::{Kind, Result};
use space_core::tuples::Keyed;
use space_model::wire::{Quota, Quotas};
use space_store::{Changes, Database, Key, Now, Table, Tx, decode};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};
use tokio_util::sync::CancellationToken;

const QUOTAS: &str = "quotas";
/// The setting that every commit increments.
const VERSION: &str = "version";
/// How long a change is retried, and also how long it then waits for the other servers to load it.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize, Default)]
pub struct SpaceRecord {
    /// None once the space is deleted. Its number is never used again.
    pub name: Option<String>,
    /// The request that deleted it, so that a repeat of that request does not delete a newer space of the same name.
    #[serde(default)]
    pub deleted_by: Option<Keyed>,
    #[serde(default)]
    pub shared: bool,
}

#[derive(Default)]
pub struct Spaces {
    pub records: BTreeMap<u32, SpaceRecord>,
    pub numbers: BTreeMap<String, u32>,
    /// For each shared space, a token that is cancelled when sharing ends.
    pub sharing: BTreeMap<u32, CancellationToken>,
}

/// Is told of every record that is loaded, changed or deleted (`None`).
type Observer = Box<dyn Fn(&Key, Option<&[u8]>) -> Result<()> + Send + Sync>;

pub struct System {
    database: Database,
    signals: Signals,
    observer: Observer,
    spaces: RwLock<Spaces>,
    /// A copy of all records. It is locked while it is updated, but never during a commit.
    copy: Mutex<BTreeMap<Key, Bytes>>,
    version: AtomicU64,
    changing: Mutex<()>,
}

pub fn space_key(number: u32) -> Key {
    Key::new(Table::Space).number(number.into())
}

pub fn version_key() -> Key {
    Key::new(Table::Setting).name(VERSION)
}

/// Every space number ever used, with the space's name, or `None` if it was deleted.
pub fn names(database: &Database) -> Result<BTreeMap<u32, Option<String>>> {
    let mut names = BTreeMap::new();
    database.space(0).each(&Key::new(Table::Space), |key, record: SpaceRecord| {
        names.insert(key.part(0)? as u32, record.name);
        Ok(())
    })?;
    Ok(names)
}

impl Spaces {
    fn set(&mut self, number: u32, record: SpaceRecord) {
        self.numbers.retain(|_, other| *other != number);
        self.numbers.extend(record.name.clone().map(|name| (name, number)));
        if record.shared {
            self.sharing.entry(number).or_default();
        } else if let Some(ended) = self.sharing.remove(&number) {
            ended.cancel();
        }
        self.records.insert(number, record);
    }
}

/// All methods but `spaces`, `quotas` and `version` block on the store.
impl System {
    pub fn load(database: Database, signals: Signals, observer: Observer) -> Result<Self> {
        let system = Self {
            database,
            signals,
            observer,
            spaces: RwLock::default(),
            copy: Mutex::default(),
            version: u64::MAX.into(),
            changing: Mutex::default(),
        };
        system.refresh().map(|()| system)
    }

    pub fn spaces(&self) -> RwLockReadGuard<'_, Spaces> {
        self.spaces.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn quotas(&self) -> Arc<Quotas> {
        self.signals.quotas.borrow().clone()
    }

    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Reads a setting from the store, bypassing the copy in memory.
    pub fn setting<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        Tx::new(&*self.database.space(0), Now::default()).setting(name)
    }

    fn apply_to_copy(&self, copy: &mut BTreeMap<Key, Bytes>, changes: Changes, version: u64) -> Result<()> {
        for (key, value) in changes {
            (self.observer)(&key, value.as_deref())?;
            match &value {
                Some(record) if key.is_in(Table::Space) => {
                    let (number, record) = (key.part(0)? as u32, decode(record)?);
                    self.spaces.write().unwrap_or_else(PoisonError::into_inner).set(number, record);
                }
                Some(quotas) if key == Key::new(Table::Setting).name(QUOTAS) => {
                    self.signals.quotas.send_replace(decode(quotas)?);
                }
                _ => {}
            }
            match value {
                Some(value) => copy.insert(key, value),
                None => copy.remove(&key),
            };
        }
        self.version.store(version, SeqCst);
        Ok(())
    }

    /// Reads what other servers have changed.
    pub fn refresh(&self) -> Result<()> {
        let (store, mut copy) =
            (self.database.space(0), self.copy.lock().unwrap_or_else(PoisonError::into_inner));
        // Read the version first. A commit during the scan then has a later one, and the next refresh picks it up.
        let version: u64 = Tx::new(&*store, Now::default()).setting(VERSION)?;
        if version == self.version() {
            return Ok(());
        }
        let mut changes: Changes = copy.keys().map(|key| (key.clone(), None)).collect();
        store.each_raw(&Key::EMPTY, |key, value| {
            match copy.get(key) == Some(value) {
                true => changes.remove(key),
                false => changes.insert(key.clone(), Some(value.clone())),
            };
            Ok(())
        })?;
        self.apply_to_copy(&mut copy, changes, version)
    }

    fn try_change<T>(&self, decide: &mut impl FnMut(&mut Tx<'_>) -> Result<T>) -> Result<T> {
        let (store, _alone) =
            (self.database.space(0), self.changing.lock().unwrap_or_else(PoisonError::into_inner));
        let epoch = store.claim()?;
        self.refresh()?;
        let (mut tx, before) = (Tx::new(&*store, Now::default()), self.version());
        let outcome = decide(&mut tx)?;
        tx.set(VERSION, &(before + 1))?;
        let changes = tx.into_changes();
        store.commit(epoch, changes.clone())?;
        let mut copy = self.copy.lock().unwrap_or_else(PoisonError::into_inner);
        if self.version() == before {
            self.apply_to_copy(&mut copy, changes, before + 1)?;
        }
        Ok(outcome)
    }

    /// Commits a change, and waits until every other server has loaded it.
    pub fn change<T>(&self, mut decide: impl FnMut(&mut Tx<'_>) -> Result<T>) -> Result<T> {
        let outcome = self.change_without_waiting(&mut decide)?;
        let (began, version) = (Instant::now(), self.version());
        while let Database::Postgres(postgres) = &self.database
            && postgres.has_server_behind(version)?
        {
            if began.elapsed() > CHANGE_TIMEOUT {
                return Err(
                    Kind::Unavailable.because("the change is made, but a server has yet to hear of it")
                );
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(outcome)
    }

    /// Commits a change without waiting for the other servers, which load it at their next heartbeat.
    pub fn change_without_waiting<T>(&self, mut decide: impl FnMut(&mut Tx<'_>) -> Result<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            match self.try_change(&mut decide) {
                Err(error) if error.kind == Kind::Fenced && began.elapsed() < CHANGE_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(fastrand::u64(..50)));
                }
                outcome => return outcome.inspect_err(|error| self.signals.report(error)),
            }
        }
    }

    /// Replaces a user's quota. An empty one is removed.
    pub fn set_quota(&self, user: &str, quota: Quota) -> Result<()> {
        self.change(|tx| {
            let mut quotas = Arc::unwrap_or_clone(self.quotas());
            quotas.users.insert(user.into(), quota);
            quotas.users.retain(|_, quota| *quota != Quota::default());
            tx.set(QUOTAS, &quotas)
        })
    }
}
