//! Makes a space's tuples and event log consistent again after some of their records were lost.

use super::log::{self, Log};
use super::rank::body_key;
use super::rank::{Sequence, age_of};
use super::{Ranks, TupleId};
use crate::error::Result;
use crate::repair::{Repair, runs};
use crate::store::{Key, Table};

/// Removes the tuples that have lost their text or metadata. Returns the highest age of any tuple.
pub fn repair_tuples(repair: &mut Repair<'_>) -> Result<u64> {
    let ranks = |table| {
        let mut ranks = Ranks::new();
        repair.store.each_raw(&Key::new(table), |key, _| key.part(0).map(|rank| _ = ranks.insert(rank)))?;
        Ok::<_, crate::error::Error>(ranks)
    };
    let (listed, texts) = (ranks(Table::Document)?, ranks(Table::Body)?);
    let (taken, show) = (Log::removed(repair.store)?, |rank| TupleId(rank).to_string());
    let (without_text, unlisted) = (&listed - &texts, &texts - &listed - &taken);
    without_text.iter().try_for_each(|rank| repair.delete(Key::new(Table::Document).number(rank)))?;
    if !without_text.is_empty() {
        repair.report(format_args!("the tuples {} are lost", runs(&without_text, show)));
    }
    for rank in &texts - &listed {
        if let Some(text) =
            unlisted.contains(rank).then(|| repair.store.get(&body_key(rank))).transpose()?.flatten()
        {
            repair
                .set_aside(serde_json::json!({"tuple": show(rank), "xml": String::from_utf8_lossy(&text)}))?;
        }
        repair.delete(body_key(rank))?;
    }
    if !unlisted.is_empty() {
        repair.report(format_args!(
            "the tuples {} may have been taken, and their owners are unknown, so they are set aside",
            runs(&unlisted, show)
        ));
    }
    // Delete the log, since its events refer to tuples and results that may be lost.
    let last = log::last_stored(repair.store)?;
    repair.delete_all(&Key::new(Table::Log))?;
    // Skip far ahead in the event ids, so that a returning watcher is told that it has missed events.
    let floor = last.saturating_add(1 << 32);
    repair.set(log::TRIMMED, &(floor, floor))?;
    Ok((listed | texts).iter().map(age_of).max().unwrap_or(0))
}

/// Makes sure that no rank up to this age is allocated again.
pub fn repair_sequence(repair: &mut Repair<'_>, age: u64) -> Result<()> {
    repair.raise(Sequence::SETTING, age + 1)
}
