//! Helpers that write and read the options, times and ids of batch systems.

use std::time::Duration;

/// Removes all options with these names, in any of their spellings, and gives the name and the value of the last.
pub fn take_option(options: &mut Vec<String>, names: &[&'static str]) -> Option<(&'static str, String)> {
    let (mut last, mut given) = (None, std::mem::take(options).into_iter());
    while let Some(word) = given.next() {
        let joined = |name: &str| {
            let rest = word.strip_prefix(name)?;
            if name.starts_with("--") && !rest.is_empty() { rest.strip_prefix('=') } else { Some(rest) }
        };
        match names.iter().find_map(|name| Some((*name, joined(name)?))) {
            Some((name, "")) => last = Some((name, given.next().unwrap_or_default())),
            Some((name, value)) => last = Some((name, value.into())),
            None => options.push(word),
        }
    }
    last
}

pub fn words(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

pub fn clock(time: Duration) -> String {
    let seconds = time.as_secs_f64().ceil() as u64;
    format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// The seconds in `HH:MM:SS`, or in fewer of those parts.
pub fn read_clock(text: &str) -> Option<u64> {
    text.split(':').try_fold(0, |sum: u64, part| sum.checked_mul(60)?.checked_add(part.parse().ok()?))
}

pub fn megabytes(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

/// Finds the job id in a submission's output. A site's wrappers and filters may print other lines before it.
pub fn last_id(printed: &str, is_part: fn(char) -> bool) -> Option<String> {
    let starts = printed.lines().rev().map(|line| line.trim().split(';').next().unwrap_or_default());
    starts
        .into_iter()
        .find(|id| id.starts_with(|c: char| c.is_ascii_digit()) && id.chars().all(is_part))
        .map(String::from)
}

/// The last value of a key, in lines such as `key = value` or `key value`.
pub fn value<'a>(printed: &'a str, key: &str) -> Option<&'a str> {
    let after_key = |line: &'a str| {
        let (first, rest) = line.trim().split_once(char::is_whitespace)?;
        first.eq_ignore_ascii_case(key).then(|| rest.trim_start().trim_start_matches('=').trim())
    };
    printed.lines().rev().find_map(after_key)
}
