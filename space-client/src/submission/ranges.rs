//! Reads `--range`: one range of whole numbers, which stays compact, or a list of numbers and ranges, which may have decimals.

use crate::{Axis, Invalid, Range};
use space_model::text::excerpt;
use space_model::{invalid, limits};
use std::collections::HashSet;

/// Few enough that no sum or difference of two numbers overflows.
const MAX_DIGITS: usize = 18;

/// Numbers as multiples of `10^-decimals`, so that no step is rounded.
struct Steps {
    start: i128,
    step: i128,
    count: u128,
    decimals: usize,
    /// The part before the point is padded with zeros to this many digits.
    width: usize,
}

/// The digits before and after the point of a number such as `-0.25`.
fn digits(number: &str) -> Option<(&str, &str)> {
    let unsigned = number.strip_prefix('-').unwrap_or(number);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let is_digits = |part: &str| part.len() <= MAX_DIGITS && part.bytes().all(|byte| byte.is_ascii_digit());
    (is_digits(whole) && is_digits(fraction) && whole.len() + fraction.len() > 0).then_some((whole, fraction))
}

fn scaled(number: &str, decimals: usize) -> Option<i128> {
    let (whole, fraction) = digits(number)?;
    let size: i128 = format!("{whole}{fraction:0<decimals$}").parse().ok()?;
    Some(if number.starts_with('-') { -size } else { size })
}

impl Steps {
    /// Reads `FIRST`, `FIRST-LAST` or `FIRST-LAST:STEP`. As with `seq`, values have the decimals of FIRST or of STEP.
    fn parse(item: &str) -> Option<Self> {
        let (bounds, step) = item.split_once(':').unwrap_or((item, "1"));
        let (first, last) = match bounds.get(1..)?.find('-') {
            Some(dash) => (&bounds[..=dash], &bounds[dash + 2..]),
            None if bounds == item => (bounds, bounds),
            None => return None,
        };
        let (whole, fraction) = digits(first)?;
        let decimals = fraction.len().max(digits(step)?.1.len());
        let finest = decimals.max(digits(last)?.1.len());
        let (span, fine_step) = (scaled(last, finest)? - scaled(first, finest)?, scaled(step, finest)?);
        let is_reached = fine_step != 0 && span.signum() != -fine_step.signum();
        Some(Self {
            start: scaled(first, decimals)?,
            step: scaled(step, decimals)?,
            count: if is_reached { (span / fine_step).unsigned_abs() + 1 } else { 0 },
            decimals,
            width: if first.starts_with('0') { whole.len() } else { 1 },
        })
    }

    fn values(&self) -> impl Iterator<Item = String> {
        (0..self.count as i128).map(|position| {
            let value = self.start + position * self.step;
            let digits = format!("{:01$}", value.unsigned_abs(), self.width + self.decimals);
            let (whole, fraction) = digits.split_at(digits.len() - self.decimals);
            let (sign, point) =
                (if value < 0 { "-" } else { "" }, if fraction.is_empty() { "" } else { "." });
            format!("{sign}{whole}{point}{fraction}")
        })
    }
}

fn item(text: &str) -> Result<Steps, Invalid> {
    let shown = excerpt(text);
    match Steps::parse(text) {
        None if text.contains('%') => {
            invalid!("\"{shown}\" is not a range; for the most jobs at once, use --max-running")
        }
        None => invalid!(
            "\"{shown}\" is not a range; write FIRST-LAST, FIRST-LAST:STEP or a list, as in 1-100, 0.1-0.5:0.1 or 1,2,7-10"
        ),
        Some(_) if text.contains('.') && !text.contains(':') && digits(text).is_none() => {
            invalid!("the range {shown} has decimals, so it needs a step, as in 0.1-0.5:0.1")
        }
        Some(Steps { step: 0, .. }) => invalid!("the range {shown} never reaches its end, as its step is 0"),
        Some(Steps { count: 0, .. }) => {
            invalid!("the range {shown} never reaches its end; to count down, write 100-1:-1")
        }
        Some(steps) => Ok(steps),
    }
}

/// Whether a comma seems to separate thousands, as in `1-10,000`: it is followed by three digits that start with a zero, and
/// no number before them is padded.
fn has_thousands(text: &str) -> bool {
    let is_padded = |item: &str| matches!(item.trim().as_bytes(), [b'0', b'0'..=b'9', ..]);
    let items: Vec<&str> = text.split(',').collect();
    let Some(first @ 1..) = items.iter().position(|item| is_padded(item)) else { return false };
    let before = items[first - 1].bytes().rev().take_while(u8::is_ascii_digit).count();
    (1..=3).contains(&before) && items[first].bytes().take_while(u8::is_ascii_digit).count() == 3
}

/// The values of `--range TEXT`, as `{name}`.
pub fn read(name: &str, text: &str) -> Result<Axis, Invalid> {
    if let Ok(range) = text.parse::<Range>() {
        return Ok(Axis::range(name, range));
    } else if has_thousands(text) {
        invalid!(
            "in {}, a comma seems to separate thousands; write numbers without it, as in 1-10000, or for a list put a space after it",
            excerpt(text)
        );
    }
    // A list that a script has made often ends in a comma.
    let items = text.trim().trim_end_matches(',').split(',').map(|text| item(text.trim()));
    let items: Vec<Steps> = items.collect::<Result<_, _>>()?;
    let count = items.iter().fold(0u128, |count, steps| count.saturating_add(steps.count));
    if count > u128::from(limits::LISTED_NUMBERS) {
        invalid!(
            "{} has {count} values, and the limit with commas or decimals is {}; use one range of whole numbers, and compute the value in the job",
            excerpt(text),
            limits::LISTED_NUMBERS
        );
    }
    let values: Vec<String> = items.iter().flat_map(Steps::values).collect();
    let mut seen = HashSet::new();
    if let Some(value) = values.iter().find(|value| items.len() > 1 && !seen.insert(*value)) {
        invalid!("{} has {value} twice; leave one out, or use --param to repeat a value", excerpt(text));
    }
    Ok(Axis::list(name, values))
}

#[cfg(test)]
mod tests {
    use super::*;
    use space_model::spec::Values;

    #[test]
    fn lists_and_decimals_give_exact_values() {
        for (text, values) in [
            ("1,2,7-10,25-40:5", "1 2 7 8 9 10 25 30 35 40"),
            ("0.1-0.5:0.1", "0.1 0.2 0.3 0.4 0.5"),
            ("0-1:0.25", "0.00 0.25 0.50 0.75 1.00"),
            ("-0.2-0.15:.1", "-0.2 -0.1 0.0 0.1"),
            ("0.1--0.1:-0.1", "0.1 0.0 -0.1"),
            ("08-10, 007,-3,1.50,", "08 09 10 007 -3 1.50"),
            ("09.5-10:0.5", "09.5 10.0"),
            ("7", "7"),
            ("001,100,020", "001 100 020"),
        ] {
            assert_eq!(read("", text).unwrap(), Axis::list("", values.split(' ')), "{text}");
        }
        assert!(matches!(read("", "1-99999999").unwrap().values, Values::Range(_)));
    }

    #[test]
    fn mistakes_are_named() {
        let huge = format!("-{0}-{0}:0.{1}1", "9".repeat(18), "0".repeat(17));
        for (text, words) in [
            ("", "not a range"),
            ("1,,2", "not a range"),
            ("é-1", "not a range"),
            ("5:2", "not a range"),
            ("1e-3-1:1", "not a range"),
            ("1-9%2", "--max-running"),
            ("0.1-0.5", "needs a step"),
            ("0-1:0.0", "step is 0"),
            ("0,5-1,5", "never reaches"),
            ("1-10,000", "thousands"),
            ("1,000-2,000:500", "thousands"),
            ("1-5,3", "3 twice"),
            ("0,1-99999999999", "limit"),
            (&huge, "limit"),
        ] {
            assert!(read("", text).unwrap_err().0.contains(words), "{text}");
        }
    }
}
