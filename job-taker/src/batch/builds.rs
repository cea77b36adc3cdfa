//! Lets a pilot have its head node build an environment or pull an image in the shared folder, since compute nodes often have
//! no network. The request and the answer are files in the pilot's mailbox.

use super::folder::BatchFolder;
use super::mailbox::Mailbox;
use crate::executor::{JobContext, software};
use crate::os::disk::off_thread;
use crate::site::recipe::{BuildFailure, Built, HeadNode, Recipe};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use space_model::spec::{ENVIRONMENT_FILES, Runtime, Source};
use std::collections::HashSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::sleep;

const REQUEST: &str = "build.";
const ANSWER: &str = "built.";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The most builds that one pilot has under way.
const AT_ONCE: usize = 4;

type Answer = Result<Built, BuildFailure>;

async fn ask(mailbox: Mailbox, recipe: Recipe) -> io::Result<Answer> {
    let (id, asking) = (uuid::Uuid::new_v4().simple().to_string(), mailbox.clone());
    let (request, answer) = (format!("{REQUEST}{id}"), format!("{ANSWER}{id}"));
    off_thread(move || asking.put(&request, &recipe)).await?;
    loop {
        sleep(POLL_INTERVAL / 2).await;
        let (mailbox, answer) = (mailbox.clone(), answer.clone());
        if let Some(answer) =
            off_thread(move || mailbox.look()?.has(&answer).then(|| mailbox.get(&answer)).transpose()).await?
        {
            return Ok(answer);
        }
    }
}

/// A pilot's side.
pub fn connect(mailbox: Mailbox) -> HeadNode {
    let (head_node, mut requests): (HeadNode, _) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some((recipe, reply)) = requests.recv().await {
            let asking = ask(mailbox.clone(), recipe);
            tokio::spawn(async { reply.send(asking.await.unwrap_or_else(|error| Err(error.into()))).ok() });
        }
    });
    head_node
}

/// The mailbox belongs to the pilot's account, so a request is trusted no more than a job of that account.
fn admit(context: &JobContext, folder: &BatchFolder, recipe: &Recipe) -> io::Result<()> {
    let (offer, account) = (&context.policy.offer, context.policy.account(&recipe.owner));
    let is_plain = |file: &space_model::spec::Input| {
        file.name.starts_with(ENVIRONMENT_FILES) && matches!(file.source.parse(), Ok(Source::Inline { .. }))
    };
    let is_allowed = offer.accepts(&recipe.owner)
        && account.map(|account| account.uid) == folder.account.as_ref().map(|account| account.uid)
        && offer.runtimes.iter().any(|name| name == recipe.runtime.name())
        && (recipe.is_environment() || recipe.runtime == Runtime::Apptainer)
        && recipe.files.iter().all(is_plain);
    if is_allowed { Ok(()) } else { Err(io::Error::other("its head node does not allow that")) }
}

async fn answer(context: &JobContext, folder: &Arc<BatchFolder>, id: String) -> Option<software::Provided> {
    let request = format!("{REQUEST}{id}");
    let providing = async {
        let recipe: Recipe = folder.with_mailbox(move |mailbox| mailbox.get(&request)).await?;
        admit(context, folder, &recipe)?;
        software::provide(context, &recipe, "").await
    };
    let provided = providing.await;
    let answer: Answer = provided.as_deref().cloned().map_err(Clone::clone);
    loop {
        let (name, answer) = (format!("{ANSWER}{id}"), answer.clone());
        match folder.with_mailbox(move |mailbox| mailbox.put(&name, &answer)).await {
            Ok(()) => return provided.ok(),
            Err(_) => sleep(POLL_INTERVAL).await,
        }
    }
}

/// The head node's side. What the pilot was given stays in the cache until this is dropped. A restarted head node answers all
/// requests again, and so holds the same.
pub async fn serve(context: &JobContext, folder: &Arc<BatchFolder>) -> Infallible {
    let (mut seen, mut building, mut held) = (HashSet::new(), FuturesUnordered::new(), Vec::new());
    while !context.policy.offer.runtimes.is_empty() {
        tokio::select! {
            Some(provided) = building.next() => held.extend(provided),
            () = sleep(POLL_INTERVAL) => {
                let (listing, room) = (folder.look().await, AT_ONCE - building.len());
                let new = listing.ending_after(REQUEST).filter(|id| seen.insert(id.clone())).take(room);
                building.extend(new.map(|id| answer(context, folder, id)));
            }
        }
    }
    std::future::pending().await
}
