//! Has a function for each route. Each takes the permission that its route names, and the request.

pub mod accounts;
pub mod batches;
pub mod control;
pub mod dashboard;
pub mod data;
mod download;
pub mod files;
pub mod history;
pub mod jobs;
pub mod leases;
pub mod limits;
pub mod server;
pub mod services;
pub mod spaces;
pub mod takers;
pub mod tuples;
pub mod watch;
