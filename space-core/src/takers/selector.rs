//! Holds a taker's template, and the jobs that are known not to match it.

use super::Taker;
use super::Takers;
use crate::tuples::{Holder, Rank, Ranks};
use space_model::template::Template;
use space_model::wire::Demand;
use std::ops::RangeInclusive;
use std::sync::Arc;

#[derive(Default)]
pub struct Selector {
    pub template: Option<Arc<Template>>,
    /// The jobs that are known not to match the template.
    pub declined: Ranks,
    /// The demand that was last sent to the taker.
    pub told: Option<Vec<Demand>>,
}

impl Selector {
    /// Replaces the template. The text has already been validated.
    pub(super) fn set_template(&mut self, text: Option<&str>) {
        let template = text.and_then(|text| Template::read(text.as_bytes()).ok());
        if template.as_ref().map(Template::text) != self.template.as_deref().map(Template::text) {
            (self.template, self.declined) = (template.map(Arc::new), Ranks::new());
        }
    }
}

impl Taker {
    pub fn batches(&self) -> Option<&[u64]> {
        self.offer.as_ref()?.batches.as_deref()
    }

    pub fn is_selective(&self) -> bool {
        self.selection.template.is_some() || self.batches().is_some()
    }
}

impl Takers {
    /// Forgets that templates declined these jobs, because their tuples have changed.
    pub fn reconsider(&mut self, ranks: &Ranks) {
        for holder in &self.decliners {
            self.all.entry(*holder).and_modify(|taker| taker.selection.declined -= ranks);
        }
    }

    /// Remembers that these jobs do not match a taker's template.
    pub fn decline(&mut self, holder: Holder, ranks: RangeInclusive<Rank>) {
        self.all.entry(holder).and_modify(|taker| _ = taker.selection.declined.insert_range(ranks));
        self.decliners.insert(holder);
    }
}
