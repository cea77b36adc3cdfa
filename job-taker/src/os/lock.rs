//! Locks names for the whole machine, so that takers do not hand out the same core, GPU or device.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// An abstract socket. All accounts share its name, and it is released when it is dropped or its process ends.
pub struct Lock(#[allow(dead_code, reason = "binding it is all that it is for")] UnixDatagram);

impl Lock {
    /// None if somebody holds it.
    pub fn take(name: &str) -> Option<Self> {
        let address = SocketAddr::from_abstract_name(format!("job-taker-{name}")).ok()?;
        UnixDatagram::bind_addr(&address).ok().map(Self)
    }
}
