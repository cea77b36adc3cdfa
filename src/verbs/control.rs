//! Implements `space cancel`, `hold`, `release` and `purge`, which differ only in their request.

use super::Context;
use crate::failure::Result;
use crate::ids::Ids;
use crate::terminal::note;
use space_client::{Client, Id};
use space_model::text::counted;
use space_model::wire::Changed;

/// Sends `request` for each ID, and reports how many jobs changed. `done` is the word for that, such as "cancelled".
pub async fn change(
    context: &mut Context,
    ids: &Ids,
    done: &str,
    request: impl AsyncFn(&Client, Id) -> space_client::Result<u64>,
) -> Result {
    let (client, mut changed) = (context.connect.client()?, 0);
    for id in ids.required(&client).await? {
        changed += request(&client, id).await?;
    }
    report(context, changed, done)
}

pub fn report(context: &mut Context, changed: u64, done: &str) -> Result {
    if context.json {
        return context.out.json(&Changed { changed });
    }
    note(format_args!("{} {done}", counted(changed, "job")));
    Ok(())
}
