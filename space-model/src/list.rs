//! Decodes a list of values from bytes that arrive in parts. Where the parts end does not change the values.

use crate::{Invalid, invalid, limits, text};
use encoding_rs::{Decoder, DecoderResult, UTF_8};

/// How many bytes are decoded at a time, which bounds the memory for an endless line.
const STEP: usize = 64 << 10;

/// Finds the lines that are not blank, or the values that end in NUL and are not empty.
pub struct ListDecoder {
    decoder: Decoder,
    is_null: bool,
    /// The text after the last complete value.
    pending: String,
    /// How many lines or values have ended, including blank ones.
    ended: usize,
    /// True for a text without LF, whose lines end in a bare CR.
    ends_at_cr: bool,
}

impl ListDecoder {
    /// A byte order mark wins over `encoding`, whose default is UTF-8. With `is_null`, values end in NUL.
    pub fn new(encoding: Option<&str>, is_null: bool) -> Result<Self, Invalid> {
        let decoder = encoding.map_or(Ok(UTF_8), |name| text::encoding(name.as_bytes()))?.new_decoder();
        Ok(Self { decoder, is_null, pending: String::new(), ended: 0, ends_at_cr: false })
    }

    /// Passes each value that these bytes complete to `each`, with its number, counted from 1.
    pub fn push(&mut self, bytes: &[u8], mut each: impl FnMut(usize, &str)) -> Result<(), Invalid> {
        bytes.chunks(STEP).try_for_each(|bytes| self.decode(bytes, false, &mut each))
    }

    /// Ends the list. Its last value needs no line end.
    pub fn finish(&mut self, mut each: impl FnMut(usize, &str)) -> Result<(), Invalid> {
        self.decode(&[], true, &mut each)?;
        let last = std::mem::take(&mut self.pending);
        if self.is_null && self.ended == 0 && last.contains('\n') {
            invalid!("it has lines and no NUL; leave out --null, or write it with find -print0");
        } else if !last.trim().is_empty() {
            self.end_value(&last, &mut each)?;
        }
        Ok(())
    }

    /// What messages call the value with this number.
    pub fn place(is_null: bool, number: usize) -> String {
        format!("{} {number}", if is_null { "value" } else { "line" })
    }

    fn decode(
        &mut self,
        bytes: &[u8],
        is_last: bool,
        each: &mut dyn FnMut(usize, &str),
    ) -> Result<(), Invalid> {
        let mut text = std::mem::take(&mut self.pending);
        let mut searched = text.len();
        text.reserve(self.decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or(0));
        let (result, _) = self.decoder.decode_to_string_without_replacement(bytes, &mut text, is_last);
        let is_damaged = result != DecoderResult::InputEmpty;
        // A CR counts as a line's end only once it is certain that no LF will end the first line.
        let is_decided = is_last || is_damaged || text.len() > limits::SPEC_BYTES;
        if is_decided && !self.is_null && self.ended == 0 && !text.contains('\n') {
            (self.ends_at_cr, searched) = (true, 0);
        }
        let endings: &[char] = match (self.is_null, self.ends_at_cr) {
            (true, _) => &['\0'],
            (false, true) => &['\r', '\n'],
            (false, false) => &['\n'],
        };
        let mut start = 0;
        for (at, _) in text[searched..].match_indices(endings) {
            self.end_value(&text[start..searched + at], each)?;
            start = searched + at + 1;
        }
        text.drain(..start);
        if is_damaged {
            invalid!(
                "{}, column {}: these bytes are not {}; save the text as UTF-8, or name its encoding, as in --encoding windows-1252",
                Self::place(self.is_null, self.ended + 1),
                text.chars().count() + 1,
                self.decoder.encoding().name()
            );
        } else if text.len() > limits::SPEC_BYTES + 1 {
            self.check(&text)?;
        }
        self.pending = text;
        Ok(())
    }

    fn check(&self, value: &str) -> Result<(), Invalid> {
        let place = || Self::place(self.is_null, self.ended + 1);
        if value.contains('\0') {
            invalid!("{}: {NUL_IN_TEXT}", place());
        } else if value.len() > limits::SPEC_BYTES {
            invalid!(
                "{} passes the limit of {} bytes for a value; pass long values as files",
                place(),
                limits::SPEC_BYTES
            );
        }
        Ok(())
    }

    fn end_value(&mut self, value: &str, each: &mut dyn FnMut(usize, &str)) -> Result<(), Invalid> {
        let value = if self.is_null { value } else { value.trim_end_matches('\r') };
        self.check(value)?;
        self.ended += 1;
        if !(if self.is_null { value } else { value.trim() }).is_empty() {
            each(self.ended, value);
        }
        Ok(())
    }
}

/// The problem with a list or table that holds a NUL.
pub const NUL_IN_TEXT: &str = "it holds a NUL character, which no value can; for a list whose values end in NUL add --null, and for UTF-16 without a byte order mark add --encoding utf-16le";

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads the bytes in parts of every size, which must all give the same.
    fn read(bytes: &[u8], encoding: Option<&str>, is_null: bool) -> Result<String, String> {
        let in_parts = |size| {
            let (mut list, mut values) = (ListDecoder::new(encoding, is_null).unwrap(), String::new());
            let mut add = |number, value: &str| values += &format!("{number}<{value}>");
            let pushed = bytes.chunks(size).try_for_each(|part| list.push(part, &mut add));
            pushed.and_then(|()| list.finish(&mut add)).map(|()| values).map_err(|error| error.0)
        };
        let whole = in_parts(bytes.len());
        (1..bytes.len().min(40)).for_each(|size| assert_eq!(in_parts(size), whole, "{size}"));
        whole
    }

    #[test]
    fn lines_are_the_same_however_they_were_saved() {
        let wide: Vec<u8> = "\u{feff}\r\né\r\n\r\nb c".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for (bytes, encoding) in [
            ("\né\n \nb c".as_bytes(), None),
            ("\u{feff}\r\né\r\n\r\nb c\r\n\r\n".as_bytes(), Some("latin1")),
            ("\ré\r\rb c\r".as_bytes(), None),
            (b"\n\xe9\n\nb c\n", Some("latin1")),
            (&wide, None),
        ] {
            assert_eq!(read(bytes, encoding, false).unwrap(), "2<é>4<b c>", "{bytes:?}");
        }
    }

    #[test]
    fn values_that_end_in_nul_keep_their_blanks_and_line_ends() {
        assert_eq!(read(b"a\nb\r\0\0 \0c", None, true).unwrap(), "1<a\nb\r>3< >4<c>");
        assert_eq!(read(b"a\0\n", None, true).unwrap(), "1<a>");
    }

    #[test]
    fn a_bad_list_is_refused_with_the_place() {
        for (bytes, is_null, words) in [
            (&b"caf\xc3\xa9\nna\xefve\n"[..], false, "line 2, column 3"),
            (b"a\0b\xc3", true, "value 2, column 2"),
            (b"a\nb\0", false, "line 2: it holds a NUL"),
            (b"a\nb\n", true, "leave out --null"),
        ] {
            assert!(read(bytes, None, is_null).unwrap_err().contains(words), "{words}");
        }
    }

    #[test]
    fn an_endless_line_is_refused_but_many_that_end_in_cr_are_not() {
        let push = |text: &str| {
            let (mut list, mut count) = (ListDecoder::new(None, false).unwrap(), 0);
            list.push(text.repeat(limits::SPEC_BYTES / 4).as_bytes(), |_, _| count += 1).map(|()| count)
        };
        assert_eq!(push("1234567\r").unwrap(), limits::SPEC_BYTES / 4);
        assert!(push("12345678").unwrap_err().0.starts_with("line 1 passes the limit"));
    }
}
