//! Several servers on one database. The database decides everything; they never vote.
//!
//! Each server counts up a number in its row. One whose number stands still for its term, by the clock
//! of whoever watches, is struck off, and its spaces go to the others. That only decides when a space
//! moves: what keeps a former owner from doing harm is the epoch.

mod assignment;
mod membership;

pub use membership::MembershipTask;

use crate::error::{Kind, Result};
use crate::registry::{Registry, moving};
use crate::store::{Member, Membership};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::watch;

/// What a server knew at its last beat.
pub struct ClusterView {
    pub membership: Membership,
    /// After this, the others may have struck it off and changed the tokens without it.
    good_until: Instant,
}

pub struct Cluster {
    pub id: Arc<str>,
    pub term: Duration,
    /// Sent after every beat, and one follows each load of a space.
    standing: watch::Sender<ClusterView>,
}

impl Cluster {
    pub fn check_touch(&self) -> Result<()> {
        match Instant::now() < self.standing.borrow().good_until {
            true => Ok(()),
            false => Err(Kind::Unavailable
                .because("this server has lost touch with its database; try again, or try another")),
        }
    }

    /// The other server that a space's requests go to, if any. It waits while the space has no owner.
    /// A request that another server has sent here goes no further.
    pub async fn locate(
        &self,
        registry: &Registry,
        name: &str,
        was_forwarded: bool,
    ) -> Result<Option<Member>> {
        let (mut standing, began) = (self.standing.subscribe(), Instant::now());
        loop {
            self.check_touch()?;
            let Some(number) = registry.number(name).filter(|number| registry.running(*number).is_none())
            else {
                return Ok(None);
            };
            let other = standing
                .borrow_and_update()
                .membership
                .owner(number)
                .filter(|owner| *owner.id != *self.id)
                .cloned();
            // Whoever has sent it may have heard of a move sooner.
            let patience = if other.is_some() { self.term / 4 } else { 3 * self.term };
            if other.is_some() && !was_forwarded || other.is_none() && registry.damage(number).is_some() {
                return Ok(other);
            } else if tokio::time::timeout_at((began + patience).into(), standing.changed()).await.is_err() {
                return Err(moving(name));
            }
        }
    }

    /// Completes once a server is no longer known to live.
    pub async fn loss_of(&self, id: &str) {
        self.standing.subscribe().wait_for(|standing| standing.membership.member(id).is_none()).await.ok();
    }

    pub fn is_member(&self, id: &str) -> bool {
        self.standing.borrow().membership.member(id).is_some()
    }
}
