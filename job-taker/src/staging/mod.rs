//! Stages a job's input files in and its output files out.

mod buckets;
mod cache;
mod cached;
mod context;
pub mod fingerprint;
mod hosts;
mod inputs;
mod listing;
mod outputs;
mod packing;
mod path_policy;
mod paths;
mod proxy;
mod shared;
mod staged;
mod uris;
mod web;
mod writing;

pub use cache::Cache;
pub use cached::Cached;
pub use context::StagingContext;
pub use hosts::Hosts;
pub use inputs::stage_in;
pub use listing::{OutputFiles, resolve};
pub use outputs::{FOLDER_GONE, Interrupted, stage_out};
pub use path_policy::{PathPolicy, Rights};
pub use paths::{JobPaths, temporary_name};
pub use proxy::Proxy;
pub use shared::{SharedInputs, stage_shared};
pub use space_model::spec::startup::executable;
pub use staged::Staged;
pub use uris::Uris;
