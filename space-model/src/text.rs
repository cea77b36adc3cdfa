//! Decodes text files in common encodings, and formats positions and excerpts for error messages.

use crate::{Invalid, invalid, limits, units};
use encoding_rs::{Encoding, UTF_8};
use std::borrow::Cow;
use std::io::{self, Read};

/// Decodes by the byte order mark, else as the encoding with this name, else as UTF-8.
pub fn decode<'a>(bytes: &'a [u8], name: Option<&[u8]>) -> Result<Cow<'a, str>, Invalid> {
    let (text, encoding, is_damaged) = name.map_or(Ok(UTF_8), encoding)?.decode(bytes);
    if !is_damaged {
        return Ok(text);
    }
    let at = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
    let problem = format!("these bytes are not {}; save the text as UTF-8", encoding.name());
    Err(Invalid(problem).within(place(&text, at)))
}

/// Like [`decode`], for a list or table. Its error message suggests the option `--encoding`.
pub fn decode_list<'a>(bytes: &'a [u8], name: Option<&str>) -> Result<Cow<'a, str>, Invalid> {
    decode(bytes, name.map(str::as_bytes))
        .map_err(|error| Invalid(format!("{error}, or name its encoding, as in --encoding windows-1252")))
}

/// The encoding with this name in the WHATWG's list.
pub fn encoding(name: &[u8]) -> Result<&'static Encoding, Invalid> {
    match Encoding::for_label_no_replacement(name) {
        Some(encoding) => Ok(encoding),
        None => invalid!(
            "the encoding \"{}\" is unknown; known ones include utf-8, utf-16le, windows-1252 and shift_jis",
            excerpt(&String::from_utf8_lossy(name))
        ),
    }
}

/// Whether [`decode`] would read a text that starts with these bytes as UTF-16.
pub fn is_utf16(start: &[u8], name: Option<&str>) -> bool {
    let marked = Encoding::for_bom(start).map(|(marked, _)| marked);
    marked.or_else(|| encoding(name?.as_bytes()).ok()).is_some_and(|found| found.name().starts_with("UTF-16"))
}

/// Reads a settings file up to a size limit, since it may be a pipe or a device that never ends.
pub fn read_settings(file: impl Read) -> io::Result<Vec<u8>> {
    let (limit, mut bytes) = (limits::SETTINGS_BYTES as u64, Vec::new());
    if file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        let limit = units::format_size(limit);
        return Err(io::Error::other(format!(
            "it passes the limit of {limit} for settings; check the file's name"
        )));
    }
    Ok(bytes)
}

/// Whether a path has a wildcard, and so is a glob.
pub fn is_pattern(path: &str) -> bool {
    path.contains(['*', '?', '['])
}

/// Whether `name` is this host's name, with or without its domain.
pub fn names_host(name: &str, host: &str) -> bool {
    let short = host.split('.').next().unwrap_or_default();
    name.eq_ignore_ascii_case(host) || name.eq_ignore_ascii_case(short)
}

/// A count with its noun: "1 job", "2 jobs".
pub fn counted(count: u64, what: &str) -> String {
    format!("{count} {what}{}", if count == 1 { "" } else { "s" })
}

/// Names the line and column of a byte offset, both counted from 1.
pub fn place(text: &str, offset: usize) -> String {
    let before = &text[..text.floor_char_boundary(offset)];
    let line = 1 + before.matches(['\n', '\r']).count() - before.matches("\r\n").count();
    let column = 1 + before.chars().rev().take_while(|c| !matches!(c, '\n' | '\r')).count();
    format!("line {line}, column {column}")
}

/// The lines that are not blank, each with its line number and without its line ending.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let ending = if text.contains('\n') { '\n' } else { '\r' };
    (1..)
        .zip(text.split(ending))
        .map(|(number, line)| (number, line.trim_end_matches('\r')))
        .filter(|(_, line)| !line.trim().is_empty())
}

/// The first 60 characters of a text, for an error message.
pub fn excerpt(text: &str) -> Cow<'_, str> {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// The innermost cause. The outer errors of HTTP and database clients say only that a request failed.
#[doc(hidden)]
pub fn root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a (dyn std::error::Error + 'static) {
    std::iter::successors(Some(error), |cause| cause.source()).last().unwrap_or(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mark_decides_and_then_the_name() {
        let text = "größe,€\n1,2\n";
        let utf16 = |order: fn(u16) -> [u8; 2], mark: &str| -> Vec<u8> {
            format!("{mark}{text}").encode_utf16().flat_map(order).collect()
        };
        let saved = [
            (text.into(), None),
            (format!("\u{feff}{text}").into(), Some("latin1")),
            (encoding_rs::WINDOWS_1252.encode(text).0.into_owned(), Some("latin1")),
            (utf16(u16::to_le_bytes, "\u{feff}"), None),
            (utf16(u16::to_be_bytes, "\u{feff}"), None),
            (utf16(u16::to_be_bytes, ""), Some("UTF-16BE")),
        ];
        for (bytes, name) in saved {
            assert_eq!(decode_list(&bytes, name).unwrap(), text, "{bytes:?}");
        }
    }

    #[test]
    fn other_bytes_are_refused_with_their_place() {
        let error = decode(b"caf\xc3\xa9\nna\xefve", None).unwrap_err();
        assert!(error.0.starts_with("line 2, column 3"), "{error}");
    }

    #[test]
    fn lines_skip_blanks_and_lose_their_endings() {
        for text in ["\na\n \nb c", "\r\na\r\n\r\nb c\r\n\r\n", "\ra\r\rb c\r"] {
            assert_eq!(lines(text).collect::<Vec<_>>(), [(2, "a"), (4, "b c")]);
        }
    }
}
