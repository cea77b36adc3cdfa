//! Tracks which takers share a store, and passes orders for its files to the one that manages it.

use super::{Taker, Takers};
use crate::tuples::Holder;
use space_model::limits;
use space_model::spec::{Link, Offer};
use space_model::wire::KeptFile;
use std::collections::BTreeSet;

#[derive(Default)]
pub(super) struct StoreUsers {
    all: BTreeSet<Holder>,
    /// Those that send and remove its files. After a restart there are two for a while, and the later one counts.
    managers: BTreeSet<Holder>,
    /// The latest rates that any of them has measured, for new pilots.
    link: Link,
}

impl Taker {
    pub fn store(&self) -> Option<&str> {
        Some(&self.offer.as_ref()?.store.as_ref()?.id)
    }
}

impl Takers {
    /// Registers the store in a taker's new offer, and fills in the rates that the taker has not measured itself.
    pub(super) fn note_store(&mut self, holder: Holder, offer: &mut Offer) {
        // A taker cannot change its store.
        if let Some(earlier) = self.all.get(&holder).and_then(|taker| taker.offer.as_ref()) {
            offer.store.clone_from(&earlier.store);
        }
        let Some(store) = &offer.store else { return };
        let users = self.stores.entry(store.id.clone()).or_default();
        users.all.insert(holder);
        users.managers.extend(store.limit.map(|_| holder));
        offer.link.download_rate = offer.link.download_rate.or(users.link.download_rate);
        offer.link.upload_rate = offer.link.upload_rate.or(users.link.upload_rate);
        users.link = offer.link;
    }

    pub(super) fn leave_store(&mut self, taker: &Taker) {
        if let Some(store) = taker.store()
            && let Some(users) = self.stores.get_mut(store)
        {
            users.managers.remove(&taker.holder);
            if users.all.remove(&taker.holder) && users.all.is_empty() {
                self.stores.remove(store);
            }
        }
    }

    pub fn users_of(&self, store: &str) -> impl Iterator<Item = &Taker> + use<'_> {
        self.stores.get(store).into_iter().flat_map(|users| &users.all).filter_map(|holder| self.get(*holder))
    }

    pub fn manager_of(&self, store: &str) -> Option<&Taker> {
        self.get(*self.stores.get(store)?.managers.last()?)
    }

    pub fn store_managed_by(&self, holder: Holder) -> Option<&str> {
        self.get(holder)?
            .store()
            .filter(|store| self.manager_of(store).is_some_and(|taker| taker.holder == holder))
    }

    /// None while no taker manages the store.
    pub fn store_limit(&self, store: &str) -> Option<u64> {
        self.manager_of(store)?.offer.as_ref()?.store.as_ref()?.limit
    }

    /// Has the parked exchange of a store's manager answered in this round.
    pub fn wake_manager(&mut self, store: &str) {
        self.urgent.extend(self.manager_of(store).and_then(|taker| taker.parked));
    }

    pub fn wake_manager_if_saving(&mut self, store: &str) {
        if self.manager_of(store).is_some_and(|taker| taker.is_saving) {
            self.wake_manager(store);
        }
    }

    /// An order that is lost does no harm, since a manager lists its files from time to time.
    pub fn order_removal(&mut self, store: &str, files: impl Iterator<Item = KeptFile>) {
        let holder = self.manager_of(store).map(|taker| taker.holder);
        if let Some(taker) = holder.and_then(|holder| self.all.get_mut(&holder)) {
            let before = taker.removals.len();
            taker.removals.extend(files.take(limits::KEPT_FILES.saturating_sub(before)));
            self.urgent.extend(taker.parked.filter(|_| taker.removals.len() > before || taker.is_saving));
        }
    }
}
