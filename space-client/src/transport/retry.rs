//! Decides whether and when a failed request is retried.

use crate::{Client, Error, Result};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// How long to retry a server that has never answered. This is short, since a wrong address is likelier than a restart.
const FIRST_CONTACT: Duration = Duration::from_secs(1);

/// Exponential backoff up to a limit. The pauses are jittered, so that many clients do not retry at the same moment.
#[derive(Debug, Clone)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// Starts at some 50 ms.
    pub fn up_to(longest: Duration) -> Self {
        Self { next: Duration::from_millis(50), longest }
    }

    /// The next pause.
    pub fn pause(&mut self) -> Duration {
        let pause = self.next.min(self.longest);
        self.next = pause * 2;
        pause.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

/// Decides whether to try again after a failure, and pauses if so.
pub(crate) struct Retrier<'a> {
    client: &'a Client,
    /// How long to keep retrying. None means for ever.
    pub(super) patience: Option<Duration>,
    since: Instant,
    backoff: Backoff,
    failures: usize,
    failed_urls: usize,
    /// The last permanent proxy or TLS error. It is more useful to report than that another URL was unreachable.
    last_permanent_error: Option<Error>,
    warned: bool,
}

impl Retrier<'_> {
    pub async fn after(&mut self, error: Error) -> Result<()> {
        // A large file takes as long as it takes, and the server says if it is lost.
        if error.is_in_transit() {
            if !std::mem::replace(&mut self.warned, true) {
                tracing::warn!("{error}; waiting for it");
            }
            self.progressed();
            return Ok(());
        }
        let reached = self.client.server.reached.load(Ordering::Relaxed);
        let patience = if reached { self.patience } else { Some(FIRST_CONTACT.min(self.client.patience)) };
        let is_retryable = self.client.is_retryable(&error, &mut self.failed_urls, patience.is_none());
        let requested = self.client.requested_pause(&error);
        if self.failed_urls > 0 {
            self.last_permanent_error = Some(error.clone());
        }
        self.failures += 1;
        let has_tried_all = self.failures >= self.client.server.urls.len();
        if !is_retryable
            || has_tried_all && patience.is_some_and(|patience| self.since.elapsed() + requested >= patience)
        {
            return Err(self
                .last_permanent_error
                .take()
                .filter(|_| is_retryable && !reached)
                .unwrap_or(error));
        }
        if reached
            && self.since.elapsed() + requested > Duration::from_secs(2)
            && !std::mem::replace(&mut self.warned, true)
        {
            tracing::warn!("{error}; still trying");
        }
        tokio::time::sleep(requested + self.backoff.pause()).await;
        Ok(())
    }

    /// Resets the time limit and the backoff, because the transfer has made progress.
    pub fn progressed(&mut self) {
        self.failed_urls = 0;
        (self.since, self.backoff) = (Instant::now(), Backoff::up_to(self.backoff.longest));
    }
}

impl Client {
    /// Whether another try may succeed. `failed_urls` counts consecutive permanent proxy or TLS errors, so that each URL is
    /// tried once.
    pub fn is_retryable(&self, error: &Error, failed_urls: &mut usize, for_ever: bool) -> bool {
        *failed_urls = if error.is_specific_to_url() && !error.is_transient() { *failed_urls + 1 } else { 0 };
        let has_untried_url = (1..self.server.urls.len()).contains(failed_urls);
        // A caller that retries for ever also retries while the server's disk is full (507).
        has_untried_url || error.is_transient() || for_ever && error.status() == Some(507)
    }

    /// The pause that `Retry-After` asks for. A proxy's is ignored if there are other URLs to try.
    pub fn requested_pause(&self, error: &Error) -> Duration {
        error
            .retry_after()
            .filter(|_| self.server.urls.len() == 1 || !error.is_specific_to_url())
            .unwrap_or_default()
    }

    pub(crate) fn retrier(&self, for_ever: bool) -> Retrier<'_> {
        let patience = Some(self.patience).filter(|patience| !for_ever && *patience < Duration::MAX);
        Retrier {
            client: self,
            patience,
            since: Instant::now(),
            backoff: Backoff::up_to(Duration::from_secs(2)),
            failures: 0,
            failed_urls: 0,
            last_permanent_error: None,
            warned: false,
        }
    }
}
