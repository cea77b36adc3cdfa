//! Streams a space's changes, and resumes automatically after a broken connection.

use crate::transport::{Call, POLL};
use crate::{Client, Error, Items, Query, Result};
use reqwest::Response;
use space_model::wire::Event;

struct Watch {
    client: Client,
    template: String,
    after: Option<u64>,
    response: Option<Response>,
    unread: Vec<u8>,
}

enum Message {
    Event(Event),
    /// The server has checked all events up to this id, so a reconnect can resume from it.
    Position(u64),
}

impl Client {
    /// Streams the changes that match a template, starting after the event `after`, or else from now. No change made after this
    /// call returns is missed. The stream fails with status 410 if its reader falls too far behind.
    pub async fn watch(&self, query: &Query, after: Option<u64>) -> Result<Items<Event>> {
        let mut watch = Watch {
            client: self.clone(),
            template: query.template.clone(),
            after,
            response: None,
            unread: Vec::new(),
        };
        let first = watch.step().await?;
        Ok(Box::pin(futures_util::stream::try_unfold((first, watch), async |(mut event, mut watch)| {
            loop {
                match event {
                    Some(event) => return Ok(Some((event, (None, watch)))),
                    None => event = watch.step().await?,
                }
            }
        })))
    }
}

impl Watch {
    async fn step(&mut self) -> Result<Option<Event>> {
        let client = self.client.clone();
        let mut retrier = client.retrier(true);
        loop {
            match self.message().await {
                Ok(Message::Position(position)) => {
                    self.after = Some(position);
                    return Ok(None);
                }
                Ok(Message::Event(event)) => {
                    self.after = Some(event.id);
                    return Ok(Some(event));
                }
                Err(error) => {
                    let was_open = self.response.take().is_some();
                    self.unread.clear();
                    // A 401 on an open stream means that the token has expired. Reconnect at once, which looks for a new one.
                    if error.status() != Some(401) || !was_open {
                        retrier.after(error).await?;
                    }
                }
            }
        }
    }

    async fn message(&mut self) -> Result<Message> {
        let client = &self.client;
        loop {
            if let Some(end) = self.unread.windows(2).position(|pair| pair == b"\n\n") {
                return parse(&String::from_utf8_lossy(self.unread.drain(..end + 2).as_slice()));
            }
            let Some(response) = &mut self.response else {
                let request = client
                    .request(&Call::post(&["watch"]).with("after", self.after).xml(self.template.clone()));
                self.response = Some(
                    tokio::time::timeout(POLL, client.open(request))
                        .await
                        .map_err(|error| client.unreachable(&error))??,
                );
                continue;
            };
            let piece = tokio::time::timeout(2 * POLL, client.abort_if_unresponsive(response.chunk()))
                .await
                .map_err(|error| client.unreachable(&error))?;
            match piece.map_err(|error| client.unreachable(&error))? {
                Some(piece) => self.unread.extend(piece),
                None => return Err(Error::Unreachable("the server ended the watch".into())),
            }
        }
    }
}

fn parse(message: &str) -> Result<Message> {
    let field = |name: &str| message.lines().find_map(|line| line.strip_prefix(name));
    let bad = |error: &dyn std::fmt::Display| Error::BadReply(format!("an event cannot be read: {error}"));
    match (field("event: "), field("data: ").unwrap_or_default()) {
        (Some("error"), data) => {
            Err(Error::Refused(serde_json::from_str(data).map_err(|error| bad(&error))?))
        }
        (Some(_), data) => serde_json::from_str(data).map(Message::Event).map_err(|error| bad(&error)),
        (None, _) => {
            field(": at ").unwrap_or_default().parse().map(Message::Position).map_err(|error| bad(&error))
        }
    }
}
