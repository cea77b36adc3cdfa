//! Finds the best matches of a template, a slice at a time.
//!
//! A search starts from a snapshot of candidates, and is notified of every tuple that arrives or leaves while it runs. So
//! its answer is correct at the moment that it ends.

use super::budget::Budget;
use super::index::Walk;
use super::{BloomFilter, Documents, Rank, Ranks};
use crate::error::Result;
use crate::store::Tx;
use space_model::template::{Path, Template, Test};
use space_model::wire::Explanation;
use space_model::xml::Element;
use std::sync::Arc;

/// Tuples other than documents, such as jobs, that may match a template.
#[derive(Default)]
pub struct Candidates {
    pub ranks: Ranks,
    /// Whether all of them are known to match.
    pub certain: bool,
    /// The indexed paths that were used to select them.
    pub indexes: Vec<String>,
}

/// Collects the documents in a range of an index's values. There can be too many for one slice.
struct RangeScan {
    path: Path,
    walk: Walk,
    ranks: Ranks,
}

pub struct Search {
    template: Arc<Template>,
    wanted: BloomFilter,
    after: Option<Rank>,
    max: u64,
    unexamined: Ranks,
    /// The candidates that are not documents, and so are in no index.
    others: Ranks,
    /// Index scans that run alongside the search. The first to finish is the most selective, and narrows the candidates.
    range_scans: Vec<RangeScan>,
    found: Ranks,
    explanation: Explanation,
}

impl Search {
    /// If `only` names an owner, only that owner's documents are searched.
    pub fn new(
        template: Arc<Template>,
        after: Option<Rank>,
        max: u64,
        (documents, only): (&Documents, Option<&str>),
        others: Candidates,
        tx: &Tx<'_>,
    ) -> Self {
        let mut search = Self {
            wanted: BloomFilter::wanted_by(&template),
            template,
            after,
            max,
            unexamined: Ranks::new(),
            others: Ranks::new(),
            range_scans: Vec::new(),
            found: Ranks::new(),
            explanation: Explanation { indexes: others.indexes, examined: 0 },
        };
        let ranks = match only.map(|owner| documents.of(owner)) {
            None => search.plan(documents),
            Some(Some(owned)) => search.plan(documents) & &owned.ranks,
            Some(None) => Ranks::new(),
        };
        let none_expired = documents.next_to_expire().is_none_or(|(deadline, _)| deadline > tx.now.monotonic);
        if search.template.asks_only_for("", &[]) && none_expired {
            search.found = ranks;
        } else {
            search.unexamined = ranks;
        }
        if others.certain {
            search.found |= others.ranks;
        } else {
            search.reconsider(&others.ranks);
        }
        if let Some(after) = after {
            search.found.remove_range(..=after);
            search.unexamined.remove_range(..=after);
        }
        search
    }

    fn plan(&mut self, documents: &Documents) -> Ranks {
        let roots = documents.with_root(&self.template);
        let mut lookups = Vec::new();
        for requirement in self.template.requirements().iter().filter(|_| !roots.is_empty()) {
            let index = documents
                .indexes
                .iter()
                .find(|index| index.path == requirement.path && index.unbuilt.is_none());
            match (index, &requirement.test) {
                (Some(index), Some(Test::OneOf(choices))) => {
                    lookups.push((index.count(choices), index, choices))
                }
                (Some(index), Some(test)) => {
                    self.range_scans.extend(Walk::over(test).map(|walk| RangeScan {
                        path: index.path,
                        walk,
                        ranks: Ranks::new(),
                    }))
                }
                _ => {}
            }
        }
        lookups.sort_by_key(|(count, ..)| *count);
        let mut narrowed: Option<Ranks> = None;
        for (_, index, choices) in lookups {
            // Looking at a handful of documents is cheaper than another lookup.
            if narrowed.as_ref().is_some_and(|ranks| ranks.len() <= 4) {
                break;
            }
            let ranks = index.lookup(choices);
            narrowed = Some(match narrowed {
                Some(earlier) => earlier & &ranks,
                None => ranks,
            });
            self.explanation.indexes.push(index.text.clone());
        }
        narrowed.unwrap_or_else(|| roots.into_iter().fold(Ranks::new(), |all, ranks| all | ranks))
    }

    pub fn template(&self) -> &Template {
        &self.template
    }

    pub fn forget(&mut self, rank: Rank) {
        self.found.remove(rank);
    }

    pub fn forget_all(&mut self, ranks: &Ranks) {
        self.found -= ranks;
        self.unexamined -= ranks;
    }

    /// Takes note of a tuple that has arrived.
    pub fn consider(&mut self, rank: Rank, tree: &Element) {
        self.unexamined.remove(rank);
        if self.after.is_none_or(|after| rank > after) && self.template.matches(tree) {
            self.found.insert(rank);
        }
    }

    /// Schedules tuples that are not documents to be examined again.
    pub fn reconsider(&mut self, ranks: &Ranks) {
        self.found -= ranks;
        self.others |= ranks;
        self.unexamined |= ranks;
        if let Some(after) = self.after {
            self.unexamined.remove_range(..=after);
        }
    }

    /// Runs one slice, and returns whether the search has ended. `other` returns the XML of a tuple that is not a
    /// document, if that tuple is still visible.
    pub fn advance(
        &mut self,
        documents: &Documents,
        tx: &Tx<'_>,
        mut other: impl FnMut(Rank) -> Result<Option<Element>>,
    ) -> Result<bool> {
        self.gather(documents);
        if documents.next_to_expire().is_some_and(|(deadline, _)| deadline <= tx.now.monotonic) {
            let expired: Ranks =
                self.found.iter().filter(|rank| documents.has_expired(*rank, tx.now.monotonic)).collect();
            self.found -= expired;
        }
        let mut budget = Budget::slice();
        let mut last_needed = self.found.select(self.max - 1);
        let mut examined = None;
        let mut ended = true;
        for rank in &self.unexamined {
            if last_needed.is_some_and(|last| rank > last) {
                break;
            } else if !budget.spend(1) {
                ended = false;
                break;
            }
            examined = Some(rank);
            self.explanation.examined += 1;
            let tree = match documents.sketch(rank) {
                Some(sketch)
                    if !sketch.covers(&self.wanted) || documents.has_expired(rank, tx.now.monotonic) =>
                {
                    None
                }
                Some(_) => {
                    let document = Documents::read(tx, rank)?;
                    // Matching a large template can cost several times as much as parsing the document.
                    budget.spend_on_text(document.text().len() * (1 + self.template.text().len() / 512));
                    Some(document.into_root())
                }
                None => other(rank)?.inspect(|tree| _ = budget.spend(8 * tree.descendants().count())),
            };
            if tree.is_some_and(|tree| self.template.matches(&tree)) {
                self.found.insert(rank);
                last_needed = self.found.select(self.max - 1);
            }
        }
        if let Some(last) = examined {
            self.unexamined.remove_range(..=last);
        }
        Ok(ended)
    }

    fn gather(&mut self, documents: &Documents) {
        let index =
            |path| documents.indexes.iter().find(|index| index.path == path && index.unbuilt.is_none());
        self.range_scans.retain(|gathering| index(gathering.path).is_some());
        let mut narrowest: Option<(&str, &Ranks)> = None;
        for RangeScan { path, walk, ranks } in &mut self.range_scans {
            if let Some(index) = index(*path)
                && index.walk(walk, ranks, &mut Budget::slice())
                && narrowest.is_none_or(|(_, other)| ranks.len() < other.len())
            {
                narrowest = Some((&index.text, ranks));
            }
        }
        if let Some((path, ranks)) = narrowest {
            if ranks.len() < self.unexamined.len() {
                self.explanation.indexes.insert(0, path.into());
            }
            self.unexamined &= ranks | &self.others;
            self.range_scans.clear();
        }
    }

    /// The matches, of which the first `max` are the best, and what finding them cost.
    pub fn finish(self) -> (Ranks, Explanation) {
        (self.found, self.explanation)
    }
}
