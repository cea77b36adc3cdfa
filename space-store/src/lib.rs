//! Keeps the records of all spaces durable: in a data folder, with a journal and sled, or in PostgreSQL.
//!
//! Both implement the trait [`Store`] of `space-core`. They know the layout of keys, and none of the rules for jobs or tuples.

pub mod background;
mod bundles;
mod database;
pub mod disk;
mod local;
mod packing;
mod postgres;

#[cfg(test)]
mod tests;

pub use database::{Database, Guard};
pub use local::{Local, Loss, Thresholds};
pub use packing::{pack, unpack};
pub use postgres::{HeartbeatConnection, Member, Membership, Postgres, Purpose, StoredSecret};
pub use space_core::store::*;
