//! Carries out the request for a file that a site may keep.

use super::{Answer, Context, Reply, Request, StateMachine};
use crate::jobs::Whereabouts;
use crate::store::Tx;

impl Reply for Whereabouts {}

/// Has a file brought to the server if a site keeps it. It is repeated until the file is there.
#[derive(Clone)]
pub struct WantFile {
    pub hash: String,
    /// For the taker role, the owner of the job that has the file as an input.
    pub owner: Option<String>,
}

impl Request for WantFile {
    type Reply = Whereabouts;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(machine.jobs.want_file(&context.caller, self.owner.as_deref(), &self.hash)))
    }
}
