//! Encodes file names that are not UTF-8 as strings. Each invalid byte becomes one private-use character.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// The byte 0xE9 becomes U+10FEE9. Only bytes from 0x80 on can be invalid.
const BASE: u32 = 0x10_FE00;

fn byte_of(character: char) -> Option<u8> {
    u8::try_from(u32::from(character).checked_sub(BASE)?).ok().filter(|byte| !byte.is_ascii())
}

pub fn encode(name: &OsStr) -> String {
    let stand_in = |byte: u8| char::from_u32(BASE + u32::from(byte));
    let mut text = String::with_capacity(name.len());
    for chunk in name.as_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match byte_of(character) {
                // The name itself has one of these private-use characters. Escape its bytes, so that it decodes unchanged.
                Some(_) => text.extend(character.to_string().bytes().filter_map(stand_in)),
                None => text.push(character),
            }
        }
        text.extend(chunk.invalid().iter().copied().filter_map(stand_in));
    }
    text
}

pub fn decode(name: &str) -> OsString {
    let mut bytes = Vec::with_capacity(name.len());
    for character in name.chars() {
        match byte_of(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    OsString::from_vec(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_comes_back_and_usual_ones_stay() {
        assert_eq!(encode("café/a b".as_ref()), "café/a b");
        for name in [&b"caf\xe9"[..], b"\xff\xc3", "\u{10FEE9}".as_bytes(), "\u{10FE2F}".as_bytes()] {
            assert_eq!(decode(&encode(OsStr::from_bytes(name))).as_bytes(), name);
        }
    }
}
