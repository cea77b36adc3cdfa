//! What is specific to Linux: `/proc` and `/sys`, accounts, file systems, and starting processes. It has all `unsafe` code.

pub mod account;
pub mod disk;
pub mod gpu_cards;
pub mod gpus;
pub mod host;
pub mod lock;
pub mod memory;
pub mod network;
pub mod processes;
pub mod spawn;
pub mod state_folder;
pub mod tool;
