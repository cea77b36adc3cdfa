//! Adds `--local` to the verbs that can read the kept store of a run.

use super::Context;
use crate::failure::Result;
use clap::Args;

#[derive(Args)]
pub struct OrLocal<Verb: Args> {
    #[command(flatten)]
    verb: Verb,
    /// Read this folder's latest run with --local that is kept, and not a server; the ID may then be left out
    #[arg(long, conflicts_with_all = ["url", "access", "profile", "space"])]
    local: bool,
}

impl<Verb: Args> OrLocal<Verb> {
    pub async fn run(
        self,
        context: &mut Context,
        run: impl AsyncFnOnce(Verb, &mut Context) -> Result,
    ) -> Result {
        if !self.local {
            return run(self.verb, context).await;
        }
        #[cfg(not(feature = "local"))]
        return Err(crate::failure::needs_local_feature("--local"));
        #[cfg(feature = "local")]
        crate::local::with_latest_run(async |access, batch| {
            context.connect.local = Some((access, batch));
            run(self.verb, context).await
        })
        .await
    }
}
