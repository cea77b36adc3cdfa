//! The job taker: it pulls the jobs that its site allows from a space, runs them and reports the results.
//!
//! It makes only outgoing connections, unless it is a relay. A program that embeds it must call [`serve_if_spawner`] first in
//! `main`.

mod batch;
mod check;
mod error;
mod executor;
mod fuzzing;
mod health;
mod leases;
mod link;
mod node;
mod os;
mod relay;
mod site;
mod staging;
mod state;
mod stored;
mod taker;
mod transfer;

pub use check::{Finding, check};
pub use error::Error;
pub use executor::spawner::serve_if_spawner;
pub use fuzzing::{read_as_every_batch_system, read_as_site_file};
pub use node::run_in_batch_job;
pub use os::state_folder::state_folder;
pub use site::{Site, site_file};
pub use space_client::Stop;
pub use state::TakerCore;
pub use taker::{run, run_in_spaces};
