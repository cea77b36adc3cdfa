//! The readings of a taker's sensors, and the expressions that choose takers by them.

use super::{JobSpec, Offer};
use crate::expression::{Expression, is_keyword};
use crate::text::excerpt;
use crate::units::{format_amount, format_size};
use crate::{Invalid, invalid, limits};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

/// The latest reading of each sensor. That of a sensor which has failed is None.
pub type Readings = BTreeMap<String, Option<f64>>;

pub const BUILT_IN_SENSORS: [&str; 5] = ["load", "free_memory", "free_disk", "disk_speed", "gpu_use"];

type Fact = (&'static str, fn(&Offer) -> Option<f64>);

/// What an expression can name besides sensors.
const FACTS: [Fact; 7] = [
    ("cpus", |offer| Some(offer.resources.cpus as f64)),
    ("memory", |offer| Some(offer.resources.memory as f64)),
    ("gpus", |offer| Some(offer.resources.gpus as f64)),
    ("price", |offer| Some(offer.price)),
    ("speed", |offer| offer.speed.or(Some(1.0))),
    ("download_rate", |offer| offer.link.download_rate.map(|rate| rate as f64)),
    ("upload_rate", |offer| offer.link.upload_rate.map(|rate| rate as f64)),
];

fn fact(name: &str) -> Option<Fact> {
    FACTS.into_iter().find(|(known, _)| *known == name)
}

pub fn check_sensor_name(name: &str) -> Result<(), Invalid> {
    let is_word = name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if !is_word || name.len() > limits::SENSOR_NAME_BYTES {
        invalid!(
            "\"{}\" cannot name a sensor; use up to {} small letters, digits and _, as in scratch_used",
            excerpt(name),
            limits::SENSOR_NAME_BYTES
        );
    } else if is_keyword(name) || fact(name).is_some() {
        invalid!("{name} already has a meaning in expressions; give the sensor another name");
    }
    Ok(())
}

pub fn format_reading(name: &str, reading: Option<f64>) -> String {
    match (name, reading) {
        (_, None) => "unknown".into(),
        ("free_memory" | "free_disk" | "memory", Some(bytes)) => format_size(bytes as u64),
        ("disk_speed" | "download_rate" | "upload_rate", Some(rate)) => {
            format!("{}/s", format_size(rate as u64))
        }
        (_, Some(number)) if number < 0.0 => format!("-{}", format_amount(-number)),
        (_, Some(number)) => format_amount(number),
    }
}

/// Such as `load is 3.5, free_disk is 2G`.
pub fn describe_readings<'a>(readings: impl Iterator<Item = (&'a str, Option<f64>)>) -> String {
    let each = readings.map(|(name, reading)| format!("{name} is {}", format_reading(name, reading)));
    each.collect::<Vec<_>>().join(", ")
}

/// An expression on a taker. It compares by its text, and is parsed when it is first used.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct TakerExpression(Arc<(String, OnceLock<Option<Expression>>)>);

impl TakerExpression {
    pub fn text(&self) -> &str {
        &self.0.0
    }

    fn parsed(&self) -> Option<&Expression> {
        self.0.1.get_or_init(|| Expression::parse(self.text()).ok()).as_ref()
    }

    fn named(&self) -> impl Iterator<Item = &str> {
        self.parsed().into_iter().flat_map(Expression::names)
    }

    pub fn value(&self, offer: &Offer) -> Option<f64> {
        self.parsed()?.value(|name| offer.number(name))
    }

    /// A site without pilots cannot know what they would read, so it may submit some to find out.
    pub(super) fn admits(&self, offer: &Offer, is_for_pilots: bool) -> bool {
        let could_know = |name: &str| {
            BUILT_IN_SENSORS.contains(&name) || fact(name).is_some() || offer.readings.contains_key(name)
        };
        let is_site_wide = self.named().all(|name| matches!(name, "price" | "speed"));
        match is_for_pilots && offer.pilot_readings.is_none() && !is_site_wide {
            true => self.named().all(could_know),
            false => self.value(offer).is_some_and(|value| value != 0.0),
        }
    }

    pub(super) fn explain(&self, offer: &Offer) -> String {
        describe_readings(self.named().map(|name| (name, offer.number(name))))
    }
}

impl From<String> for TakerExpression {
    fn from(text: String) -> Self {
        Self(Arc::new((text, OnceLock::new())))
    }
}

impl From<TakerExpression> for String {
    fn from(expression: TakerExpression) -> Self {
        expression.text().into()
    }
}

impl std::fmt::Debug for TakerExpression {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.text().fmt(f)
    }
}

impl PartialEq for TakerExpression {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl Eq for TakerExpression {}

impl PartialOrd for TakerExpression {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for TakerExpression {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.text().cmp(other.text())
    }
}

impl std::hash::Hash for TakerExpression {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.text().hash(state);
    }
}

impl Offer {
    /// What a name in an expression stands for at this taker.
    #[doc(hidden)]
    pub fn number(&self, name: &str) -> Option<f64> {
        match fact(name) {
            Some((_, of)) => of(self),
            None => *self.pilot_readings.as_ref().unwrap_or(&self.readings).get(name)?,
        }
    }
}

impl JobSpec {
    pub(super) fn check_taker_expressions(&self) -> Result<(), Invalid> {
        for text in self.hints.rank.iter().chain(&self.hints.require) {
            let expression = Expression::parse(text)?;
            if text.contains('{') {
                invalid!("\"{}\" is about takers, so it cannot use a job's values", excerpt(text));
            }
            expression.names().filter(|name| fact(name).is_none()).try_for_each(check_sensor_name)?;
        }
        Ok(())
    }
}
