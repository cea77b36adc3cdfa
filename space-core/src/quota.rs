//! Checks requests against a user's quota, and words the refusals.

use crate::error::{Result, refuse};
use space_model::units::format_size;

/// Checks a quota that frees up over time, such as queued jobs. `what` is a plural noun, and `relief` tells how to free some.
pub fn admit(
    user: &str,
    what: &str,
    most: Option<u64>,
    has: impl FnOnce() -> u64,
    more: u64,
    relief: &str,
) -> Result<()> {
    let Some(most) = most.filter(|_| more > 0) else { return Ok(()) };
    if more > most {
        refuse!(
            BeyondQuota,
            "{more} {what} pass the quota of {most} for {user}; send fewer at a time, or ask an admin for more"
        );
    }
    match has() {
        has if has.saturating_add(more) > most => {
            refuse!(
                OverQuota,
                "{user} has {has} {what}, and {more} more would pass the quota of {most}; {relief}"
            )
        }
        _ => Ok(()),
    }
}

pub fn admit_bytes(user: &str, most: Option<u64>, has: u64, more: u64) -> Result<()> {
    match most.filter(|most| more > 0 && has.saturating_add(more) > *most) {
        Some(most) => refuse!(
            BeyondQuota,
            "{user} stores {}, and {} more would pass the quota of {}; purge batches, remove data, or ask an admin for more",
            format_size(has),
            format_size(more),
            format_size(most)
        ),
        None => Ok(()),
    }
}
