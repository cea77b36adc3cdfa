//! The machine that the taker runs on: its accounts, resources, disks and programs.

pub mod account;
pub mod detect;
pub mod disk;
pub mod fingerprint;
pub mod gpus;
pub mod network;
pub mod tool;
