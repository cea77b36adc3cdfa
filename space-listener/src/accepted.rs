//! Describes a connection after its handshake, with or without TLS.

use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncWrite};

/// A connection that is ready for its first request.
pub struct Accepted {
    pub io: Box<dyn Io>,
    pub certificate: Option<Arc<[u8]>>,
    pub is_http2: bool,
}

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
