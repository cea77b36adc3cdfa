//! Calls: jobs that a taker hands to a worker, which is a process that it keeps running. `docs/reference/workers.md` has the protocol.

use super::{Input, JobSpec, parallel};
use crate::{Invalid, invalid};

/// The file of a call's result that holds the worker's answer.
pub const ANSWER: &str = ".answer";
/// A file that a worker may write for data that does not fit into its answer. It comes back even if outputs are declared.
pub const ANSWER_DATA: &str = ".answer.data";
/// The folder of a call's shared inputs.
pub const SHARED_INPUTS: &str = ".shared";

impl Input {
    /// The hash of a stored file that is named `.shared/HASH`. Calls only read such an input, so they can share one copy.
    #[doc(hidden)]
    pub fn shared_hash(&self) -> Option<&str> {
        let name = self.name.strip_prefix(SHARED_INPUTS)?.strip_prefix('/')?;
        (name == self.source && crate::id::is_hash(name)).then_some(name)
    }
}

impl JobSpec {
    /// Whether the job needs files in a folder of its own before it starts.
    #[doc(hidden)]
    pub fn has_own_inputs(&self) -> bool {
        let mut inputs = self.files.inputs.iter().filter(|input| !self.is_software(input));
        inputs.any(|input| self.command.call.is_none() || input.shared_hash().is_none())
    }

    pub(super) fn check_call(&self) -> Result<(), Invalid> {
        let command = &self.command;
        if command.call.is_none() {
            return Ok(());
        } else if parallel::Shape::of(self).is_some() {
            invalid!("a call runs in one process, so it cannot ask for nodes or processes; ask for cores");
        } else if [&command.stdin, &command.stdout, &command.stderr].iter().any(|file| file.is_some()) {
            invalid!("a call's worker uses its standard streams itself, so they cannot be files");
        }
        Ok(())
    }
}
