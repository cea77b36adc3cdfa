//! The three programs' command lines, and what they share.

pub mod server;
pub mod space;
pub mod taker;

use crate::failure::{Result, Within};
use crate::terminal::note;
use futures_util::Stream;
use std::io::IsTerminal;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

/// Runs a program and exits with its status. Nothing is dropped on the way out: after a failed
/// write, sled can hang in its destructors.
fn finish(name: &str, threaded: bool, program: impl Future<Output = Result>) -> ! {
    let runtime = if threaded { Builder::new_multi_thread() } else { Builder::new_current_thread() }
        .enable_all()
        .build();
    let runtime = std::mem::ManuallyDrop::new(runtime);
    let Err(failure) =
        runtime.as_ref().within("no threads can be started").and_then(|runtime| runtime.block_on(program))
    else {
        std::process::exit(0);
    };
    if !failure.message.is_empty() {
        note(format_args!("{name}: {}", failure.message));
    }
    std::process::exit(failure.exit as i32)
}

/// Logs go to standard error. `SPACE_LOG` sets their level.
fn start_logging(is_service: bool) {
    let level = std::env::var("SPACE_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(if is_service { Level::INFO } else { Level::WARN });
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .with_max_level(level)
        .log_internal_errors(false);
    if is_service { logs.init() } else { logs.without_time().init() }
}

/// An item for each SIGTERM or Ctrl-C from now on.
pub fn interruptions() -> Result<impl Stream<Item = ()> + Unpin + Send> {
    let listen = |kind| signal(kind).within("signals cannot be handled");
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    Ok(futures_util::stream::poll_fn(move |context| match interrupt.poll_recv(context) {
        std::task::Poll::Pending => terminate.poll_recv(context),
        received => received,
    }))
}
