//! Listens for the signals that ask a program to stop.

use crate::failure::{ErrorContext, Result};
use futures_util::Stream;
use tokio::signal::unix::{SignalKind, signal};

/// The signals that this process ignores, with signal 1 in the lowest bit. None if `/proc` does not tell.
pub fn ignored() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok())
}

/// An item for each SIGTERM, Ctrl-C or hang-up from now on.
pub fn interruptions() -> Result<impl Stream<Item = ()> + Unpin + Send> {
    // Under `nohup`, a hang-up stays ignored.
    let hangup = ignored().is_some_and(|mask| mask & 1 == 0).then(SignalKind::hangup);
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
    let signals = kinds.map(signal).collect::<Result<Vec<_>, _>>().within("signals cannot be handled")?;
    let streams = signals
        .into_iter()
        .map(|mut signal| futures_util::stream::poll_fn(move |context| signal.poll_recv(context)));
    Ok(futures_util::stream::select_all(streams))
}
