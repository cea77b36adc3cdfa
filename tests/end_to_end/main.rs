//! The real programs, as separate processes on loopback.

mod client;
mod command_line;
mod examples;
mod files;
mod jsdl;
mod matching;
mod processes;
mod relay;
mod rest;
mod restarts;
mod sweeps;
mod tuples;
mod world;
