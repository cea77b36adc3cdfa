//! Manages the data folder: its lock, its format version and the access file.

use space_core::error::{Kind, Result, refuse};
use space_model::wire::AccessFile;
use space_store::disk::{create_folder, failure, read, sync_folder, write};
use space_store::other_format;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub struct Folder {
    path: PathBuf,
    _lock: File,
}

/// The format version of the whole data folder. Format 1 has records of format 1, and never splits a value into pieces.
const FORMAT: u32 = 2;
/// Every version must keep this file where it is.
const FORMAT_FILE: &str = "store/format";
/// While this file exists, the store is only partly restored.
const RESTORING: &str = "restoring";
/// This file exists if the folder was last used with PostgreSQL.
const POSTGRES_MARKER: &str = "uses-postgres";

/// Refuses a folder that this version must not write to. It changes nothing.
pub fn check_format(path: &Path) -> Result<()> {
    match read(&path.join(FORMAT_FILE))? {
        Some(format) if !matches!(format.trim().parse(), Ok(1..=FORMAT)) => {
            Err(other_format(path.display(), format.trim(), FORMAT))
        }
        _ => Ok(()),
    }
}

const LOCK_WAIT: std::time::Duration = std::time::Duration::from_secs(1);

impl Folder {
    fn lock(path: &Path) -> Result<Self> {
        check_format(path)?;
        let folder = Self::lock_any_format(path)?;
        // Check again, since a later version may have upgraded the folder before we got the lock.
        check_format(path).map(|()| folder)
    }

    fn lock_any_format(path: &Path) -> Result<Self> {
        create_folder(path).map_err(failure(path))?;
        // A failing disk is often mounted read-only, and checking it and backing it up must still work.
        let lock = File::options().create(true).append(true).open(path.join("lock"));
        let lock =
            lock.or_else(|error| File::open(path.join("lock")).map_err(|_| error)).map_err(failure(path))?;
        // sled starts a child process when it opens. If the server is killed just then, the child holds the lock a moment longer.
        let (began, mut locked) = (std::time::Instant::now(), lock.try_lock());
        while matches!(locked, Err(TryLockError::WouldBlock)) && began.elapsed() < LOCK_WAIT {
            std::thread::sleep(LOCK_WAIT / 100);
            locked = lock.try_lock();
        }
        match locked {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => refuse!(
                Busy,
                "another server is using {}; stop it, or give this one its own --data folder",
                path.display()
            ),
            Err(TryLockError::Error(error)) => return Err(failure(path)(error)),
        }
        Ok(Self { path: path.into(), _lock: lock })
    }

    fn create_store(&self) -> Result<()> {
        space_store::Local::create(&self.database()).map_err(failure(&self.path))?;
        self.write(FORMAT_FILE, &format!("{FORMAT}\n"))
    }

    /// Syncs the format file, which a killed start may have left unsynced. It must reach the disk before any data in that format.
    pub fn sync_format(&self) -> Result<()> {
        let path = self.path(FORMAT_FILE);
        let sync = File::open(&path).and_then(|file| file.sync_all());
        sync.and_then(|()| sync_folder(&self.database())).map_err(failure(&path))
    }

    /// Writes the current format number, so that earlier versions refuse the data that this one is about to write.
    pub fn upgrade(&self) -> Result<()> {
        let (path, text) = (self.path(FORMAT_FILE), format!("{FORMAT}\n"));
        if self.read(FORMAT_FILE)?.is_some_and(|format| format == text) {
            return Ok(());
        }
        // Writing in place takes no room on a full disk, and one byte cannot be torn.
        let write = |file: File| file.write_all_at(text.as_bytes(), 0).and_then(|()| file.sync_data());
        File::options().write(true).open(&path).and_then(write).map_err(failure(&path))
    }

    /// Opens a folder for salvage. It must have a store, but anything else may be missing.
    pub fn damaged(path: &Path) -> Result<Self> {
        if !path.join("store").is_dir() {
            refuse!(Invalid, "{} has no store; name a server's data folder with --data", path.display());
        }
        match read(&path.join(FORMAT_FILE)) {
            Ok(Some(format)) if format.trim().parse().is_ok_and(|format: u32| format > FORMAT) => {
                Self::lock(path)
            }
            _ => Self::lock_any_format(path),
        }
    }

    /// Like [`Self::for_restore`], but the folder must be empty.
    pub fn for_salvage(path: &Path) -> Result<Self> {
        if fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some()) {
            refuse!(Conflict, "{} is not empty, and nothing was changed; name a new folder", path.display());
        }
        Self::for_restore(path)
    }

    /// Makes an empty store, which no server opens before [`Self::finish_restore`].
    pub fn for_restore(path: &Path) -> Result<Self> {
        let folder = Self::lock(path)?;
        let store = folder.database();
        if store.exists() && folder.read(RESTORING)?.is_none() {
            refuse!(
                Conflict,
                "{} exists, and nothing was changed; move it away, or restore into another folder",
                store.display()
            );
        } else if store.exists() {
            fs::remove_dir_all(&store).map_err(failure(&store))?;
        }
        folder.write(RESTORING, "")?;
        folder.create_store().map(|()| folder)
    }

    pub fn finish_restore(self) -> Result<()> {
        fs::remove_file(self.path.join(POSTGRES_MARKER)).ok();
        fs::remove_file(self.path.join(RESTORING))
            .and_then(|()| sync_folder(&self.path))
            .map_err(failure(&self.path))
    }

    /// Opens the folder of a server whose store is in PostgreSQL.
    pub fn without_store(path: &Path) -> Result<Self> {
        Self::lock(path)
    }

    /// Records that PostgreSQL is in use, so that a start without `--store` does not serve an empty or outdated local store.
    pub fn note_database(&self, name: &str) -> Result<()> {
        self.write(POSTGRES_MARKER, name)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let folder = Self::lock(path)?;
        if let Some(database) = folder.read(POSTGRES_MARKER)? {
            refuse!(
                Conflict,
                "{} was last used with --store {database}; add that, or to use a store in the folder, remove {POSTGRES_MARKER} from it",
                path.display()
            );
        } else if folder.read(RESTORING)?.is_some() {
            refuse!(
                Conflict,
                "a restore or a salvage into {} was not finished; run `space-server restore` again, or remove the folder and salvage again",
                path.display()
            );
        }
        if folder.read(FORMAT_FILE)?.is_none() {
            if space_store::Local::was_opened(&folder.database()) {
                refuse!(
                    Conflict,
                    "{} is missing, so the store's format is unknown; put that file back, restore a backup, or use `space-server check --salvage DIR`",
                    folder.path(FORMAT_FILE).display()
                );
            }
            folder.create_store()?;
        }
        Ok(folder)
    }

    /// Opens only a folder that a server has used.
    pub fn existing(path: &Path) -> Result<Self> {
        if !path.join("store").is_dir() && !path.join(POSTGRES_MARKER).is_file() {
            refuse!(Invalid, "{} is not a data folder of a server; name one with --data", path.display());
        }
        Self::open(path)
    }

    pub fn database(&self) -> PathBuf {
        self.path.join("store")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    fn read(&self, name: &str) -> Result<Option<String>> {
        read(&self.path.join(name))
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        write(&self.path.join(name), text)
    }

    /// The admin token from the last start, or a new one.
    pub fn token(&self) -> Result<String> {
        let Some(text) = self.read("access.toml")? else {
            return Ok(crate::auth::new_token());
        };
        match toml::from_str::<AccessFile>(&text) {
            Ok(access) if !access.token.is_empty() => Ok(access.token),
            _ => refuse!(
                Invalid,
                "{} needs the keys url and token; remove it to get a new token",
                self.path.join("access.toml").display()
            ),
        }
    }

    /// Whether somebody has removed the access file since a server last ran here with a database.
    pub fn access_was_removed(&self) -> Result<bool> {
        Ok(self.read(POSTGRES_MARKER)?.is_some() && self.read("access.toml")?.is_none())
    }

    pub fn publish_access(&self, access: &AccessFile) -> Result<()> {
        let text = toml::to_string(access).map_err(|error| Kind::Invalid.because(error.to_string()))?;
        self.write("access.toml", &text)
    }
}
