//! Reads the JSDL sweep functions `Values`, `LoopInteger` and `LoopDouble`.

use super::standard_name;
use crate::spec::{Axis, Range};
use crate::template::number;
use crate::xml::Element;
use crate::{Invalid, invalid, text::excerpt};
use std::collections::HashSet;

/// The most values of a loop with fractions or exceptions. Such a loop is stored as a list, not as a range.
const LISTED_VALUES: u64 = 1_000_000;

/// Returns a function's values as an axis called `name`, or `None` if the element is not a function.
pub fn read(function: &Element, name: &str) -> Result<Option<Axis>, Invalid> {
    match standard_name(function) {
        "Values" => super::allow_only(function, &["Value"])?,
        "LoopInteger" | "LoopDouble" => super::allow_only(function, &["Exception"])?,
        _ => {}
    }
    Ok(Some(match standard_name(function) {
        "Values" => Axis::list(name, function.all("Value").map(Element::text)),
        "LoopInteger" => read_loop(function, name, 0)?,
        "LoopDouble" => {
            let bounds = ["start", "end", "step"]
                .into_iter()
                .filter_map(|local| number(function.attribute(local)?.trim()));
            let places = bounds
                .map(|bound| bound.to_string().split_once('.').map_or(0, |(_, fraction)| fraction.len()));
            read_loop(function, name, places.max().unwrap_or(0).max(1))?
        }
        _ => return Ok(None),
    }))
}

/// Reads a loop. It counts in integer units of the last decimal place, so that no rounding error builds up.
fn read_loop(function: &Element, name: &str, places: usize) -> Result<Axis, Invalid> {
    let kind = function.local();
    let units = |text: &str| match places {
        0 => text.trim().parse::<i64>().ok(),
        _ => {
            let value = number(text.trim())?;
            let digits = format!("{value:.places$}");
            digits.replace('.', "").parse().ok().filter(|_| number(&digits) == Some(value))
        }
    };
    let bound = |local: &str, default: Option<&str>| {
        let text = function.attribute(local).or(default).unwrap_or_default();
        units(text).ok_or_else(|| {
            Invalid(format!(
                "<{kind}> needs a number of at most 18 digits as its {local}, not \"{}\"",
                excerpt(text)
            ))
        })
    };
    let range = Range::new(bound("start", None)?, bound("end", None)?, bound("step", Some("1"))?);
    if range.count() == 0 {
        invalid!("<{kind}> never reaches its end with this step");
    }
    let mut exceptions = HashSet::new();
    for exception in function.all("Exception") {
        if number(exception.text()).is_none() {
            invalid!("the Exception \"{}\" is not a number", excerpt(exception.text()));
        }
        exceptions.extend(units(exception.text()).map(i128::from));
    }
    if places == 0 && exceptions.is_empty() {
        return Ok(Axis::range(name, range));
    } else if range.count() > LISTED_VALUES {
        invalid!(
            "<{kind}> has {} values, and the limit for a loop with fractions or exceptions is {LISTED_VALUES}",
            range.count()
        );
    }
    let values =
        (0..range.count()).map(|position| range.nth(position)).filter(|value| !exceptions.contains(value));
    Ok(Axis::list(name, values.map(|value| decimal(value, places))))
}

fn decimal(units: i128, places: usize) -> String {
    let digits = format!("{:01$}", units.abs(), places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    let sign = if units < 0 { "-" } else { "" };
    match fraction.trim_end_matches('0') {
        _ if places == 0 => format!("{sign}{whole}"),
        "" => format!("{sign}{whole}.0"),
        fraction => format!("{sign}{whole}.{fraction}"),
    }
}
