//! The Jobspace server: durable XML tuple spaces with job rules, over HTTP.
//!
//! `docs/architecture.md` in the repository has the map and the invariants.

mod auth;
mod cluster;
mod engine;
mod fair_queue;
mod files;
mod http;
mod installation;
pub mod maintenance;
mod registry;
mod server;
mod tasks;
mod web;

#[cfg(test)]
mod conformance;

pub use auth::{ClientCertificates, Oidc};
#[doc(hidden)]
pub use http::LOG_TARGET as REQUEST_LOG;
pub use http::openapi;
pub use installation::{Replace, reset_secrets};
pub use server::{Config, Server};
pub use space_core::error::Error;
