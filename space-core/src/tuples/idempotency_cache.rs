//! Stores the reply to each request that has an idempotency key, in the same commit as the request's changes.

use crate::error::{Result, refuse};
use crate::store::{Key, Table, Tx};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use space_model::limits;
use std::collections::{HashMap, VecDeque};
use std::time::Duration;

/// The hashes of a caller's idempotency key and of the request that it was sent with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keyed {
    pub key: [u64; 2],
    request: [u64; 2],
}

pub fn digest(parts: &[&[u8]]) -> [u64; 2] {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part.len().to_le_bytes());
        hash.update(part);
    }
    let hash = hash.finalize();
    [0, 8].map(|start| hash[start..start + 8].iter().fold(0, |word, byte| word << 8 | u64::from(*byte)))
}

impl Keyed {
    pub fn new(caller: &str, key: &[u8], request: &[&[u8]]) -> Self {
        Self { key: digest(&[caller.as_bytes(), key]), request: digest(request) }
    }
}

/// Replies are stored under sequence numbers, since random keys would each touch a different leaf of the store.
fn record(number: u64) -> Key {
    Key::new(Table::Receipt).number(number)
}

#[derive(Default)]
pub struct IdempotencyCache {
    numbers: HashMap<[u64; 2], u64>,
    /// The idempotency keys with the time that each was stored, oldest first.
    kept: VecDeque<(Duration, [u64; 2])>,
    next: u64,
}

impl IdempotencyCache {
    /// Loads the stored replies. The retention period of each starts again.
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let mut idempotency_cache = Self::default();
        tx.committed().each(&Key::new(Table::Receipt), |key, (keyed, _): (Keyed, IgnoredAny)| {
            idempotency_cache.note(keyed, key.part(0)?, tx.now.monotonic);
            Ok(())
        })?;
        Ok(idempotency_cache)
    }

    fn note(&mut self, keyed: Keyed, number: u64, now: Duration) {
        self.numbers.insert(keyed.key, number);
        self.kept.push_back((now, keyed.key));
        self.next = number + 1;
    }

    /// The stored reply to this request, or `None` if the request is new and must be executed.
    pub fn find<R: DeserializeOwned>(&self, tx: &Tx<'_>, keyed: Keyed) -> Result<Option<R>> {
        let Some(number) = self.numbers.get(&keyed.key) else {
            if self.kept.len() >= limits::KEPT_REPLIES {
                refuse!(
                    Busy,
                    "the space keeps {} replies for repeated requests, which is its limit; send several tuples in each request",
                    limits::KEPT_REPLIES
                );
            }
            return Ok(None);
        };
        let (earlier, reply): (Keyed, R) = tx.require(&record(*number))?;
        if earlier != keyed {
            refuse!(Conflict, "this idempotency key or lease was already used for a different request");
        }
        Ok(Some(reply))
    }

    pub fn keep(&mut self, tx: &mut Tx<'_>, keyed: Keyed, reply: &impl Serialize) -> Result<()> {
        tx.put(record(self.next), &(keyed, reply))?;
        self.note(keyed, self.next, tx.now.monotonic);
        Ok(())
    }

    /// When the next trim is due. It is a second late, so that one commit trims many replies.
    pub fn next_trim(&self) -> Option<Duration> {
        self.kept.front().map(|(kept, _)| *kept + limits::IDEMPOTENCY_WINDOW + Duration::from_secs(1))
    }

    pub fn trim(&mut self, tx: &mut Tx<'_>) {
        for _ in 0..4096 {
            let Some((_, key)) =
                self.kept.pop_front_if(|(kept, _)| *kept + limits::IDEMPOTENCY_WINDOW <= tx.now.monotonic)
            else {
                break;
            };
            if let Some(number) = self.numbers.remove(&key) {
                tx.delete(record(number));
            }
        }
    }
}
