//! Limits each user's requests per second, concurrent requests, and memory for bodies. Heartbeats are counted separately, so
//! other requests cannot crowd them out.

use super::permission::Class;
use space_core::caller::Caller;
use space_core::error::{Result, refuse};
use space_model::limits;
use space_model::wire::{ADMIN, Quotas};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

struct Share {
    /// A leaky bucket: the number of requests that have not drained yet, and when that was computed.
    debt: (f64, Instant),
    plain: u64,
    waiting: u64,
    watching: u64,
    /// Holds one permit for each byte of large bodies that the user may have in memory.
    bodies: Arc<Semaphore>,
}

/// A user, and whether the entry is the one for their heartbeats.
type LimitKey = (Arc<str>, bool);

pub struct RateLimiter {
    shares: Mutex<HashMap<LimitKey, Share>>,
    /// Server-wide memory for large bodies, in three pools: ordinary requests, heartbeats of users' takers,
    /// and those of sites and `admin`.
    bodies: [Arc<Semaphore>; 3],
}

/// Counts a request as under way until it is dropped.
pub struct RequestPermit {
    rate_limiter: Arc<RateLimiter>,
    limit_key: LimitKey,
    class: Class,
    pool: usize,
}

/// Memory reserved for a large body, from the user's pool and from the server's.
pub struct BodyPermit([Option<OwnedSemaphorePermit>; 2]);

impl Share {
    fn count(&mut self, class: Class) -> &mut u64 {
        match class {
            Class::Waiting => &mut self.waiting,
            Class::Watching => &mut self.watching,
            Class::Plain | Class::Heartbeat => &mut self.plain,
        }
    }
}

impl RateLimiter {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            shares: Mutex::default(),
            bodies: [(); 3].map(|()| Semaphore::new(limits::BODIES_BYTES).into()),
        })
    }

    fn shares(&self) -> MutexGuard<'_, HashMap<LimitKey, Share>> {
        self.shares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn waiters(&self, user: &str) -> u64 {
        self.shares().get(&(user.into(), false)).map_or(0, |share| share.waiting + share.watching)
    }

    pub fn admit(self: &Arc<Self>, caller: &Caller, class: Class, quotas: &Quotas) -> Result<RequestPermit> {
        let (user, now) = (&*caller.user, Instant::now());
        let (is_limited, quota) = (user != ADMIN && !caller.is_taker(), caller.quota(quotas));
        let rate =
            if class == Class::Heartbeat { is_limited.then_some(limits::USER_RATE) } else { quota.rate };
        let (limit_key, mut shares) = ((caller.user.clone(), class == Class::Heartbeat), self.shares());
        let share = shares.entry(limit_key.clone()).or_insert_with(|| {
            let bodies = Semaphore::new(limits::USER_BODIES_BYTES * if user == ADMIN { 2 } else { 1 });
            Share { debt: (0.0, now), plain: 0, waiting: 0, watching: 0, bodies: bodies.into() }
        });
        let debt = rate.map_or(0.0, |rate| {
            (share.debt.0 - rate as f64 * now.saturating_duration_since(share.debt.1).as_secs_f64()).max(0.0)
                + 1.0
        });
        match (class, rate, quota.waiters) {
            (_, Some(rate), _) if debt > rate as f64 => {
                refuse!(Busy, "{user} has passed the quota of {rate} requests a second; slow down")
            }
            (Class::Waiting | Class::Watching, _, Some(most)) if share.waiting + share.watching >= most => {
                refuse!(
                    Busy,
                    "{user} has {most} requests that wait or watch, which is the quota; end some first"
                )
            }
            (Class::Watching, ..) if is_limited && share.watching >= limits::USER_WATCHERS => {
                refuse!(Busy, "{user} has {} watchers, which is the limit; end some first", share.watching)
            }
            (Class::Plain, ..) if is_limited && share.plain >= limits::USER_REQUESTS => {
                refuse!(
                    Busy,
                    "{user} has {} requests under way, which is the limit; send fewer at once",
                    share.plain
                )
            }
            _ => {}
        }
        share.debt = (debt, now);
        *share.count(class) += 1;
        Ok(RequestPermit {
            rate_limiter: self.clone(),
            limit_key,
            class,
            pool: if class == Class::Heartbeat { 1 + usize::from(!is_limited) } else { 0 },
        })
    }
}

impl RequestPermit {
    /// Waits until the user's pool, and then the server's, has memory for a body of this size.
    pub async fn room(&self, bytes: usize) -> BodyPermit {
        let own = self.rate_limiter.shares().get(&self.limit_key).map(|share| share.bodies.clone());
        let (pools, mut room) =
            ([own, Some(self.rate_limiter.bodies[self.pool].clone())], BodyPermit([None, None]));
        for (pool, permit) in pools.into_iter().flatten().zip(&mut room.0) {
            *permit = pool.acquire_many_owned(bytes as u32).await.ok();
        }
        room
    }
}

impl BodyPermit {
    pub fn shrunk_to(self, bytes: usize) -> Self {
        Self(self.0.map(|permit| permit?.split(bytes)))
    }
}

impl Drop for RequestPermit {
    fn drop(&mut self) {
        if let Some(share) = self.rate_limiter.shares().get_mut(&self.limit_key) {
            *share.count(self.class) -= 1;
        }
    }
}
