use super::Context;
use crate::failure::Result;
use crate::ids::Ids;
use crate::terminal::{counted, note};
use clap::Args;
use space_model::wire::Changed;

#[derive(Args)]
pub struct Cancel {
    #[command(flatten)]
    ids: Ids,
}

impl Cancel {
    pub async fn run(self, context: &mut Context) -> Result {
        let (client, mut changed) = (context.connect.client()?, 0);
        for id in self.ids.required(&client).await? {
            changed += client.cancel(id).await?;
        }
        if context.json {
            return context.out.json(&Changed { changed });
        }
        note(format_args!("{} cancelled", counted(changed, "job")));
        Ok(())
    }
}
