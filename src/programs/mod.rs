//! Defines the three programs' command lines and their shared start-up code.

mod logging;
#[cfg(feature = "local")]
mod maintenance;
#[cfg(all(test, feature = "local"))]
mod reference;
#[cfg(feature = "local")]
mod reset_secrets;
#[cfg(feature = "local")]
pub mod server;
pub mod space;
mod start;
#[cfg(feature = "local")]
pub mod taker;
