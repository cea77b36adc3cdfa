//! Turns the bytes of a text file, as people save them, into a string.

use crate::{Invalid, invalid, limits, units};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use std::borrow::Cow;
use std::io::{self, Read};

/// Decodes UTF-8, UTF-16 or Windows-1252, with or without a byte order mark.
/// What the bytes themselves show outranks the `declared` encoding.
pub fn decode<'a>(bytes: &'a [u8], declared: Option<&[u8]>) -> Result<Cow<'a, str>, Invalid> {
    let (encoding, bytes) = match Encoding::for_bom(bytes) {
        Some((encoding, length)) => (encoding, &bytes[length..]),
        None => (detect(bytes, declared)?, bytes),
    };
    if let Some(text) = encoding.decode_without_bom_handling_and_without_replacement(bytes) {
        return Ok(text);
    }
    let (text, _) = encoding.decode_without_bom_handling(bytes);
    let at = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
    let problem = format!("these bytes are not {}; save the text as UTF-8", encoding.name());
    Err(Invalid(problem).within(place(&text, at)))
}

fn detect(bytes: &[u8], declared: Option<&[u8]>) -> Result<&'static Encoding, Invalid> {
    if let Some(encoding) = utf16_without_mark(bytes) {
        return Ok(encoding);
    }
    if let Some(label) = declared {
        return match Encoding::for_label_no_replacement(label) {
            // Text that declares UTF-16 in single bytes was converted after it was written.
            Some(encoding) => Ok(encoding.output_encoding()),
            None => invalid!(
                "the encoding \"{}\" is unknown; save the text as UTF-8",
                String::from_utf8_lossy(label)
            ),
        };
    }
    // Mostly good UTF-8 means damage, which another encoding would only hide. A little of it is
    // chance, as in the Windows-1252 bytes of "ß“".
    let bad = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum::<usize>();
    let good =
        || bytes.utf8_chunks().flat_map(|chunk| chunk.valid().chars()).filter(|c| !c.is_ascii()).count();
    let legacy = bad > 0 && bad >= good();
    Ok(if legacy { WINDOWS_1252 } else { UTF_8 })
}

/// Whether [`decode`] takes a text that starts so for UTF-16.
pub fn is_utf16(start: &[u8]) -> bool {
    Encoding::for_bom(start).map_or_else(|| utf16_without_mark(start).is_some(), |(found, _)| found != UTF_8)
}

/// The bytes of a file of settings, which may be a pipe or a device that never ends.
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

/// In UTF-16, every other byte of ASCII text is zero.
fn utf16_without_mark(bytes: &[u8]) -> Option<&'static Encoding> {
    let pairs = || bytes.chunks_exact(2).take(32);
    let mostly_zero = |side: usize| {
        let zeros = pairs().filter(|pair| pair[side] == 0 && pair[1 - side] != 0).count();
        zeros * 2 > pairs().count()
            || pairs().next().is_some_and(|pair| pair[side] == 0 && pair[1 - side] == b'<')
    };
    [(1, UTF_16LE), (0, UTF_16BE)]
        .into_iter()
        .find_map(|(side, encoding)| mostly_zero(side).then_some(encoding))
}

/// Names the line and column of a byte offset, both counted from 1.
pub fn place(text: &str, offset: usize) -> String {
    let before = &text[..text.floor_char_boundary(offset)];
    let line = 1 + before.matches(['\n', '\r']).count() - before.matches("\r\n").count();
    let column = 1 + before.chars().rev().take_while(|c| !matches!(c, '\n' | '\r')).count();
    format!("line {line}, column {column}")
}

/// The lines that are not blank, without their endings, and each one's number.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let ending = if text.contains('\n') { '\n' } else { '\r' };
    (1..)
        .zip(text.split(ending))
        .map(|(number, line)| (number, line.trim_end_matches('\r')))
        .filter(|(_, line)| !line.trim().is_empty())
}

/// The start of a text that may be long, for a message.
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
    fn every_way_of_saving_reads_alike() {
        let text = "größe,€\n1,2\n";
        let utf16 = |order: fn(u16) -> [u8; 2], mark: &str| -> Vec<u8> {
            format!("{mark}{text}").encode_utf16().flat_map(order).collect()
        };
        let saved = [
            text.into(),
            format!("\u{feff}{text}").into(),
            WINDOWS_1252.encode(text).0.into_owned(),
            utf16(u16::to_le_bytes, "\u{feff}"),
            utf16(u16::to_be_bytes, "\u{feff}"),
            utf16(u16::to_le_bytes, ""),
            utf16(u16::to_be_bytes, ""),
        ];
        for bytes in saved {
            assert_eq!(decode(&bytes, None).unwrap(), text, "{bytes:?}");
        }
    }

    #[test]
    fn damaged_utf8_is_refused_with_its_place() {
        let error = decode(b"\xc3\xa4\xc3\xa4\nab\xff", None).unwrap_err();
        assert!(error.0.starts_with("line 2, column 3"), "{error}");
    }

    #[test]
    fn lines_skip_blanks_and_lose_their_endings() {
        for text in ["\na\n \nb c", "\r\na\r\n\r\nb c\r\n\r\n", "\ra\r\rb c\r"] {
            assert_eq!(lines(text).collect::<Vec<_>>(), [(2, "a"), (4, "b c")]);
        }
    }
}
