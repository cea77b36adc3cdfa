//! The storage of all spaces of an installation, which is either the data folder or PostgreSQL.

use super::postgres::{Lock, Postgres, Purpose};
use super::{Changes, Local, Store};
use space_core::error::Result;

#[derive(Clone)]
pub enum Database {
    Local(Local),
    Postgres(Postgres),
}

/// A lock against the other servers of a PostgreSQL database. With a local store there are none, and it is empty.
pub struct Guard(Option<Lock>);

impl Guard {
    /// Fails if the lock has been lost since it was taken.
    pub fn confirm(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), Lock::confirm)
    }
}

impl Database {
    pub fn space(&self, number: u32) -> Box<dyn Store> {
        match self {
            Self::Local(local) => Box::new(local.space(number)),
            Self::Postgres(postgres) => Box::new(postgres.space(number)),
        }
    }

    /// The store for the space's owner. As the only writer, it may cache records.
    pub fn owned_space(&self, number: u32) -> Box<dyn Store> {
        match self {
            Self::Local(_) => self.space(number),
            Self::Postgres(postgres) => Box::new(postgres.owned_space(number)),
        }
    }

    /// Visits changes that, applied in order, give a consistent snapshot of the spaces.
    pub fn copy(
        &self,
        spaces: impl FnOnce() -> Result<Vec<u32>>,
        visit: impl FnMut(u32, Changes) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Local(local) => local.copy(spaces, visit),
            Self::Postgres(postgres) => postgres.copy(visit),
        }
    }

    /// Commits without checking the space's epoch.
    pub fn apply(&self, space: u32, changes: Changes) -> Result<()> {
        match self {
            Self::Local(local) => local.apply(space, changes),
            Self::Postgres(postgres) => postgres.apply(space, changes),
        }
    }

    /// Takes the lock for `purpose`. Returns `None` while another server holds a conflicting lock.
    pub fn guard(&self, purpose: Purpose) -> Result<Option<Guard>> {
        match self {
            Self::Local(_) => Ok(Some(Guard(None))),
            Self::Postgres(postgres) => Ok(postgres.lock(purpose)?.map(|lock| Guard(Some(lock)))),
        }
    }

    pub fn close(&self) {
        match self {
            Self::Local(local) => local.close(),
            Self::Postgres(postgres) => postgres.close_connections(),
        }
    }
}
