//! Runs several servers on one PostgreSQL database. All coordination goes through the database, and servers never vote.
//!
//! Each server's heartbeat increments a counter in its row. If another server sees that counter unchanged for a whole
//! term, by its own clock, it removes the row, and the spaces go to the remaining servers. This timeout decides only when
//! a space moves. Safety comes from the epoch, which keeps a former owner from committing.

mod assignment;
mod membership;

pub use membership::MembershipTask;

use crate::registry::{Registry, moving};
use space_core::error::{Kind, Result};
use space_store::{Member, Membership};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::watch;

/// The membership as this server read it at its last heartbeat.
pub struct ClusterView {
    pub membership: Membership,
    /// After this time, the other servers may have removed this one, and changed the tokens without its knowledge.
    good_until: Instant,
}

pub struct Cluster {
    pub id: Arc<str>,
    pub term: Duration,
    /// Updated after every heartbeat. Loading a space triggers an extra heartbeat.
    view: watch::Sender<ClusterView>,
}

impl Cluster {
    pub fn check_heartbeat(&self) -> Result<()> {
        match Instant::now() < self.view.borrow().good_until {
            true => Ok(()),
            false => Err(Kind::Unavailable
                .because("this server has lost touch with its database; try again, or try another")),
        }
    }

    /// The server to forward a space's requests to, or `None` to handle them here. It waits while the space has no owner.
    /// A request that was already forwarded is not forwarded again.
    pub async fn locate(
        &self,
        registry: &Registry,
        name: &str,
        was_forwarded: bool,
    ) -> Result<Option<Member>> {
        let (mut view, began) = (self.view.subscribe(), Instant::now());
        loop {
            self.check_heartbeat()?;
            let Some(number) = registry.number(name).filter(|number| registry.running(*number).is_none())
            else {
                return Ok(None);
            };
            let other = view
                .borrow_and_update()
                .membership
                .owner(number)
                .filter(|owner| *owner.id != *self.id)
                .cloned();
            // If the request was forwarded, its sender may have learned of a move before this server, so wait briefly.
            let patience = if other.is_some() { self.term / 4 } else { 3 * self.term };
            if other.is_some() && !was_forwarded || other.is_none() && registry.damage(number).is_some() {
                return Ok(other);
            } else if tokio::time::timeout_at((began + patience).into(), view.changed()).await.is_err() {
                return Err(moving(name));
            }
        }
    }

    /// Completes once the server `id` is no longer among the known members.
    pub async fn wait_until_gone(&self, id: &str) {
        self.view.subscribe().wait_for(|view| view.membership.member(id).is_none()).await.ok();
    }

    pub fn is_member(&self, id: &str) -> bool {
        self.view.borrow().membership.member(id).is_some()
    }
}
