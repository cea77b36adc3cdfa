//! Parses and formats durations and sizes as users write them.

use crate::{Invalid, invalid};
use std::time::Duration;

const TIME_UNITS: [(&str, f64); 5] = [("d", 86_400.0), ("h", 3600.0), ("m", 60.0), ("s", 1.0), ("ms", 0.001)];
const SIZE_UNITS: [&str; 6] = ["B", "K", "M", "G", "T", "P"];
/// The longest duration accepted. It is short enough that adding it to a clock's time cannot overflow.
pub const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Reads `90s`, `1h30m`, `2d`, `250ms`, `01:30:00` or `1-00:00:00`.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    let text = text.trim();
    let seconds = if text.contains(':') { clock_seconds(text) } else { unit_seconds(text) };
    match seconds.map(|seconds| Duration::from_millis((seconds * 1000.0).round() as u64)) {
        Some(duration) if duration <= LONGEST => Ok(duration),
        Some(_) => invalid!("\"{text}\" is longer than 100 years"),
        None => invalid!(
            "\"{text}\" is not a duration; give its unit, as in 90s, 15m, 1h30m, 2d, 01:30:00 or 1-00:00:00"
        ),
    }
}

fn clock_seconds(text: &str) -> Option<f64> {
    let whole = |part: &str| part.bytes().all(|b| b.is_ascii_digit()).then(|| part.parse::<f64>().ok())?;
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let parts: Vec<f64> = clock.split(':').map(whole).collect::<Option<_>>()?;
    match parts[..] {
        [hours, minutes, seconds] if minutes < 60.0 && seconds < 60.0 => {
            Some(whole(days)? * 86_400.0 + hours * 3600.0 + minutes * 60.0 + seconds)
        }
        _ => None,
    }
}

fn unit_seconds(mut text: &str) -> Option<f64> {
    let mut total = None;
    while !text.is_empty() {
        let (number, rest) = split_number(text)?;
        let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
        let (_, seconds) = TIME_UNITS.iter().find(|(name, _)| *name == unit)?;
        *total.get_or_insert(0.0) += number * seconds;
        text = rest.trim_start();
    }
    total
}

fn split_number(text: &str) -> Option<(f64, &str)> {
    let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
    Some((number.parse().ok()?, rest.trim_start()))
}

/// Reads `512M`, `2GiB` or `1.5 GB`, all in powers of 1,024.
pub fn parse_size(text: &str) -> Result<u64, Invalid> {
    let bytes = split_number(text.trim()).and_then(|(number, unit)| {
        let unit = unit.to_ascii_uppercase();
        let (first, rest) = unit.split_at_checked(1)?;
        let power = SIZE_UNITS.iter().position(|name| *name == first)?;
        let known = rest.is_empty() || power > 0 && matches!(rest, "B" | "IB");
        known.then(|| number * 1024f64.powi(power as i32))
    });
    match bytes {
        Some(bytes) if bytes < i64::MAX as f64 => Ok(bytes as u64),
        _ => invalid!("\"{text}\" is not a size; give its unit, as in 100B, 512M or 2GiB"),
    }
}

/// Converts seconds to a duration, clamped between zero and [`LONGEST`].
pub fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(LONGEST.as_secs_f64())).unwrap_or_default()
}

/// A rounded duration for people, in a form that [`parse_duration`] reads.
pub fn format_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let pair = |large, large_unit, small, small_unit| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    match seconds {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{}s", (duration.as_secs_f64() * 10.0).round() / 10.0),
        60..3600 => pair(seconds / 60, 'm', seconds % 60, 's'),
        3600..86_400 => pair(seconds / 3600, 'h', seconds / 60 % 60, 'm'),
        _ => pair(seconds / 86_400, 'd', seconds / 3600 % 24, 'h'),
    }
}

/// Formats money or core-hours for people, with two decimals, or three significant digits for an amount below 1.
pub fn format_amount(amount: f64) -> String {
    let decimals = if amount.abs() < 1e-9 { 0.0 } else { (2.0 - amount.abs().log10().floor()).max(2.0) };
    let text = format!("{amount:.0$}", decimals as usize);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

/// A rounded size for people, in a form that [`parse_size`] reads.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(SIZE_UNITS.len() - 1);
    let value = bytes as f64 / 1024f64.powi(power as i32);
    format!("{}{}", (value * 10.0).round() / 10.0, SIZE_UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        let read = [
            ("90s", 90.0),
            ("1h30m", 5400.0),
            ("2d", 172_800.0),
            ("01:30:00", 5400.0),
            ("1-00:00:01", 86_401.0),
            ("1.5s", 1.5),
            ("250ms", 0.25),
        ];
        for (text, seconds) in read {
            assert_eq!(parse_duration(text).unwrap().as_secs_f64(), seconds, "{text}");
        }
        for text in
            ["", "90", "30:00", "1h30", "-1s", "1-00:00", "00:61:00", "1x", "1e9s", "99999999999d", "5é"]
        {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes() {
        for (text, bytes) in [("512M", 512 << 20), ("2GiB", 2 << 30), ("1.5 kb", 1536), ("7B", 7)] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
            assert_eq!(parse_size(&format_size(bytes)).unwrap(), bytes);
        }
        for text in ["", "512", "M", "-1M", "1BB", "1é", "99999999P"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
