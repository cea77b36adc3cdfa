//! Stores the plain XML tuples, called documents. Their texts stay in the store, and memory holds the indexes and a Bloom
//! filter of each.

use super::bloom_filter::BloomFilters;
use super::index::Index;
use super::rank::body_key;
use super::{BloomFilter, Budget, Change, Event, Leases, Rank, Ranks, Token};
use crate::caller::Name;
use crate::error::{Result, damaged};
use crate::store::{Key, Table, Tx};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use space_model::template::{Path, Template, visit_values};
use space_model::wire::Hints;
use space_model::xml::{Document, Element};
use space_model::{invalid, limits};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

/// A document that is ready to be written. It is parsed before it reaches the engine's thread.
pub struct Prepared {
    text: Bytes,
    root: Element,
    sketch: BloomFilter,
}

impl Prepared {
    pub fn new(document: Document) -> Self {
        let text = Bytes::copy_from_slice(document.text().as_bytes());
        Self { text, sketch: BloomFilter::of(document.root()), root: document.into_root() }
    }

    pub fn size(&self) -> u64 {
        self.text.len() as u64
    }

    pub(super) fn event(&self, change: Change, rank: Rank, owner: Name) -> Event {
        Event::Document(change, rank, self.sketch, self.text.len(), owner)
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    root: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    namespace: String,
    sketch: BloomFilter,
    size: usize,
    #[serde(default, skip_serializing_if = "Name::is_admin")]
    owner: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expires: Option<Timestamp>,
    /// The token's secret, and the term.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lease: Option<(u64, Duration)>,
}

impl Record {
    fn key(rank: Rank) -> Key {
        Key::new(Table::Document).number(rank)
    }

    fn event(&self, change: Change, rank: Rank) -> Event {
        Event::Document(change, rank, self.sketch, self.size, self.owner.clone())
    }
}

/// One owner's documents, including the leased ones.
#[derive(Default)]
pub struct Owned {
    pub ranks: Ranks,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Documents {
    /// The documents that templates can see.
    visible: BloomFilters,
    /// The visible documents by the local name and then the namespace of their root.
    roots: HashMap<SmolStr, BTreeMap<SmolStr, Ranks>>,
    leased: Ranks,
    owners: HashMap<SmolStr, Owned>,
    deadlines: HashMap<Rank, Duration>,
    expiring: BTreeSet<(Duration, Rank)>,
    pub(super) indexes: Vec<Index>,
}

impl Documents {
    /// Indexes are rebuilt in slices afterwards, as after a change of hints.
    pub(super) fn load(tx: &Tx<'_>, leases: &mut Leases) -> Result<Self> {
        let mut documents = Self::default();
        tx.committed().each(&Key::new(Table::Document), |key, record: Record| {
            let rank = key.part(0)?;
            if let Some(expires) = record.expires {
                let left = Duration::try_from(expires.duration_since(tx.now.wall)).unwrap_or_default();
                documents.expire_at(rank, tx.now.monotonic + left);
            }
            documents.note_owner(rank, &record);
            match record.lease {
                Some((secret, term)) => {
                    leases.grant_single(Token { rank, secret }, term, tx.now);
                    documents.leased.insert(rank);
                }
                None => documents.show(rank, &record, true),
            }
            Ok(())
        })?;
        documents.use_hints(&tx.setting("hints")?).map_err(damaged)?;
        Ok(documents)
    }

    pub(crate) fn len(&self) -> u64 {
        self.visible.len()
    }

    pub fn leased(&self) -> &Ranks {
        &self.leased
    }

    pub fn of(&self, owner: &str) -> Option<&Owned> {
        self.owners.get(owner)
    }

    fn note_owner(&mut self, rank: Rank, record: &Record) {
        let owned = self.owners.entry(record.owner.as_str().into()).or_default();
        owned.ranks.insert(rank);
        owned.bytes += record.size as u64;
    }

    /// The Bloom filter of a document, if it is visible.
    pub fn sketch(&self, rank: Rank) -> Option<&BloomFilter> {
        self.visible.get(rank)
    }

    /// A document's text. It can still be read after the document's removal, until the log trims that event.
    pub fn text(tx: &Tx<'_>, rank: Rank) -> Result<String> {
        let bytes = tx.bytes(&body_key(rank))?.ok_or_else(|| damaged("a document is missing"))?;
        String::from_utf8(bytes.into()).map_err(damaged)
    }

    pub fn read(tx: &Tx<'_>, rank: Rank) -> Result<Document> {
        Document::parse(&Self::text(tx, rank)?).map_err(damaged)
    }

    /// The sets of documents whose root the template admits.
    pub(super) fn with_root(&self, template: &Template) -> Vec<&Ranks> {
        let mut sets = Vec::new();
        let named = template.root_name().map(|name| self.roots.get_key_value(&name.local));
        let all = named.is_none().then(|| self.roots.iter());
        for (local, namespaces) in named.flatten().into_iter().chain(all.into_iter().flatten()) {
            sets.extend(
                namespaces
                    .iter()
                    .filter(|(namespace, _)| template.admits_root(namespace, local))
                    .map(|(_, ranks)| ranks),
            );
        }
        sets
    }

    fn show(&mut self, rank: Rank, record: &Record, visible: bool) {
        let namespaces = self.roots.entry(record.root.as_str().into()).or_default();
        let ranks = namespaces.entry(record.namespace.as_str().into()).or_default();
        if visible {
            ranks.insert(rank);
            self.visible.insert(rank, record.sketch);
            return;
        }
        ranks.remove(rank);
        self.visible.remove(rank);
        if ranks.is_empty() {
            namespaces.remove(record.namespace.as_str());
        }
        if namespaces.is_empty() {
            self.roots.remove(record.root.as_str());
        }
    }

    fn index(&mut self, rank: Rank, root: &Element, present: bool) {
        if !self.indexes.is_empty() {
            visit_values(root, &mut |path, value| {
                self.indexes
                    .iter_mut()
                    .filter(|index| index.path == path)
                    .for_each(|index| index.set(value, rank, present));
            });
        }
    }

    fn set_visible(&mut self, tx: &Tx<'_>, rank: Rank, record: &Record, visible: bool) -> Result<()> {
        self.show(rank, record, visible);
        if !self.indexes.is_empty() {
            self.index(rank, Self::read(tx, rank)?.root(), visible);
        }
        Ok(())
    }

    fn expire_at(&mut self, rank: Rank, deadline: Duration) {
        self.deadlines.insert(rank, deadline);
        self.expiring.insert((deadline, rank));
    }

    /// The document whose lifetime ends first, and when.
    pub fn next_to_expire(&self) -> Option<(Duration, Rank)> {
        self.expiring.first().copied()
    }

    /// Whether a document's lifetime is over. It may still be stored, since removing many at once takes several slices.
    pub fn has_expired(&self, rank: Rank, now: Duration) -> bool {
        self.next_to_expire().is_some_and(|(first, _)| first <= now)
            && self.deadlines.get(&rank).is_some_and(|deadline| *deadline <= now)
    }

    pub(super) fn insert(
        &mut self,
        tx: &mut Tx<'_>,
        rank: Rank,
        document: Prepared,
        owner: Name,
        ttl: Option<Duration>,
    ) -> Result<Element> {
        let Prepared { text, root, sketch } = document;
        let expires = ttl.map(|ttl| tx.now.wall.saturating_add(ttl).unwrap_or(Timestamp::MAX));
        let record = Record {
            root: root.local().into(),
            namespace: root.name.namespace.to_string(),
            sketch,
            size: text.len(),
            owner,
            expires,
            lease: None,
        };
        tx.put(Record::key(rank), &record)?;
        tx.put_bytes(body_key(rank), text);
        if let Some(ttl) = ttl {
            self.expire_at(rank, tx.now.monotonic + ttl);
        }
        self.note_owner(rank, &record);
        self.show(rank, &record, true);
        self.index(rank, &root, true);
        Ok(root)
    }

    pub(super) fn remove(
        &mut self,
        tx: &mut Tx<'_>,
        rank: Rank,
        change: Change,
    ) -> Result<(Event, Option<Token>)> {
        let record: Record = tx.require(&Record::key(rank))?;
        if !self.leased.remove(rank) {
            self.set_visible(tx, rank, &record, false)?;
        }
        if let Some(deadline) = self.deadlines.remove(&rank) {
            self.expiring.remove(&(deadline, rank));
        }
        if let Some(owned) = self.owners.get_mut(record.owner.as_str()) {
            owned.ranks.remove(rank);
            owned.bytes -= record.size as u64;
        }
        tx.delete(Record::key(rank));
        Ok((record.event(change, rank), record.lease.map(|(secret, _)| Token { rank, secret })))
    }

    pub(super) fn hide(&mut self, tx: &mut Tx<'_>, token: Token, term: Duration) -> Result<Event> {
        let record = self.set_lease(tx, token.rank, Some((token.secret, term)))?;
        self.set_visible(tx, token.rank, &record, false)?;
        self.leased.insert(token.rank);
        Ok(record.event(Change::Lease, token.rank))
    }

    pub(super) fn reveal(&mut self, tx: &mut Tx<'_>, rank: Rank) -> Result<Event> {
        let record = self.set_lease(tx, rank, None)?;
        self.set_visible(tx, rank, &record, true)?;
        self.leased.remove(rank);
        Ok(record.event(Change::Release, rank))
    }

    pub fn set_term(&self, tx: &mut Tx<'_>, token: Token, term: Duration) -> Result<()> {
        self.set_lease(tx, token.rank, Some((token.secret, term))).map(drop)
    }

    fn set_lease(&self, tx: &mut Tx<'_>, rank: Rank, lease: Option<(u64, Duration)>) -> Result<Record> {
        let record = Record { lease, ..tx.require(&Record::key(rank))? };
        tx.put(Record::key(rank), &record)?;
        Ok(record)
    }

    pub fn check_hints(hints: &Hints) -> Result<Vec<(String, Path)>> {
        let texts: BTreeSet<&String> = hints.partitions.iter().chain(&hints.indexes).collect();
        if texts.len() > limits::HINTS {
            invalid!("a space has at most {} hints", limits::HINTS);
        }
        texts.into_iter().map(|text| Ok((text.clone(), text.parse()?))).collect()
    }

    /// Keeps the indexes that are still wanted and starts to build the others.
    pub fn set_hints(&mut self, tx: &mut Tx<'_>, hints: &Hints) -> Result<()> {
        self.use_hints(hints)?;
        tx.set("hints", hints)
    }

    fn use_hints(&mut self, hints: &Hints) -> Result<()> {
        let wanted = Self::check_hints(hints)?;
        self.indexes.retain(|index| wanted.iter().any(|(_, path)| *path == index.path));
        for (text, path) in wanted {
            if !self.indexes.iter().any(|index| index.path == path) {
                let mut index = Index::new(text, path);
                index.unbuilt = self.visible.next(0);
                self.indexes.push(index);
            }
        }
        self.indexes.iter_mut().for_each(|index| index.is_partition = hints.partitions.contains(&index.text));
        Ok(())
    }

    pub fn hint_infos(&self, partitions: bool) -> Vec<space_model::wire::HintInfo> {
        self.indexes.iter().filter(|index| index.is_partition == partitions).map(Index::info).collect()
    }

    pub fn is_building(&self) -> bool {
        self.indexes.iter().any(|index| index.unbuilt.is_some())
    }

    /// Builds a slice of the unfinished indexes. Meanwhile, writes and takes update them on both sides of the build position.
    pub fn build(&mut self, tx: &Tx<'_>, budget: &mut Budget) -> Result<()> {
        while let Some(from) = self.indexes.iter().filter_map(|index| index.unbuilt).min() {
            let next = self.visible.next(from);
            for index in &mut self.indexes {
                index.unbuilt = index.unbuilt.zip(next).map(|(unbuilt, rank)| unbuilt.max(rank + 1));
            }
            let Some(rank) = next else { break };
            let document = Self::read(tx, rank)?;
            self.index(rank, document.root(), true);
            if !budget.spend_on_text(document.text().len()) {
                break;
            }
        }
        Ok(())
    }
}
