//! Calls the webhooks of finished batches, on the hosts that the operator allows.

use crate::registry::{NamedSpace, Registry};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use reqwest::Url;
use space_core::error::{Kind, Result, refuse};
use space_core::jobs::{Failure, PendingWebhook};
use space_core::state_machine::{BackgroundTask, DueWebhooks, NextWebhooks};
use space_model::limits;
use space_model::text::{excerpt, root_cause};
use space_model::wire::IDEMPOTENCY_KEY;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::sync::Notify;

const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Webhooks {
    /// Each entry is a lower-case host or `*.DOMAIN`, and the only allowed port, if one was given.
    allowed: Vec<(String, Option<u16>)>,
    ca: Option<String>,
    /// Built on first use, because loading the system's root certificates is slow and most servers never need them.
    client: OnceLock<reqwest::Result<reqwest::Client>>,
}

impl Webhooks {
    pub fn new(hosts: &[String], ca: Option<String>) -> Result<Self> {
        let read = |text: &String| {
            let (wild, rest) = text.strip_prefix("*.").map_or(("", &**text), |domain| ("*.", domain));
            // `Url` drops a scheme's default port. Parsing as `ftp` keeps 80 and 443, and 21 is restored below.
            match Url::parse(&format!("ftp://{rest}"))
                .ok()
                .filter(|_| !rest.contains(['/', '@', '?', '#', '*']))
            {
                Some(url) => {
                    let port = url.port().or(rest.ends_with(":21").then_some(21));
                    Ok((format!("{wild}{}", url.host_str().unwrap_or_default()), port))
                }
                None => {
                    refuse!(Invalid, "--webhook-host takes HOST, HOST:PORT or *.DOMAIN, and not \"{text}\"")
                }
            }
        };
        Ok(Self { allowed: hosts.iter().map(read).collect::<Result<_>>()?, ca, client: OnceLock::new() })
    }

    /// Checks that a webhook's URL is allowed. A URL may hold a secret, so errors show only its host and port.
    pub fn allow(&self, text: &str) -> Result<Url> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let Some(url) = url.filter(|_| text.len() <= limits::WEBHOOK_BYTES) else {
            refuse!(
                Invalid,
                "a webhook is an http:// or https:// URL of at most {} bytes",
                limits::WEBHOOK_BYTES
            )
        };
        let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default());
        let admits = |(allowed, only): &(String, Option<u16>)| {
            (allowed == host || allowed.strip_prefix('*').is_some_and(|ending| host.ends_with(ending)))
                && (only.is_none() || *only == port)
        };
        if !self.allowed.iter().any(admits) {
            let place = format!("{}:{}", excerpt(host), port.unwrap_or_default());
            refuse!(
                Forbidden,
                "this server calls no webhook on {place}; its operator can allow that with --webhook-host {place}"
            );
        }
        Ok(url)
    }

    fn client(&self) -> Result<&reqwest::Client> {
        let client = self.client.get_or_init(|| {
            let authorities =
                reqwest::Certificate::from_pem_bundle(self.ca.as_deref().unwrap_or_default().as_bytes())?;
            let builder =
                reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(TIMEOUT);
            authorities.into_iter().fold(builder, reqwest::ClientBuilder::add_root_certificate).build()
        });
        client.as_ref().map_err(|error| Kind::Unavailable.because(error.to_string()))
    }

    async fn call(
        &self,
        space: &NamedSpace,
        PendingWebhook { number, url, status, finished, .. }: PendingWebhook,
    ) -> Result<(), Failure> {
        let lasting = |error: space_core::error::Error| Failure { reason: error.detail, is_retryable: false };
        // `text` leaves out the batch's name, because chat services show it and would interpret markup.
        let text =
            format!("Batch {} in the space {} has finished: {}", status.batch, space.name, status.summary());
        let body = serde_json::json!({
            "event": "batch-finished",
            "space": space.name,
            "address": format!("{}/batches/{}", space.url, status.batch),
            "finished": finished,
            "success": status.is_success(),
            "text": text,
            "status": status,
        });
        let request = self.client().map_err(lasting)?.post(self.allow(&url).map_err(lasting)?);
        let key = format!("{}-{number}-{}", space.name, finished.as_millisecond());
        let request = request.header(IDEMPOTENCY_KEY, key).header("content-type", "application/json");
        match request.body(body.to_string()).send().await.map(|response| response.status()) {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(Failure {
                reason: format!("it answered {status}"),
                is_retryable: status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            }),
            Err(error) => {
                Err(Failure { reason: root_cause(&error.without_url()).to_string(), is_retryable: true })
            }
        }
    }
}

/// Makes one space's webhook calls. It ends when none are left, or when the space does not answer. In that
/// case, the space's next owner repeats the calls.
async fn serve(webhooks: &Webhooks, space: Arc<NamedSpace>, news: Arc<Notify>) -> Arc<NamedSpace> {
    let (mut calls, mut done) = (FuturesUnordered::new(), None);
    while let Ok(DueWebhooks { due, next }) = space.engine.call_as_admin(NextWebhooks(done.take())).await {
        calls.extend(
            due.into_iter().map(async |webhook| (webhook.number, webhooks.call(&space, webhook).await.err())),
        );
        if calls.is_empty() && next.is_none() {
            break;
        }
        tokio::select! {
            Some(called) = calls.next() => done = Some(called),
            () = tokio::time::sleep(next.unwrap_or_default()), if next.is_some() => {}
            () = news.notified() => {}
        }
    }
    drop(calls);
    space
}

/// Runs for ever.
pub async fn run(registry: &Registry, webhooks: &Webhooks) {
    // Spaces are keyed by address: a reloaded space keeps its number, while a call for its old instance may still be under way.
    let identity = |space: &Arc<NamedSpace>| Arc::as_ptr(space).addr();
    let (mut serving, mut served) = (FuturesUnordered::new(), HashMap::<usize, Arc<Notify>>::new());
    loop {
        for space in registry.all().into_iter().filter(|space| space.engine.take(BackgroundTask::Webhook)) {
            match served.get(&identity(&space)) {
                Some(news) => news.notify_one(),
                None => serving.push(serve(
                    webhooks,
                    space.clone(),
                    served.entry(identity(&space)).or_default().clone(),
                )),
            }
        }
        tokio::select! {
            () = registry.signals.wait_for_work(BackgroundTask::Webhook) => {}
            Some(space) = serving.next() => {
                // A notification may have come just as `serve` ended.
                let news = served.remove(&identity(&space)).filter(|news| futures_util::FutureExt::now_or_never(news.notified()).is_some());
                if let Some(news) = news {
                    served.insert(identity(&space), news.clone());
                    serving.push(serve(webhooks, space, news));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_hosts_and_ports_are_allowed() {
        let hosts = ["Hooks.example.org", "*.chat.example", "10.0.0.7:443", "[::1]:8000"].map(String::from);
        let webhooks = Webhooks::new(&hosts, None).unwrap();
        for url in [
            "https://hooks.example.org:9/x",
            "http://a.b.chat.example",
            "https://10.0.0.7/",
            "http://[::1]:8000",
        ] {
            assert!(webhooks.allow(url).is_ok(), "{url}");
        }
        for url in [
            "https://hooks.example.org@other.example/",
            "https://hooks.example.org.other.example/",
            "http://notchat.example",
            "http://10.0.0.7/",
            "ftp://hooks.example.org/",
            "hooks.example.org",
        ] {
            assert!(webhooks.allow(url).is_err(), "{url}");
        }
        for host in ["https://hooks.example.org", "*", "", "a:b"] {
            assert!(Webhooks::new(&[host.into()], None).is_err(), "{host}");
        }
    }
}
