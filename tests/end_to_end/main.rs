//! The real programs, as separate processes on loopback.

mod chaos;
mod checkpoints;
mod client;
mod command_line;
mod examples;
mod failures;
mod files;
mod jsdl;
mod matching;
mod processes;
mod relay;
mod rest;
mod restarts;
mod storage;
mod sweeps;
mod tuples;
mod world;
