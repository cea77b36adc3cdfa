//! Creates and deletes named spaces, and tracks those that run on this server.

mod system;

pub use system::{SpaceRecord, System, names, space_key, version_key};

use crate::blobs::{BlobStore, Files};
use crate::engine::{Engine, Signals};
use space_core::error::stopping;
use space_core::error::{Error, Kind, Result, refuse};
use space_core::jobs::Timeouts;
use space_core::state_machine::Settings;
use space_core::tuples::Keyed;
use space_model::id::check_plain_name;
use space_model::limits;
use space_model::wire::{DEFAULT_SPACE, Quotas};
use space_store::{Database, Guard, Key, Purpose, Table};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, TryLockError};
use std::time::Instant;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub struct NamedSpace {
    pub name: String,
    pub url: Arc<str>,
    pub engine: Arc<Engine>,
    pub files: Arc<Files>,
    pub watchers: Arc<Semaphore>,
    pub number: u32,
    /// Locked for reading while a file is granted to a user, and for writing while grants of removed files are deleted.
    pub granting: tokio::sync::RwLock<()>,
    /// Locked while unused files are collected, since two collections would mix up their candidates.
    pub collecting: tokio::sync::Mutex<()>,
    system: Arc<System>,
}

impl NamedSpace {
    /// If the space is shared, a token that is cancelled when sharing ends.
    pub fn sharing(&self) -> Option<CancellationToken> {
        self.system.spaces().sharing.get(&self.number).cloned()
    }
}

pub struct Registry {
    pub database: Database,
    pub blob_store: Arc<BlobStore>,
    pub system: Arc<System>,
    url: String,
    terms: Timeouts,
    pub signals: Signals,
    /// Held while stored files are deleted, or while a backup needs them all to stay.
    lock_files: Mutex<()>,
    /// Serializes creating and deleting spaces, so that neither finds a new space that is not loaded yet.
    naming: Mutex<()>,
    running: RwLock<BTreeMap<u32, Arc<NamedSpace>>>,
    /// The spaces that were found damaged, and when. The server keeps running, since another would find the same damage.
    damaged: Mutex<BTreeMap<u32, (Error, Instant)>>,
}

fn no_space(name: &str) -> Error {
    Kind::NotFound.because(format!("there is no space \"{name}\"; create it with `space spaces create`"))
}

fn deletion(name: &str) -> Error {
    Kind::NotFound.because(format!("the space \"{name}\" was deleted"))
}

pub fn moving(name: &str) -> Error {
    Kind::Unavailable
        .because(format!("the space \"{name}\" is moving to another server, or being loaded; try again"))
}

/// The methods that create, share, delete, load or stop a space block on the store, and so does `lock_files`.
impl Registry {
    /// Creates the default space in a new store. No space is started yet.
    pub fn new(
        database: Database,
        blob_store: BlobStore,
        system: System,
        url: String,
        terms: Timeouts,
        signals: Signals,
    ) -> Result<Self> {
        if system.spaces().records.is_empty() {
            let record = SpaceRecord { name: Some(DEFAULT_SPACE.into()), ..SpaceRecord::default() };
            system.change_without_waiting(|tx| {
                if system.spaces().records.is_empty() { tx.put(space_key(1), &record) } else { Ok(()) }
            })?;
        }
        let (blob_store, system) = (blob_store.into(), system.into());
        Ok(Self {
            database,
            blob_store,
            system,
            url,
            terms,
            signals,
            lock_files: Mutex::default(),
            naming: Mutex::default(),
            running: RwLock::default(),
            damaged: Mutex::default(),
        })
    }

    /// Starts all spaces, for a server that does not share its store.
    pub fn start_all(&self) -> Result<()> {
        let spaces: Vec<_> = self
            .system
            .spaces()
            .records
            .iter()
            .map(|(number, record)| (*number, record.name.is_none()))
            .collect();
        for (number, is_deleted) in spaces {
            match self.load_or_erase(number) {
                // Its files may be in a bucket that is unreachable, which must not keep the other spaces from starting.
                Err(error) if is_deleted => {
                    tracing::warn!("a deleted space is left for the next start to erase: {error}")
                }
                settled => settled?,
            }
        }
        Ok(())
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.system.spaces().numbers.get(name).copied()
    }

    /// None if the space was deleted.
    pub fn name(&self, number: u32) -> Option<String> {
        self.system.spaces().records.get(&number)?.name.clone()
    }

    pub fn running(&self, number: u32) -> Option<Arc<NamedSpace>> {
        self.running.read().unwrap_or_else(PoisonError::into_inner).get(&number).cloned()
    }

    pub fn get(&self, name: &str) -> Result<Arc<NamedSpace>> {
        let number = self.number(name).ok_or_else(|| no_space(name))?;
        self.running(number).ok_or_else(|| match self.damage(number) {
            Some((error, _)) => {
                error.kind.because(format!("the space \"{name}\" is out of service: {error}"))
            }
            None => moving(name),
        })
    }

    pub fn damage(&self, number: u32) -> Option<(Error, Instant)> {
        self.damaged.lock().unwrap_or_else(PoisonError::into_inner).get(&number).cloned()
    }

    pub fn note_damage(&self, number: u32, error: Option<Error>) {
        let mut damaged = self.damaged.lock().unwrap_or_else(PoisonError::into_inner);
        damaged.remove(&number);
        damaged.extend(error.map(|error| (number, (error, Instant::now()))));
    }

    /// The spaces that run on this server.
    pub fn all(&self) -> Vec<Arc<NamedSpace>> {
        self.running.read().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }

    pub fn quotas(&self) -> Arc<Quotas> {
        self.system.quotas()
    }

    /// True for a local store. With PostgreSQL, the membership task loads or erases each space on the server that owns it.
    fn owns_all(&self) -> bool {
        matches!(self.database, Database::Local(_))
    }

    /// Loads a space that this server now owns, or erases its remaining data if it was deleted.
    pub fn load_or_erase(&self, number: u32) -> Result<()> {
        let name = self.system.spaces().records.get(&number).map(|record| record.name.clone());
        match name {
            None => Ok(()),
            Some(Some(name)) => self.load(number, name),
            Some(None) => {
                self.unload(number);
                self.erase(number)
            }
        }
    }

    fn load(&self, number: u32, name: String) -> Result<()> {
        let url: Arc<str> = format!("{}/v1/spaces/{name}", self.url).into();
        let settings = Settings { url: url.clone(), terms: self.terms, meters: Arc::default() };
        let mut signals = self.signals.clone();
        if !self.owns_all() {
            signals.alarm = Default::default();
        }
        let engine = Arc::new(Engine::start(self.database.owned_space(number), settings, signals)?);
        let space = NamedSpace {
            name,
            url,
            files: Files::new(self.blob_store.clone(), self.database.clone(), number, Some(engine.clone()))
                .into(),
            engine,
            watchers: Arc::new(Semaphore::new(limits::WATCHERS)),
            number,
            granting: Default::default(),
            collecting: Default::default(),
            system: self.system.clone(),
        };
        self.running.write().unwrap_or_else(PoisonError::into_inner).insert(number, space.into());
        self.note_damage(number, None);
        // The previous owner may have left background work unfinished.
        self.signals.background_tasks.iter().for_each(|background_task| background_task.notify_one());
        Ok(())
    }

    /// Stops a space. Its waiting requests fail with `refusal`, and this returns once its last commit has finished.
    pub fn stop(&self, number: u32, refusal: Error) {
        let space = self.running.write().unwrap_or_else(PoisonError::into_inner).remove(&number);
        if let Some(space) = space {
            space.engine.close(refusal);
            futures_executor::block_on(space.engine.stop());
        }
    }

    /// Stops a space that was deleted, or that another server is to run.
    pub fn unload(&self, number: u32) {
        let Some(space) = self.running(number) else { return };
        let refusal = if self.name(number).is_some() { moving } else { deletion };
        self.stop(number, refusal(&space.name));
    }

    pub fn stop_all(&self) {
        self.all().iter().for_each(|space| self.stop(space.number, stopping()));
    }

    /// Takes the local and the database lock for a backup or for removing files. Fails as busy while another request or
    /// server holds a conflicting one.
    pub fn lock_files(&self, purpose: Purpose) -> Result<(MutexGuard<'_, ()>, Guard)> {
        let busy =
            || Kind::Busy.because("a backup is under way, or unused files are being removed; try again");
        let local = match self.lock_files.try_lock() {
            Ok(local) => local,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Err(busy()),
        };
        Ok((local, self.database.guard(purpose)?.ok_or_else(busy)?))
    }

    /// Creates a space unless it exists, and returns whether it did.
    pub fn create(&self, name: &str) -> Result<bool> {
        check_plain_name("space's name", name)?;
        let _alone = self.naming.lock().unwrap_or_else(PoisonError::into_inner);
        if self.number(name).is_some() {
            return Ok(false);
        }
        let created = self.system.change(|tx| {
            let spaces = self.system.spaces();
            if spaces.numbers.contains_key(name) {
                return Ok(None);
            } else if spaces.numbers.len() >= limits::SPACES {
                refuse!(TooLarge, "there are at most {} spaces; delete one first", limits::SPACES);
            }
            let number = spaces.records.keys().last().map_or(1, |last| last + 1);
            let record = SpaceRecord { name: Some(name.into()), ..SpaceRecord::default() };
            tx.put(space_key(number), &record).map(|()| Some(number))
        })?;
        if let Some(number) = created.filter(|_| self.owns_all()) {
            self.load_or_erase(number)
                .inspect_err(|error| _ = self.signals.alarm.send_replace(Some(error.clone())))?;
        }
        Ok(created.is_some())
    }

    pub fn share(&self, name: &str, shared: bool) -> Result<()> {
        self.system.change(|tx| {
            let number = self.number(name).ok_or_else(|| no_space(name))?;
            tx.put(space_key(number), &SpaceRecord { name: Some(name.into()), deleted_by: None, shared })
        })
    }

    /// Deletes a space permanently. A repeat of the request `deleted_by` does nothing.
    pub fn delete(&self, name: &str, deleted_by: Option<Keyed>) -> Result<()> {
        if name == DEFAULT_SPACE {
            refuse!(Conflict, "the space {DEFAULT_SPACE} is the default, and cannot be deleted");
        }
        let alone = self.naming.lock().unwrap_or_else(PoisonError::into_inner);
        let lock_files = self.lock_files(Purpose::RemovingFiles)?;
        let deleted = self.system.change(|tx| {
            if deleted_by.is_some()
                && self.system.spaces().records.values().any(|record| record.deleted_by == deleted_by)
            {
                return Ok(None);
            }
            let number = self.number(name).ok_or_else(|| no_space(name))?;
            tx.put(space_key(number), &SpaceRecord { name: None, deleted_by, shared: false })
                .map(|()| Some(number))
        })?;
        drop((lock_files, alone));
        deleted.filter(|_| self.owns_all()).map_or(Ok(()), |number| self.load_or_erase(number))
    }

    /// Deletes a space's records in slices, and then its files. After a crash, the next owner finishes this.
    fn erase(&self, number: u32) -> Result<()> {
        let store = self.database.space(number);
        let mut keys = Key::new(Table::Epoch).successor()..Key::EMPTY.all().end;
        if !store.scan(&keys, 1)?.is_empty() {
            let epoch = store.claim()?;
            while let records @ [.., (last, _)] = &store.scan_up_to(&keys, space_store::Limit::SOME)?[..] {
                keys.start = last.clone();
                let changes = records.iter().map(|(key, _)| (key.clone(), None)).collect();
                store.commit(epoch, changes).inspect_err(|error| self.signals.report(error))?;
            }
        }
        self.blob_store.remove_space(number)?;
        match &self.database {
            Database::Postgres(postgres) => postgres.forget(number),
            Database::Local(_) => Ok(()),
        }
    }

    /// Fails every waiting request in every space with `refusal`.
    pub fn close(&self, refusal: &Error) {
        self.all().iter().for_each(|space| space.engine.close(refusal.clone()));
    }
}
