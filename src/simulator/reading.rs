//! Reads the text, lines and numbers that the simulator's files are made of.

use crate::failure::{ErrorContext, Result};
use crate::terminal::PROCESS;
use space_client::submission::{input_name, read_stream};
use std::path::Path;

/// The largest time in a file, in seconds. It makes sure that a replay ends within the longest possible lease.
const LONGEST: f64 = 20.0 * 365.0 * 86_400.0;

/// The text of a file, which may be gzipped.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = PROCESS.read_checked(path, |_| Ok(()))?;
    if bytes.starts_with(&[0x1f, 0x8b]) {
        bytes = read_stream(flate2::read::MultiGzDecoder::new(&bytes[..]), &input_name(path), |_| Ok(()))?;
    }
    // Invalid bytes can occur only in comments and names, so it is safe to replace them.
    let lossy = |_| String::from_utf8_lossy(&bytes).into_owned();
    Ok(space_model::text::decode(&bytes, None).map_or_else(lossy, Into::into))
}

/// Calls `read` for each line that is neither empty nor a comment, and adds the line number to its error.
pub fn each_line(path: &Path, text: &str, mut read: impl FnMut(&str) -> Result<(), String>) -> Result {
    let lines = text.lines().flat_map(|line| line.trim_end().split('\r')).map(str::trim);
    for (number, line) in
        (1..).zip(lines).filter(|(_, line)| !line.is_empty() && !line.starts_with([';', '#']))
    {
        read(line).within(format_args!("{}, line {number}", input_name(path)))?;
    }
    Ok(())
}

pub fn number(word: &str, what: &str) -> Result<f64, String> {
    let number = word.trim().parse::<i64>().map(|whole| whole as f64).or_else(|_| word.trim().parse::<f64>());
    number
        .ok()
        .filter(|number| number.is_finite())
        .ok_or_else(|| format!("{what} is {:?}, which is no number", space_model::text::excerpt(word)))
}

pub fn milliseconds(seconds: f64, what: &str) -> Result<u64, String> {
    match seconds {
        0.0..=LONGEST => Ok((seconds * 1000.0).round() as u64),
        _ => Err(format!("{what} is {seconds}, and must lie between 0 and 20 years in seconds")),
    }
}
