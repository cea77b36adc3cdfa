//! Holds the counts that apply to the whole space, such as licences, and how much of them attempts have drawn.

use crate::error::{Result, refuse};
use crate::store::Tx;
use crate::tuples::{Holder, Leases, Rank, Token};
use serde::{Deserialize, Serialize};
use space_model::limits;
use space_model::spec::{Amount, NamedAmounts};
use space_model::text::excerpt;
use space_model::wire::ResourceUse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

const SETTING: &str = "limits";
const ENDING: &str = "limits-ending";

/// An attempt that is ending, as it is stored: its token's rank and secret, its amounts, and whether its job has an undo.
#[derive(Serialize, Deserialize)]
struct Ending(Rank, u64, NamedAmounts, #[serde(default)] bool);

#[derive(Default)]
pub struct SpaceLimits {
    most: NamedAmounts,
    names: Arc<BTreeSet<String>>,
    /// In thousandths. Every name is counted, so that a new limit holds for the jobs that are running already.
    drawn: BTreeMap<String, u64>,
    /// Attempts that are over, and that their takers have yet to end.
    ending: BTreeMap<Token, (Holder, NamedAmounts)>,
    /// Those of them whose jobs have an undo, which must wait for that also after a restart.
    awaited: BTreeSet<Token>,
    /// `ending` has changed since it was stored.
    is_unsaved: bool,
    /// More may be free than when this was last asked.
    has_eased: bool,
}

impl SpaceLimits {
    /// Attempts that were ending stay drawn until their takers are back, or for the `term` after which those count as lost.
    pub fn load(tx: &Tx<'_>, leases: &mut Leases, term: Duration) -> Result<Self> {
        let most: NamedAmounts = tx.setting(SETTING)?;
        let mut limits = Self { names: Arc::new(most.keys().cloned().collect()), most, ..Self::default() };
        for Ending(rank, secret, named, has_undo) in tx.setting::<Vec<Ending>>(ENDING)? {
            limits.keep_while_ending(Token { rank, secret }, leases.open(term, tx.now), &named, has_undo);
        }
        Ok(Self { is_unsaved: false, ..limits })
    }

    pub fn save(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        if !std::mem::take(&mut self.is_unsaved) {
            return Ok(());
        }
        let stored = self.ending.iter().filter_map(|(token, (_, named))| {
            let has_undo = self.awaited.contains(token);
            (has_undo || self.applies_to(named))
                .then(|| Ending(token.rank, token.secret, named.clone(), has_undo))
        });
        tx.set(ENDING, &Vec::from_iter(stored))
    }

    fn applies_to(&self, named: &NamedAmounts) -> bool {
        named.keys().any(|name| self.most.contains_key(name))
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
        self.is_unsaved = true;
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
    pub fn keep_while_ending(&mut self, token: Token, holder: Holder, named: &NamedAmounts, has_undo: bool) {
        self.is_unsaved |= has_undo && self.awaited.insert(token);
        if let Some((known, _)) = self.ending.get_mut(&token) {
            *known = holder;
        } else {
            self.draw(named);
            self.ending.insert(token, (holder, named.clone()));
            self.is_unsaved |= self.applies_to(named);
        }
    }

    /// Gives back what was kept for an attempt.
    pub fn note_ended(&mut self, token: Token) {
        if let Some((_, named)) = self.ending.remove(&token) {
            self.give_back(&named);
            self.is_unsaved |= self.awaited.remove(&token) || self.applies_to(&named);
            self.has_eased = true;
        }
    }

    /// The jobs that have an attempt which is over, and which its taker has yet to end.
    pub fn ending_within(&self, jobs: &RangeInclusive<Rank>) -> impl Iterator<Item = Rank> {
        let ranks =
            self.ending.range(Token { rank: *jobs.start(), secret: 0 }..).map(|(token, _)| token.rank);
        ranks.take_while(|rank| jobs.contains(rank))
    }

    /// Gives back what was kept for all attempts of a taker.
    pub fn note_all_ended(&mut self, holder: Holder) {
        let its = self.ending.iter().filter(|(_, (other, _))| *other == holder).map(|(token, _)| *token);
        Vec::from_iter(its).into_iter().for_each(|token| self.note_ended(token));
    }

    pub fn take_eased(&mut self) -> bool {
        std::mem::take(&mut self.has_eased)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Now;
    use crate::store::memory::MemoryStore;

    #[test]
    fn an_undo_is_awaited_after_a_restart_also_under_a_limit() {
        let (store, mut leases) = (MemoryStore::default(), Leases::new([0; 32]));
        let (mut tx, mut before) = (Tx::new(&store, Now::default()), SpaceLimits::default());
        let (token, named) = (leases.mint(1), NamedAmounts::from([("licence".into(), Amount::ONE)]));
        before.set(&mut tx, "licence".into(), Some(Amount::ONE)).unwrap();
        before.keep_while_ending(token, Holder::FIRST, &named, true);
        before.save(&mut tx).unwrap();
        let after = SpaceLimits::load(&tx, &mut leases, Duration::ZERO).unwrap();
        assert!(after.awaited.contains(&token) && after.room_for(&named) == 0);
    }
}
