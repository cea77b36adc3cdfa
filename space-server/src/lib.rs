//! The Jobspace server: durable XML tuple spaces with job rules, over HTTP or through the typed calls of [`service`].
//!
//! `docs/architecture.md` in the repository has the map and the invariants.

mod auth;
mod blobs;
mod blocking;
mod cluster;
mod config;
mod engine;
mod http;
mod installation;
pub mod maintenance;
mod random;
mod registry;
mod server;
pub mod service;
mod tasks;
mod web;

#[cfg(test)]
mod conformance;

pub use auth::{ClientCertificates, Oidc};
pub use config::Config;
pub use http::LOG_TARGET as REQUEST_LOG;
pub use http::openapi;
pub use installation::{Replace, reset_secrets};
pub use server::Server;
pub use space_core::error::Error;
