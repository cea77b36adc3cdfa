//! Turns a job's undo code into something that a taker can run.

use super::{JobSpec, SHELL, shell_quote};

use crate::{Invalid, invalid};

/// How the last line of a job's standard error begins if [`JobSpec::undo_first`] has kept its program from starting.
pub const UNDO_FAILED: &str = "its undo failed with code";

/// What [`JobSpec::undo_only`] prints once its setup lines are through, since one of those may exit with 0.
pub const UNDO_BEGINS: &str = "the undo begins";

/// Like the program, the undo sees only what the setup lines export. In a shell of its own, `set -e` works too.
fn in_shell(code: &str) -> String {
    format!("\"${{BASH:-sh}}\" -c {} undo </dev/null", shell_quote(code))
}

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
        } else if self.command.call.is_some() || self.command.service.is_some() {
            invalid!("only a job that runs a command can have an undo");
        }
        Ok(())
    }

    /// Has the undo run after the setup lines, for a batch job, which is one script. If it fails, the program does not start.
    /// Otherwise what it prints is dropped, since the job's rules are about the program's output.
    #[doc(hidden)]
    pub fn undo_first(&mut self) {
        self.command.setup.extend(self.recovery.undo.iter().map(|code| {
            let failure = format!(r#"printf '%s\n{UNDO_FAILED} %s\n' "$space_said" $? >&2; exit 125"#);
            format!("space_said=$({} 2>&1) || {{ {failure}; }}", in_shell(code))
        }));
    }

    /// Has the undo run in the place of the program, as one process in the same environment.
    #[doc(hidden)]
    pub fn undo_only(&mut self) {
        // A setup line may redirect the standard output.
        self.command.setup.insert(0, "exec 9>&1".into());
        self.command.setup.extend(
            self.recovery
                .undo
                .iter()
                .map(|code| format!("printf '{UNDO_BEGINS}' >&9; exec {} >&2 9>&-", in_shell(code))),
        );
        let command = &mut self.command;
        (command.executable, command.arguments) = (Some(SHELL.into()), vec!["-c".into(), ":".into()]);
        (command.executables, command.stdin, command.stdout, command.stderr) = Default::default();
        (self.requires.parallel, self.requires.nodes) = (None, None);
        self.requires.limits.clear();
    }
}
