//! Implements `space close`, which declares that open batches have all their jobs.

use super::Context;
use crate::failure::Result;
use crate::terminal::note;
use clap::Args;
use space_client::Id;

#[derive(Args)]
pub struct Close {
    /// A batch that was submitted with --open
    #[arg(value_name = "ID", required = true)]
    ids: Vec<Id>,
}

impl Close {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        for id in self.ids {
            let status = client.close(id).await?;
            if context.json {
                context.out.json(&status)?;
            } else {
                note(format_args!("batch {} is closed, with {}", status.batch, status.summary()));
            }
        }
        Ok(())
    }
}
