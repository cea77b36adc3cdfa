//! The native part of the Python package `jobspace`: a thin, blocking form of `space-client`.
//!
//! Messages cross as JSON text, in the shapes of the REST interface.

mod batch;
mod connection;
mod jobs;
mod service;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        batch::{Batch, Template},
        connection::Connection,
        jobs::Jobs,
        service::{Call, Service},
    };
}
