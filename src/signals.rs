//! Listens for signals, such as those that ask a program to stop.

use crate::failure::{ErrorContext, Result};
use futures_util::stream::{self, Stream, StreamExt};
use rustix::process::Signal;
use std::os::unix::process::CommandExt;
use tokio::signal::unix::{SignalKind, signal};

/// Whether this process ignores a signal, as it does a hang-up under `nohup`. None if `/proc` does not tell.
fn is_ignored(kind: Signal) -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok())?;
    Some((mask >> (kind.as_raw() - 1)) & 1 == 1)
}

/// Each of these signals that arrives from now on.
pub fn listen(kinds: Vec<Signal>) -> Result<impl Stream<Item = Signal> + Unpin + Send> {
    let mut streams = Vec::new();
    for kind in kinds {
        let mut listener = signal(SignalKind::from_raw(kind.as_raw())).within("signals cannot be handled")?;
        streams.push(stream::poll_fn(move |context| listener.poll_recv(context)).map(move |()| kind));
    }
    Ok(stream::select_all(streams))
}

/// Like [`listen`], but the signals that the caller ignores stay ignored, also for the programs that we start.
pub fn listen_unless_ignored(mut kinds: Vec<Signal>) -> Result<impl Stream<Item = Signal> + Unpin + Send> {
    kinds.retain(|kind| is_ignored(*kind) != Some(true));
    listen(kinds)
}

/// An item for each SIGTERM, Ctrl-C or hang-up from now on.
pub fn interruptions() -> Result<impl Stream<Item = ()> + Unpin + Send> {
    let mut kinds = vec![Signal::INT, Signal::TERM];
    // Under `nohup`, a hang-up stays ignored.
    kinds.extend((is_ignored(Signal::HUP) == Some(false)).then_some(Signal::HUP));
    Ok(listen(kinds)?.map(drop))
}

/// Ends this process by a signal, and returns only if that fails. It takes a new program to restore the default action of a
/// signal that was handled.
pub fn die_of(number: i32) {
    _ = std::process::Command::new(space_model::spec::SHELL)
        .args(["-c", &format!("kill -{number} $$")])
        .exec();
}
