//! Holds the counts that apply to the whole space, such as licences, and how much of them attempts have drawn.

use crate::error::{Result, refuse};
use crate::store::Tx;
use crate::tuples::{Holder, Token};
use space_model::limits;
use space_model::spec::{Amount, NamedAmounts};
use space_model::text::excerpt;
use space_model::wire::ResourceUse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

const SETTING: &str = "limits";

#[derive(Default)]
pub struct SpaceLimits {
    most: NamedAmounts,
    names: Arc<BTreeSet<String>>,
    /// In thousandths. Every name is counted, so that a new limit holds for the jobs that are running already.
    drawn: BTreeMap<String, u64>,
    /// Attempts that are over, and that their takers have yet to end.
    ending: BTreeMap<Token, (Holder, NamedAmounts)>,
    /// More may be free than when this was last asked.
    has_eased: bool,
}

impl SpaceLimits {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let most: NamedAmounts = tx.setting(SETTING)?;
        Ok(Self { names: Arc::new(most.keys().cloned().collect()), most, ..Self::default() })
    }

    /// Without an amount, the limit is removed.
    pub fn set(&mut self, tx: &mut Tx<'_>, name: String, amount: Option<Amount>) -> Result<()> {
        match (amount, self.most.contains_key(&name)) {
            (None, false) => {
                refuse!(NotFound, "no limit is named {}; `space limit list` shows them", excerpt(&name))
            }
            (None, true) => self.most.remove(&name),
            (_, false) if self.most.len() >= limits::RESOURCE_NAMES => {
                refuse!(TooLarge, "a space has at most {} limits", limits::RESOURCE_NAMES)
            }
            (Some(amount), _) => self.most.insert(name, amount),
        };
        (self.names, self.has_eased) = (Arc::new(self.most.keys().cloned().collect()), true);
        tx.set(SETTING, &self.most)
    }

    pub fn names(&self) -> &Arc<BTreeSet<String>> {
        &self.names
    }

    pub fn most(&self, name: &str) -> Option<Amount> {
        self.most.get(name).copied()
    }

    fn drawn(&self, name: &str) -> u64 {
        self.drawn.get(name).copied().unwrap_or(0)
    }

    /// None if there is no such limit.
    pub fn free(&self, name: &str) -> Option<Amount> {
        Some(Amount::from_thousandths(self.most(name)?.thousandths().saturating_sub(self.drawn(name))))
    }

    /// How many more jobs with these amounts may start.
    pub fn room_for(&self, named: &NamedAmounts) -> u64 {
        let each = named
            .iter()
            .filter_map(|(name, amount)| self.free(name)?.thousandths().checked_div(amount.thousandths()));
        each.min().unwrap_or(u64::MAX)
    }

    pub fn list(&self) -> Vec<ResourceUse> {
        let describe = |(name, most): (&String, &Amount)| ResourceUse {
            name: name.clone(),
            amount: most.as_f64(),
            used: Amount::from_thousandths(self.drawn(name)).as_f64(),
        };
        self.most.iter().map(describe).collect()
    }

    pub fn draw(&mut self, named: &NamedAmounts) {
        named
            .iter()
            .for_each(|(name, amount)| *self.drawn.entry(name.clone()).or_default() += amount.thousandths());
    }

    pub fn give_back(&mut self, named: &NamedAmounts) {
        for (name, amount) in named {
            match self.drawn(name).saturating_sub(amount.thousandths()) {
                0 => self.drawn.remove(name),
                left => self.drawn.insert(name.clone(), left),
            };
            self.has_eased |= self.most.contains_key(name);
        }
    }

    /// Keeps an attempt's amounts drawn while its taker ends the program, which still has its licence.
    pub fn keep_while_ending(&mut self, token: Token, holder: Holder, named: &NamedAmounts) {
        if !named.is_empty() && !self.ending.contains_key(&token) {
            self.draw(named);
            self.ending.insert(token, (holder, named.clone()));
        }
    }

    /// Gives back what was kept for one attempt of a taker, or for all of them.
    pub fn note_ended(&mut self, holder: Holder, token: Option<Token>) {
        let is_its = |_: &Token, (other, _): &mut (Holder, NamedAmounts)| *other == holder;
        let ended: Vec<_> = match token {
            _ if self.ending.is_empty() => return,
            Some(token) => self.ending.extract_if(token..=token, is_its).collect(),
            None => self.ending.extract_if(.., is_its).collect(),
        };
        ended.iter().for_each(|(_, (_, named))| self.give_back(named));
    }

    pub fn take_eased(&mut self) -> bool {
        std::mem::take(&mut self.has_eased)
    }
}
