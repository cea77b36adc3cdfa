//! Turns a job's undo code into something that a taker can run.

use super::{JobSpec, SHELL};
use crate::{Invalid, invalid};

impl JobSpec {
    pub(super) fn check_undo(&self) -> Result<(), Invalid> {
        if self.recovery.undo.is_none() {
            return Ok(());
        } else if self.recovery.replicas > Some(1) || self.recovery.duplicate_stragglers {
            invalid!(
                "a failed replica's undo would destroy the work of the others; leave out one or the other"
            );
        } else if !self.recovery.checkpoint.is_empty() {
            invalid!(
                "an undo would take back the work that a checkpoint goes on from; leave out one or the other"
            );
        } else if self.command.call.is_some() || self.command.service.is_some() || !self.has_program() {
            invalid!("only a job that runs a command can have an undo");
        }
        Ok(())
    }

    /// Has the undo run after the setup lines. If it fails, the program does not start.
    #[doc(hidden)]
    pub fn undo_first(&mut self) {
        self.command.setup.extend(self.recovery.undo.iter().map(|code| {
            format!("( :\n{code}\n) </dev/null >&2 || {{ code=$?; echo \"its undo failed with code $code\" >&2; exit $code; }}")
        }));
    }

    /// Has the undo run in the place of the program, as one process in the same environment.
    #[doc(hidden)]
    pub fn undo_only(&mut self) {
        self.undo_first();
        let command = &mut self.command;
        (command.executable, command.arguments) = (Some(SHELL.into()), vec!["-c".into(), ":".into()]);
        (command.executables, command.stdin, command.stdout, command.stderr) = Default::default();
        (self.requires.parallel, self.requires.nodes) = (None, None);
        self.requires.limits.clear();
    }
}
