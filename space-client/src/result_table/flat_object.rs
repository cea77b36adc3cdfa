//! Reads an output that is one JSON object with no arrays or objects inside.
//!
//! serde_json reads each key and value, but not the whole: it would round the numbers, and refuse the `NaN` that Python prints.

use super::Cell;
use serde::de::IgnoredAny;
use std::collections::HashSet;

const SPACES: [char; 4] = [' ', '\t', '\r', '\n'];

/// The object's keys and values in their order. None for any other text, and if a key comes twice.
pub fn parse(mut text: &str) -> Option<Vec<(String, Cell)>> {
    let (rest, mut pairs) = (&mut text, Vec::new());
    take(rest, "{")?;
    while take(rest, "}").is_none() {
        if !pairs.is_empty() {
            take(rest, ",")?;
        }
        let Cell::Text(key) = scalar(rest)? else { return None };
        take(rest, ":")?;
        pairs.push((key, scalar(rest)?));
    }
    let keys: HashSet<&String> = pairs.iter().map(|(key, _)| key).collect();
    (keys.len() == pairs.len() && rest.trim_start_matches(SPACES).is_empty()).then_some(pairs)
}

fn take(rest: &mut &str, word: &str) -> Option<()> {
    *rest = rest.trim_start_matches(SPACES).strip_prefix(word)?;
    Some(())
}

fn scalar(rest: &mut &str) -> Option<Cell> {
    if let Some(word) = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| take(rest, word).is_some()) {
        return Some(Cell::Number(word.into()));
    }
    let text = rest.trim_start_matches(SPACES);
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    let token;
    (token, *rest) = text.split_at_checked(values.byte_offset())?;
    match token.as_bytes().first()? {
        b'"' => serde_json::from_str(token).ok().filter(|text: &String| !text.contains('\0')).map(Cell::Text),
        b't' | b'f' => Some(Cell::Bool(token == "true")),
        b'n' => Some(Cell::Empty),
        b'[' | b'{' => None,
        _ => Some(Cell::Number(token.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_digits() {
        let text = "{\n \"a\" : 1.10,\"b\":12345678901234567890123, \"c\":-1E400,\"d\":NaN,\"é\\n\":\"\\u00e9}\",\"f\":null,\"g\":false}\r\n";
        let expected = r#"[("a", Number("1.10")), ("b", Number("12345678901234567890123")), ("c", Number("-1E400")), ("d", Number("NaN")), ("é\n", Text("é}")), ("f", Empty), ("g", Bool(false))]"#;
        assert_eq!(format!("{:?}", parse(text).unwrap()), expected);
    }

    #[test]
    fn nothing_else_is_a_flat_object() {
        let texts = r#"7 [1] {"a":[1]} {"a":{}} {"a":1}{"a":2} {"a":1}x {"a":1,} {,"a":1} {"a":1,"a":2} {a:1} {1:1} {"a":01} {"a":1 {"a"1} {"a":NaNx} {"a":"\ud800"} {"a":1"b":2} {"#;
        for text in texts.split(' ').chain([""]) {
            assert!(parse(text).is_none(), "{text}");
        }
    }
}
