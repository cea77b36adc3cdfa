//! Runs a program on an async runtime, and turns its result into a message and an exit status.

use super::logging;
use crate::failure::{ErrorContext, Result};
use crate::terminal::note;
use std::time::Duration;
use tokio::runtime::Builder;

pub const HELP_WIDTH: usize = 110;
/// The allocator keeps about 10 MB for each thread that has handled large buffers, until the thread ends. tokio uses its
/// threads for blocking work in turn, so with its default of ten seconds a steady load keeps all that any burst has started.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(20);

/// Runs a program and exits with its status. The runtime is not dropped, since that would wait
/// for transfers and blocked reads that nobody needs any more.
pub fn run_and_exit(name: &str, threaded: bool, program: impl Future<Output = Result>) -> ! {
    let runtime = if threaded { Builder::new_multi_thread() } else { Builder::new_current_thread() }
        .thread_keep_alive(IDLE_THREAD_LIFE)
        .enable_all()
        .build();
    let runtime = std::mem::ManuallyDrop::new(runtime);
    let Err(failure) =
        runtime.as_ref().within("no threads can be started").and_then(|runtime| runtime.block_on(program))
    else {
        std::process::exit(0);
    };
    if logging::writes_json() {
        tracing::error!("{}", failure.message);
    } else if !failure.message.is_empty() {
        note(format_args!("{name}: {}", failure.message));
    }
    std::process::exit(failure.exit as i32)
}
