//! Parses sizes, times, counts and escapes as GNU parallel writes them, which differs from our other commands.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

/// Digits with at most one point. Signs, exponents and words such as `inf` are refused.
pub fn number(text: &str) -> Option<f64> {
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

/// A capital suffix, or one with `i`, is a power of 1024, and a small one a power of 1000.
pub fn size(text: &str) -> Result<u64, String> {
    let (digits, suffix) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let power = |letter: u8| {
        b"KMGTP".iter().position(|own| *own == letter.to_ascii_uppercase()).map(|at| at as i32 + 1)
    };
    let factor = match *suffix.as_bytes() {
        [] => Some(1.0),
        [letter] if letter.is_ascii_lowercase() => power(letter).map(|power| 1000f64.powi(power)),
        [letter] | [letter, b'i'] => power(letter).map(|power| 1024f64.powi(power)),
        _ => None,
    };
    let size = number(digits).zip(factor).map(|(number, factor)| (number * factor) as u64);
    size.ok_or_else(|| {
        "write a number, with K, M or G for powers of 1024, or k, m or g for powers of 1000".into()
    })
}

#[derive(Clone, Copy)]
pub enum Block {
    Bytes(u64),
    ForEachSlot(u64),
}

pub fn block(text: &str) -> Result<Block, String> {
    match size(text.strip_prefix('-').unwrap_or(text))? {
        0 => Err("a block must have at least one byte".into()),
        count if text.starts_with('-') => Ok(Block::ForEachSlot(count)),
        bytes => Ok(Block::Bytes(bytes)),
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = |part: &str| {
        let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86_400.0)];
        let with_unit = units.into_iter().find_map(|(unit, factor)| Some((part.strip_suffix(unit)?, factor)));
        let (digits, factor) = with_unit.unwrap_or((part, 1.0));
        Some(number(digits)? * factor)
    };
    let total: Option<f64> = text.to_lowercase().split_inclusive(['s', 'm', 'h', 'd']).map(seconds).sum();
    let total = total.filter(|total| !text.is_empty() && *total <= space_model::units::LONGEST.as_secs_f64());
    total
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "write seconds, such as 0.5, or units, as in 1h30m".into())
}

#[derive(Clone, Copy)]
pub enum Timeout {
    Never,
    After(Duration),
    /// A multiple of the median run time of the jobs that have succeeded.
    OfMedian(f64),
}

pub fn timeout(text: &str) -> Result<Timeout, String> {
    match text.strip_suffix('%').and_then(number).filter(|percent| *percent > 0.0) {
        Some(percent) => Ok(Timeout::OfMedian(percent / 100.0)),
        None => duration(text).map(|time| if time.is_zero() { Timeout::Never } else { Timeout::After(time) }),
    }
}

/// A number of processes.
#[derive(Clone, Copy)]
pub enum Slots {
    Exactly(f64),
    CoresPlus(f64),
    CoresTimes(f64),
}

impl Slots {
    pub fn on_this_machine(self) -> f64 {
        let cores = || std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64);
        match self {
            Self::Exactly(count) => count,
            Self::CoresPlus(more) => (cores() + more).max(1.0),
            Self::CoresTimes(factor) => (cores() * factor).max(1.0),
        }
    }
}

pub fn slots(text: &str) -> Result<Slots, String> {
    (number(text).map(Slots::Exactly))
        .or_else(|| Some(Slots::CoresPlus(number(text.strip_prefix('+')?)?)))
        .or_else(|| Some(Slots::CoresPlus(-number(text.strip_prefix('-')?)?)))
        .or_else(|| Some(Slots::CoresTimes(number(text.strip_suffix('%')?)? / 100.0)))
        .ok_or_else(|| {
            "write a number, or +N, -N or N% of the cores; for a number in a file, \"$(cat FILE)\"".into()
        })
}

/// Interprets `\n`, `\t`, `\r`, `\\`, and octal and hexadecimal escapes. Any other backslash stays.
pub fn unescape(text: &OsStr) -> Vec<u8> {
    let coded = |digits: &[u8], radix: u32, most: usize| {
        let digits: Vec<u32> =
            digits.iter().take(most).map_while(|byte| char::from(*byte).to_digit(radix)).collect();
        (digits.iter().fold(0, |value, digit| value * radix + digit) as u8, digits.len())
    };
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::new());
    loop {
        let (byte, length) = match rest {
            [] => return bytes,
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', b'0'..=b'7', ..] => {
                let (byte, digits) = coded(&rest[1..], 8, 3);
                (byte, 1 + digits)
            }
            [b'\\', b'x', digit, ..] if digit.is_ascii_hexdigit() => {
                let (byte, digits) = coded(&rest[2..], 16, 2);
                (byte, 2 + digits)
            }
            [byte, ..] => (*byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_times_and_escapes_have_their_gnu_meanings() {
        assert_eq!(["7", "1k", "1K", "1.5Mi"].map(|text| size(text).unwrap()), [7, 1000, 1024, 3 << 19]);
        assert_eq!(duration("1d3.5h16.6m4s").unwrap().as_secs_f64().round(), 100_000.0);
        for bad in ["", "-1", "1e3", "inf", "1x", "é", "1.2.3"] {
            assert!(size(bad).is_err() && duration(bad).is_err(), "{bad}");
        }
        assert_eq!(unescape(r"a\n\0\101\x42\\\q\".as_ref()), b"a\n\0AB\\\\q\\");
    }
}
