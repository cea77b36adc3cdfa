//! Checks by their names that linked files belong together. Equal lengths prove nothing: one sample may lack its first file
//! and another its second, and `find` lists files in any order.

use super::context::Context;
use super::patterns::is_pattern;
use super::sources::{FileValue, Source, Values};
use crate::error::Result;
use regex::Regex;
use space_model::invalid;
use std::collections::{HashMap, HashSet};

/// The parts of a file's path that tell it from the other files of its source, such as the name of a sample.
type Key = Vec<String>;

/// What the wildcards have matched in each path, or None if the source is not a pattern.
fn wildcard_keys(source: &Source) -> Option<Vec<Key>> {
    let parts = source.text.split('/').filter(|part| !matches!(*part, "" | "."));
    let pattern = Some(parts.collect::<Vec<_>>().join("/")).filter(|pattern| is_pattern(pattern))?;
    let tokens = Regex::new(r"(?s)\*\*/?|\*|\?|\[[!^]?.[^\]]*\]|.").ok()?;
    let translated = tokens.find_iter(&pattern).map(|token| match token.as_str() {
        "**/" => "((?:.*/)?)".into(),
        "**" => "(.*)".into(),
        "*" => "([^/]*)".into(),
        one if is_pattern(one) => "(.)".into(),
        plain => regex::escape(plain),
    });
    let expression = Regex::new(&format!("(?s)^/?{}$", translated.collect::<String>())).ok()?;
    let key = |file: &FileValue| {
        let found = expression.captures(file.path.to_str()?)?;
        Some(found.iter().skip(1).flatten().map(|part| part.as_str().to_owned()).collect())
    };
    source.files().iter().map(key).collect()
}

/// The words of each path, without those that all paths of the source have.
fn word_keys(source: &Source) -> Vec<Key> {
    let words = |file: &FileValue| -> Key {
        let path = file.path.to_string_lossy();
        path.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(String::from).collect()
    };
    // A word can be both in the shared part and in a sample's name, as in `run1/1_1.fq`. So each is taken out only once, and
    // from the end, where the marks of mates are.
    let take =
        |key: &mut Key, word: &String| key.iter().rposition(|own| own == word).map(|at| key.remove(at));
    let mut keys: Vec<Key> = source.files().iter().map(words).collect();
    for word in keys.first().cloned().unwrap_or_default() {
        if keys.iter().all(|key| key.contains(&word)) {
            keys.iter_mut().for_each(|key| _ = take(key, &word));
        }
    }
    keys
}

/// For each of `keys`, the position of the one equal key in `others`. None unless all have a partner of their own.
fn partners(keys: &[Key], others: &[Key]) -> Option<Vec<usize>> {
    let mut positions: HashMap<&Key, usize> = others.iter().zip(0..).collect();
    keys.iter().map(|key| positions.remove(key)).collect()
}

/// Refuses the pairs if the names show that some are wrong. Two patterns can sort the same samples differently, as `*.fa` and
/// `*_mate.fa` do with `a` and `a1`, so the second's files are put into the first's order.
pub fn pair_files(first: &Source, second: &mut Source, context: &Context) -> Result<()> {
    let by_wildcards = wildcard_keys(first).zip(wildcard_keys(second));
    if let Some(order) = by_wildcards.as_ref().and_then(|(keys, others)| partners(keys, others))
        && let Values::Files(files) = &mut second.values
    {
        let mut unordered: Vec<_> = files.drain(..).map(Some).collect();
        files.extend(order.into_iter().filter_map(|position| unordered[position].take()));
        return Ok(());
    }
    let pair = |row: usize| (first.files()[row].path.display(), second.files()[row].path.display());
    // A single file has no words of its own.
    let by_words = (first.len() > 1).then(|| (word_keys(first), word_keys(second)));
    if by_wildcards.is_none() && by_words.is_none() {
        return Ok(());
    }
    for (keys, others) in by_wildcards.into_iter().chain(by_words) {
        let Some(row) = keys.iter().zip(&others).position(|(key, other)| key != other) else { return Ok(()) };
        let known: HashSet<&Key> = others.iter().collect();
        if keys.iter().any(|key| known.contains(key)) {
            let (file, other) = pair(row);
            let fix = match partners(&keys, &others) {
                Some(_) => "sort both lists alike",
                None => "see that each file has its partner",
            };
            invalid!(
                "--link would pair {file} with {other}, and the other names show that these do not belong together; {fix}, or name the pairs in a --table"
            );
        }
    }
    let (file, other) = pair(0);
    context.warn(format_args!(
        "the names of the linked files do not match, so only their order pairs them, as {file} with {other}; check that with --dry-run"
    ));
    Ok(())
}
