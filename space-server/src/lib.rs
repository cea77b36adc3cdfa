//! The Jobspace server: durable XML tuple spaces with job rules, over HTTP.
//!
//! `docs/architecture.md` in the repository has the map and the invariants.

mod auth;
mod background;
mod caller;
mod cluster;
mod disk;
mod engine;
mod error;
mod fair_queue;
mod files;
mod http;
mod installation;
mod jobs;
pub mod maintenance;
mod meters;
mod quota;
mod registry;
#[doc(hidden)]
pub mod replay;
mod schedule;
mod server;
mod space;
mod state_machine;
mod store;
mod tasks;
mod web;

#[cfg(test)]
mod conformance;
#[cfg(test)]
mod simulation;

pub use auth::{ClientCertificates, Oidc};
pub use error::Error;
#[doc(hidden)]
pub use http::LOG_TARGET as REQUEST_LOG;
pub use http::openapi;
pub use installation::{Replace, reset_secrets};
pub use server::{Config, Server};
