//! Finds file hashes in arbitrary bytes, such as a request, a record or a folder listing. It ignores their formats, so it
//! cannot overlook a field that names a file.

use space_model::spec::{JobSpec, Source};

const LENGTH: usize = 64;
/// An encoding puts at most this many bytes around a string, and they may look like hex digits too.
const SLACK: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mention {
    pub hash: String,
    /// The file is a folder listing, which names further files.
    pub is_tree: bool,
}

fn is_digit(byte: &&u8) -> bool {
    matches!(**byte, b'0'..=b'9' | b'a'..=b'f')
}

pub fn mentions(bytes: &[u8]) -> impl Iterator<Item = Mention> {
    // Only every 64th byte is tested, since every hash must cover one of those.
    let mut probe = LENGTH - 1;
    let runs = std::iter::from_fn(move || {
        let end = probe + bytes.get(probe..)?.iter().take_while(is_digit).count();
        let start = probe - bytes[..probe].iter().rev().take_while(is_digit).count();
        probe = end + LENGTH;
        Some(start..end)
    });
    runs.filter(|run| (LENGTH..=LENGTH + SLACK).contains(&run.len())).flat_map(|run| {
        let is_tree = bytes[..run.start].ends_with(b"tree:");
        bytes[run]
            .windows(LENGTH)
            .map(move |hash| Mention { hash: String::from_utf8_lossy(hash).into(), is_tree })
    })
}

impl Mention {
    pub fn of(source: &Source) -> Option<Self> {
        source.hash().map(|hash| Self { hash: hash.into(), is_tree: matches!(source, Source::Tree { .. }) })
    }
}

/// The stored files that these job descriptions and their sweep values certainly need.
pub fn stored_inputs<'a>(
    specs: impl Iterator<Item = &'a JobSpec>,
    values: impl IntoIterator<Item = &'a String>,
) -> Vec<Mention> {
    let inputs = specs.flat_map(|spec| spec.alternatives().chain([spec])).flat_map(|spec| &spec.files.inputs);
    // A bare hash among the values may be just a user's text. A hash with a file mode was made for an input.
    let swept = values.into_iter().filter(|value| (LENGTH + 2..=LENGTH + 5).contains(&value.len()));
    let sources =
        inputs.map(|input| &input.source).filter(|source| !source.starts_with("data:")).chain(swept);
    sources.filter_map(|source| Mention::of(&source.parse().ok()?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_found_wherever_it_stands() {
        let hash = "0123456789abcdef".repeat(4);
        for (before, between) in
            (0..130).flat_map(|before| [1, 2, 63, 64, 65].map(|between| (before, between)))
        {
            let text = format!("{}{hash}{}tree:{hash}7", "x".repeat(before), " ".repeat(between));
            let found: Vec<_> = mentions(text.as_bytes()).filter(|mention| mention.hash == hash).collect();
            assert_eq!(
                found.iter().map(|mention| mention.is_tree).collect::<Vec<_>>(),
                [false, true],
                "{text}"
            );
        }
        assert_eq!(mentions(&hash.as_bytes()[1..]).next(), None);
    }
}
