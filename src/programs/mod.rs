//! Defines the three programs' command lines and their shared start-up code.

mod logging;
mod maintenance;
mod reset_secrets;
pub mod server;
pub mod space;
pub mod taker;

use crate::failure::{ErrorContext, Result};
use crate::terminal::note;
use clap::{Command, CommandFactory};
use tokio::runtime::Builder;

const HELP_WIDTH: usize = 110;

fn command_lines() -> [Command; 3] {
    [space::Options::command(), server::Options::command(), taker::Options::command()]
}

/// Runs a program and exits with its status. The runtime is not dropped, since that would wait
/// for transfers and blocked reads that nobody needs any more.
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
    if logging::writes_json() {
        tracing::error!("{}", failure.message);
    } else if !failure.message.is_empty() {
        note(format_args!("{name}: {}", failure.message));
    }
    std::process::exit(failure.exit as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_explained(command: &Command) {
        let name = command.get_name();
        assert!(command.get_about().is_some(), "{name}");
        for argument in command.get_arguments() {
            assert!(argument.get_help().is_some(), "{name}: {}", argument.get_id());
        }
        command.get_subcommands().filter(|verb| !verb.is_hide_set()).for_each(assert_explained);
    }

    #[test]
    fn every_verb_and_argument_is_sound_and_explained() {
        for command in command_lines() {
            assert_explained(&command);
            command.debug_assert();
        }
    }
}
