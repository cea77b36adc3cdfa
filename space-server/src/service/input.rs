//! Checks the arguments that many calls have in common.

use space_core::error::{Kind, Result, refuse};
use space_core::tuples::Token;
use space_model::limits;
use std::time::Duration;

/// How many items a reply gets: as many as asked for, up to one page.
pub fn page_size(max: Option<usize>) -> Result<usize> {
    match max {
        Some(0) => refuse!(Invalid, "max must be at least 1"),
        max => Ok(max.unwrap_or(usize::MAX).min(limits::PAGE_ITEMS)),
    }
}

pub fn above_zero(name: &str, duration: Option<Duration>) -> Result<Option<Duration>> {
    if duration == Some(Duration::ZERO) {
        refuse!(Invalid, "{name} must be longer than zero");
    }
    Ok(duration)
}

/// The time that lies this far back, or 1970.
pub fn start_of(since: Option<Duration>) -> Result<jiff::Timestamp> {
    let start = above_zero("since", since)?.and_then(|span| jiff::Timestamp::now().checked_sub(span).ok());
    Ok(start.unwrap_or_default())
}

pub fn lease_token(lease: &str) -> Result<Token> {
    Token::parse(lease).ok_or_else(|| Kind::StaleLease.because("this is not the token of a current lease"))
}
