//! When a failed request is sent again.

use crate::{Client, Error, Result};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// For a server that has never answered: its address is more likely wrong than it is restarting.
const FIRST_CONTACT: Duration = Duration::from_secs(1);

/// Pauses that double up to a limit. They are jittered, so that a crowd does not return at once.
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
pub(crate) struct Tries<'a> {
    client: &'a Client,
    /// None for ever.
    pub(super) patience: Option<Duration>,
    since: Instant,
    backoff: Backoff,
    failures: usize,
    closed_ways: usize,
    /// Why a URL was found closed, which says more than that another is out of reach.
    obstacle: Option<Error>,
    warned: bool,
}

impl Tries<'_> {
    pub async fn after(&mut self, error: Error) -> Result<()> {
        let reached = self.client.server.reached.load(Ordering::Relaxed);
        let patience = if reached { self.patience } else { Some(FIRST_CONTACT.min(self.client.patience)) };
        let is_retryable = self.client.is_retryable(&error, &mut self.closed_ways, patience.is_none());
        let asked = self.client.pause_asked(&error);
        if self.closed_ways > 0 {
            self.obstacle = Some(error.clone());
        }
        self.failures += 1;
        let has_tried_all = self.failures >= self.client.server.urls.len();
        if !is_retryable
            || has_tried_all && patience.is_some_and(|patience| self.since.elapsed() + asked >= patience)
        {
            return Err(self.obstacle.take().filter(|_| is_retryable && !reached).unwrap_or(error));
        }
        if reached
            && self.since.elapsed() + asked > Duration::from_secs(2)
            && !std::mem::replace(&mut self.warned, true)
        {
            tracing::warn!("{error}; still trying");
        }
        tokio::time::sleep(asked + self.backoff.pause()).await;
        Ok(())
    }

    /// A transfer that gets on has all its patience again.
    pub fn progressed(&mut self) {
        self.closed_ways = 0;
        (self.since, self.backoff) = (Instant::now(), Backoff::up_to(self.backoff.longest));
    }
}

impl Client {
    /// Whether another try may succeed. `closed_ways` counts the lasting failures on the way in a row.
    #[doc(hidden)]
    pub fn is_retryable(&self, error: &Error, closed_ways: &mut usize, for_ever: bool) -> bool {
        *closed_ways = if error.is_from_the_way() && !error.is_transient() { *closed_ways + 1 } else { 0 };
        let has_another_way = (1..self.server.urls.len()).contains(closed_ways);
        // Whoever waits for ever also waits until the server's disk has room.
        has_another_way || error.is_transient() || for_ever && error.status() == Some(507)
    }

    /// How long to stay away after a failure. A proxy does not speak for the other URLs.
    #[doc(hidden)]
    pub fn pause_asked(&self, error: &Error) -> Duration {
        error
            .retry_after()
            .filter(|_| self.server.urls.len() == 1 || !error.is_from_the_way())
            .unwrap_or_default()
    }

    pub(crate) fn tries(&self, for_ever: bool) -> Tries<'_> {
        let patience = Some(self.patience).filter(|patience| !for_ever && *patience < Duration::MAX);
        Tries {
            client: self,
            patience,
            since: Instant::now(),
            backoff: Backoff::up_to(Duration::from_secs(2)),
            failures: 0,
            closed_ways: 0,
            obstacle: None,
            warned: false,
        }
    }
}
