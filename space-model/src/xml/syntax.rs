//! The rules of XML 1.0 for characters, names and references, which quick-xml leaves to its caller.

use quick_xml::events::Event;
use std::borrow::Cow;

pub fn is_space(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\r' | '\n')
}

pub fn is_char(c: char) -> bool {
    matches!(c, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}

/// The offset and value of the first character that XML forbids.
pub fn find_forbidden(text: &str) -> Option<(usize, char)> {
    // This is the fast path for nearly every text. The loop has no early exit, so that it is vectorised.
    let suspect = |b: u8| (b < b' ' && b != b'\t' && b != b'\n' && b != b'\r') || b == 0xef;
    if !text.bytes().fold(false, |found, b| found | suspect(b)) {
        return None;
    }
    text.char_indices().find(|(_, c)| !is_char(*c))
}

/// The text with U+FFFD for each character that XML cannot hold.
pub fn representable(text: &str) -> Cow<'_, str> {
    match find_forbidden(text) {
        Some(_) => text.replace(|c| !is_char(c), "\u{fffd}").into(),
        None => text.into(),
    }
}

fn starts_name(c: char) -> bool {
    matches!(c, 'a'..='z' | 'A'..='Z' | '_' | '\u{c0}'..='\u{d6}' | '\u{d8}'..='\u{f6}'
        | '\u{f8}'..='\u{2ff}' | '\u{370}'..='\u{37d}' | '\u{37f}'..='\u{1fff}'
        | '\u{200c}'..='\u{200d}' | '\u{2070}'..='\u{218f}' | '\u{2c00}'..='\u{2fef}'
        | '\u{3001}'..='\u{d7ff}' | '\u{f900}'..='\u{fdcf}' | '\u{fdf0}'..='\u{fffd}'
        | '\u{10000}'..='\u{effff}')
}

/// Whether the text is a name without a prefix.
pub fn is_local_name(text: &str) -> bool {
    let continues = |c| {
        starts_name(c)
            || matches!(c, '0'..='9' | '-' | '.' | '\u{b7}' | '\u{300}'..='\u{36f}' | '\u{203f}' | '\u{2040}')
    };
    text.starts_with(starts_name) && text.chars().all(continues)
}

/// A name's prefix ("" for none) and local part, if both are valid.
pub fn split_name(name: &str) -> Option<(&str, &str)> {
    match name.split_once(':') {
        Some((prefix, local)) => (is_local_name(prefix) && is_local_name(local)).then_some((prefix, local)),
        None => is_local_name(name).then_some(("", name)),
    }
}

/// The character that `&name;` stands for.
pub fn resolve_reference(name: &str) -> Option<char> {
    let (digits, radix) = match name {
        "lt" => return Some('<'),
        "gt" => return Some('>'),
        "amp" => return Some('&'),
        "quot" => return Some('"'),
        "apos" => return Some('\''),
        _ => match name.strip_prefix("#x") {
            Some(digits) => (digits, 16),
            None => (name.strip_prefix('#')?, 10),
        },
    };
    let code = u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    char::from_u32(code).filter(|c| is_char(*c))
}

pub fn normalise_line_ends(text: &str) -> Cow<'_, str> {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n").into() } else { text.into() }
}

pub fn declared_encoding(bytes: &[u8]) -> Option<String> {
    let head = bytes.trim_ascii_start();
    if !head.starts_with(b"<?xml") {
        return None;
    }
    match quick_xml::Reader::from_reader(head).read_event() {
        Ok(Event::Decl(declaration)) => declaration.encoding()?.ok().map(Cow::into_owned),
        _ => None,
    }
}
