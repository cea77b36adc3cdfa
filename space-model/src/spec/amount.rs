//! A number with three decimals, for what a job can have a part of.

use crate::{Invalid, invalid, text::excerpt};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::fmt;
use std::str::FromStr;

/// So many cores, GPUs or licences, to a thousandth. In JSON it is a plain number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = f64))]
pub struct Amount(u64);

impl Amount {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(1000);

    pub const fn whole(count: u64) -> Self {
        Self(count.saturating_mul(1000))
    }

    pub const fn from_thousandths(thousandths: u64) -> Self {
        Self(thousandths)
    }

    pub const fn thousandths(self) -> u64 {
        self.0
    }

    pub const fn is_whole(self) -> bool {
        self.0.is_multiple_of(1000)
    }

    pub const fn rounded_up(self) -> u64 {
        self.0.div_ceil(1000)
    }

    pub const fn times(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    fn exact(number: f64) -> Result<Self, Invalid> {
        if !(0.0..=f64::from(u32::MAX)).contains(&number) {
            invalid!("an amount lies between 0 and {}", u32::MAX);
        } else if Self::from(number).as_f64() != number {
            invalid!("the amount {number} is finer than a thousandth; round it to three decimals");
        }
        Ok(number.into())
    }
}

impl From<u32> for Amount {
    fn from(count: u32) -> Self {
        Self::whole(count.into())
    }
}

/// Rounds to the nearest thousandth.
impl From<f64> for Amount {
    fn from(number: f64) -> Self {
        Self((number * 1000.0).round() as u64)
    }
}

impl FromStr for Amount {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().parse() {
            Ok(number) => Self::exact(number),
            Err(_) => invalid!("\"{}\" is not an amount; give a number such as 2 or 0.25", excerpt(text)),
        }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_f64().fmt(f)
    }
}

/// A whole amount is written as an integer, which is all that version 0.1.0 reads.
impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.is_whole() {
            serializer.serialize_u64(self.0 / 1000)
        } else {
            serializer.serialize_f64(self.as_f64())
        }
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::exact(f64::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_exact_or_refused() {
        for text in ["0", "0.001", "0.07", "1.005", "12", "4294967295"] {
            let amount: Amount = text.parse().unwrap();
            assert_eq!(
                (amount.to_string(), serde_json::to_string(&amount).unwrap()),
                (text.into(), text.into())
            );
            assert_eq!(serde_json::from_str::<Amount>(text).unwrap(), amount);
        }
        for text in ["", "-1", "0.0005", "1e10", "nan", "inf", "0,5", "1/2"] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }
}
