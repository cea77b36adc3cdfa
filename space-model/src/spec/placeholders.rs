//! Replaces placeholders with a job's values: `{}`, `{NAME}`, `{#}`, and path forms such as `{/.}`.

use std::borrow::Cow;

/// One job's values.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bindings {
    index: u64,
    values: Vec<(String, String)>,
    /// Set for a batch that version 0.1.0 stored. There `{{name}}` is no escape, and gives the value inside braces.
    pub(super) predates_escapes: bool,
}

/// A piece of a text that was split at its placeholders.
pub(super) enum Piece<'a> {
    Text(&'a str),
    /// The text between the braces, and its value.
    Value(&'a str, Cow<'a, str>),
}

type PathModifier = fn(&str) -> &str;

/// The path modifiers of GNU parallel. Order matters: `/.` must come before `.`, and `//` before `/`.
const PATH_MODIFIERS: [(&str, PathModifier); 5] =
    [("", |path| path), ("/.", |path| stem(base(path))), ("//", folder), ("/", base), (".", stem)];

pub(super) fn base(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, base)| base)
}

fn folder(path: &str) -> &str {
    path.rsplit_once('/').map_or(".", |(folder, _)| if folder.is_empty() { "/" } else { folder })
}

fn stem(path: &str) -> &str {
    match base(path).rsplit_once('.') {
        Some((name, ending)) if !name.is_empty() => &path[..path.len() - ending.len() - 1],
        _ => path,
    }
}

impl Bindings {
    pub fn new(index: u64, values: Vec<(String, String)>) -> Self {
        Self { index, values, predates_escapes: false }
    }

    /// Turns off the `{{name}}` escape, so that the commands of a batch that 0.1.0 stored keep their meaning.
    #[doc(hidden)]
    pub fn predating_escapes(self, predates_escapes: bool) -> Self {
        Self { predates_escapes, ..self }
    }

    pub fn index(&self) -> u64 {
        self.index
    }

    /// The values that users see.
    pub fn visible(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values
            .iter()
            .filter(|(name, _)| !name.starts_with('#'))
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn weight(&self) -> usize {
        self.values.iter().map(|(name, value)| name.len() + value.len()).sum()
    }

    /// Looks up a value, ignoring case. If there is only one visible value, the empty name finds it too.
    pub fn get(&self, wanted: &str) -> Option<&str> {
        let same = |name: &str| {
            name.chars().flat_map(char::to_lowercase).eq(wanted.chars().flat_map(char::to_lowercase))
        };
        let named = self.values.iter().find(|(name, _)| same(name)).map(|(_, value)| value.as_str());
        named.or_else(|| {
            self.visible()
                .next()
                .filter(|_| wanted.is_empty() && self.visible().count() == 1)
                .map(|(_, value)| value)
        })
    }

    /// The value of a placeholder, given the text between its braces.
    #[doc(hidden)]
    pub fn lookup(&self, placeholder: &str) -> Option<Cow<'_, str>> {
        if placeholder == "#" {
            return Some(self.index.to_string().into());
        }
        PATH_MODIFIERS
            .iter()
            .find_map(|(ending, cut)| self.get(placeholder.strip_suffix(ending)?).map(cut))
            .map(Cow::Borrowed)
    }

    /// Splits `text` at its placeholders. Double braces are an escape: `{{name}}` gives the literal text `{name}`.
    pub(super) fn pieces<'a>(&'a self, text: &'a str, mut each: impl FnMut(Piece<'a>)) {
        let mut done = 0;
        for (open, name) in braced(text) {
            let (before, end) = (&text[..open], open + name.len() + 2);
            let Some(value) = self.lookup(name).filter(|_| !before.ends_with('$')) else { continue };
            if !self.predates_escapes && before.ends_with('{') && text[end..].starts_with('}') {
                each(Piece::Text(&text[done..open]));
                done = open + 1;
                each(Piece::Text(&text[done..end]));
                done = end + 1;
            } else {
                each(Piece::Text(&text[done..open]));
                each(Piece::Value(name, value));
                done = end;
            }
        }
        each(Piece::Text(&text[done..]));
    }

    /// Copies `text`, and calls `put` to write each value. Placeholders inside a value are not replaced.
    fn replace(&self, text: &str, mut put: impl FnMut(&mut String, &str)) -> String {
        let mut out = String::with_capacity(text.len());
        self.pieces(text, |piece| match piece {
            Piece::Text(text) => out.push_str(text),
            Piece::Value(_, value) => put(&mut out, &value),
        });
        out
    }

    pub fn fill(&self, text: &str) -> String {
        self.replace(text, String::push_str)
    }

    /// Fills a URI. In a `file:` URI, `?` and `#` in a value are escaped, so that they stay part of the path.
    pub fn fill_uri(&self, text: &str) -> String {
        if !text.starts_with("file:") {
            return self.fill(text);
        }
        self.replace(text, |out, value| out.push_str(&value.replace('#', "%23").replace('?', "%3F")))
    }

    /// Fills a glob so that each value matches only itself.
    pub(crate) fn fill_pattern(&self, text: &str) -> String {
        self.replace(text, |out, value| {
            for c in value.chars() {
                out.extend("*?[]{}\\".contains(c).then_some('\\').into_iter().chain([c]));
            }
        })
    }
}

/// Finds the innermost pairs of braces, and returns the offset of each and the text inside it.
#[doc(hidden)]
pub fn braced(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.match_indices('{').filter_map(|(open, _)| {
        let rest = &text[open + 1..];
        let close = rest.find(['{', '}']).filter(|close| rest[*close..].starts_with('}'))?;
        Some((open, &rest[..close]))
    })
}

/// Whether `text` has a placeholder for the value called `name`, which may be "" or "#".
pub fn mentions(text: &str, name: &str) -> bool {
    let fill = |index, value: &str| {
        // With a single value, `{}` would match it whatever its name. The dummy second value prevents that.
        let values = vec![(name.into(), format!("{value}/{value}")), ("\0".into(), String::new())];
        Bindings::new(if name == "#" { index } else { 0 }, values).fill(text)
    };
    fill(1, "a") != fill(2, "b")
}

/// Whether the value is not empty and has no character that is special to a shell.
pub(super) fn is_plain(value: &str) -> bool {
    !value.is_empty() && value.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-+./:@%".contains(&b))
}

/// Quotes the text, if needed, so that a shell reads it as one word.
pub fn shell_quote(text: &str) -> Cow<'_, str> {
    if is_plain(text) { text.into() } else { format!("'{}'", text.replace('\'', "'\\''")).into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only(value: &str) -> Bindings {
        Bindings::new(7, vec![("Lig".into(), value.into())])
    }

    #[test]
    fn paths_are_cut_and_other_braces_stay() {
        let text = "{} {.} {/} {/.} {//} {lig/.} {#} ${lig} {x} {{}} {a,b} {";
        assert_eq!(
            only("d.x/a.b.c").fill(text),
            "d.x/a.b.c d.x/a.b a.b.c a.b d.x a.b 7 ${lig} {x} {} {a,b} {"
        );
        assert_eq!(only("{#}").fill("{}"), "{#}");
        assert!(mentions("x{lig/.}", "Lig") && mentions("{#}", "#") && !mentions("{} {#} ${lig}", "Lig"));
    }

    #[test]
    fn a_second_pair_of_braces_makes_a_placeholder_text() {
        let text = "{{lig}} {{#}} {{lig/.}} {{{lig}}} {{x}} {{lig} {lig}} {{lig},{lig}} ${{lig}}";
        assert_eq!(only("v").fill(text), "{lig} {#} {lig/.} {{lig}} {{x}} {v v} {v,v} ${lig}");
        assert_eq!(only("v").predating_escapes(true).fill("{{lig}} {{}}"), "{v} {v}");
        assert!(!mentions("{{lig}}", "lig"));
    }
}
