//! Runs a server and a taker for another program, which is the Python package with `local=True`.

use super::server::{with_server, with_taker};
use super::stores::{self, Store};
use crate::failure::{ErrorContext, Result};
use crate::terminal::Out;
use clap::Args;
use futures_util::TryStreamExt;
use job_taker::Site;
use space_client::BatchStatus;
use tokio::io::{AsyncBufReadExt, BufReader};

#[derive(Args)]
pub struct Serve {
    /// The cores to use
    #[arg(long)]
    cpus: Option<u32>,
    /// Keep the store under this key
    #[arg(long)]
    key: Option<String>,
}

impl Serve {
    /// Prints the server's URL and token, and runs until standard input ends. So nothing outlasts a program that was killed.
    pub async fn run(self, out: &mut Out) -> Result {
        let mut site = Site::default();
        site.cpus = self.cpus;
        stores::remove_expired();
        // Commands' keys have no NUL, so the two kinds cannot meet.
        let store = self.key.as_ref().map_or_else(Store::new, |key| Store::for_key(&format!("\0{key}")))?;
        let mut input = BufReader::new(tokio::io::stdin()).lines();
        let outcome = with_server(&store, async |server| {
            // What an earlier run has left must not start before the program has asked for it again.
            let batches: Vec<BatchStatus> = server.client.batches().try_collect().await?;
            for batch in batches.iter().filter(|batch| !batch.is_done()) {
                server.client.cancel(batch.batch).await?;
            }
            with_taker(&server.client, (site, &store), async |mut taker| {
                out.json(&serde_json::json!({ "url": server.access.url(), "token": server.token }))?;
                out.flush()?;
                tokio::select! {
                    line = input.next_line() => line.map(drop).within("standard input"),
                    _ = taker.alive.changed() => Ok(()),
                }
            })
            .await
        })
        .await;
        if self.key.is_some() {
            store.keep()
        } else {
            store.remove()
        }
        outcome
    }
}
