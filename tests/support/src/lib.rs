//! Starts the programs and services that the tests and the benchmarks need, and stops them afterwards.

#![allow(clippy::new_without_default, reason = "starting a server is no default")]

pub mod batch_system;
pub mod pages;
pub mod postgres;
pub mod relay;
mod watchdog;
pub mod world;
