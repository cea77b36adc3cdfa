//! Checks by their names that linked files belong together. Equal lengths prove nothing: one sample may lack its first file
//! and another its second, and `find` lists files in any order.

use super::context::Context;
use super::sources::{FileValue, Source, Values};
use crate::Axis;
use crate::error::Result;
use regex::Regex;
use space_model::invalid;
use space_model::text::{excerpt, is_pattern};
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

fn paths(source: &Source) -> Vec<String> {
    source.files().iter().map(|file| file.path.to_string_lossy().into()).collect()
}

/// Each text without the start and the end that all have. That finds a sample's name where it is no word, as in `aR1.fq`.
fn middle_keys(texts: &[String]) -> Vec<Key> {
    let Some(first) = texts.first() else { return Vec::new() };
    let mut start = first.as_str();
    for text in texts {
        while !text.starts_with(start) {
            start = &start[..start.floor_char_boundary(start.len() - 1)];
        }
    }
    let rests = || texts.iter().map(|text| &text[start.len()..]);
    let mut end = &first[start.len()..];
    for rest in rests() {
        while !rest.ends_with(end) {
            end = &end[end.ceil_char_boundary(1)..];
        }
    }
    rests().map(|rest| vec![rest[..rest.len() - end.len()].into()]).collect()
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
    let by_middles = (first.len() > 1).then(|| (middle_keys(&paths(first)), middle_keys(&paths(second))));
    if by_wildcards.is_none() && by_words.is_none() {
        return Ok(());
    }
    for (keys, others) in by_wildcards.into_iter().chain(by_words).chain(by_middles) {
        let Some(row) = keys.iter().zip(&others).position(|(key, other)| key != other) else { return Ok(()) };
        let known: HashSet<&Key> = others.iter().collect();
        // Unrelated lists, such as `a`, `ab` and `x`, `xy`, can both have a name of which nothing is left.
        if keys.iter().any(|key| *key != [""] && known.contains(key)) {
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
    let (one, two) = (&first.files()[0].path, &second.files()[0].path);
    if is_pattern(&first.text)
        && is_pattern(&second.text)
        && (one.parent(), one.extension()) == (two.parent(), two.extension())
    {
        invalid!(
            "--link would pair {file} with {other}, but no names of these files of one kind match; see that each file has its partner, or name the pairs in a --table"
        );
    }
    context.warn(format_args!(
        "the names of the linked files do not match, so only their order pairs them, as {file} with {other}; check that with --dry-run"
    ));
    Ok(())
}

/// For each path, the longest of the values that it has as whole words. None if a path has no value.
fn values_in(paths: &[String], values: &[String]) -> Option<Vec<Key>> {
    let known: HashSet<&str> = values.iter().map(String::as_str).collect();
    let found_in = |path: &String| {
        let gaps = || path.match_indices(|c: char| !c.is_alphanumeric());
        let starts = [0].into_iter().chain(gaps().map(|(at, gap)| at + gap.len()));
        let ends: Vec<usize> = gaps().map(|(at, _)| at).chain([path.len()]).collect();
        let parts = starts.flat_map(|start| ends.iter().filter_map(move |end| path.get(start..*end)));
        let found: Key = parts.filter_map(|part| known.get(part)).map(|value| (*value).into()).collect();
        Some(found).filter(|found| !found.is_empty())
    };
    let mut keys: Vec<Key> = paths.iter().map(found_in).collect::<Option<_>>()?;
    // A value that all paths have, as the 1 in `2_1.fq`, names only the path that has no other.
    let mut shared = keys.first()?.clone();
    shared.retain(|value| keys.iter().all(|key| key.contains(value)));
    for key in &mut keys {
        key.sort_by_key(|value| (!shared.contains(value), value.len()));
        key.drain(..key.len() - 1);
    }
    Some(keys)
}

/// For each path, the position of the value that it is named after. None unless each has a value of its own.
fn namesakes(paths: &[String], values: &[String]) -> Option<Vec<usize>> {
    let as_keys = || Vec::from_iter(values.iter().map(|value| vec![value.clone()]));
    values_in(paths, values).and_then(|keys| partners(&keys, &as_keys())).or_else(|| {
        let order = partners(&middle_keys(paths), &middle_keys(values))?;
        paths.iter().zip(&order).all(|(path, position)| path.contains(&values[*position])).then_some(order)
    })
}

fn columns(axis: &Axis) -> Vec<Vec<String>> {
    let mut columns = vec![Vec::new(); axis.names.len()];
    for row in 0..axis.len() {
        columns.iter_mut().zip(axis.listed_row(row)).for_each(|(column, cell)| column.push(cell));
    }
    columns
}

/// Refuses values that the files are named after, but in another order: a pattern sorts `s10.fq` before `s2.fq`. If some values
/// do name the files in order, the others are meant as they are, such as each sample's control.
pub fn check_labels(files: &Source, sources: &[Source]) -> Result<()> {
    let (paths, mut wrong) = (paths(files), None);
    for source in sources {
        let Values::Plain(axis) = &source.values else { continue };
        for values in columns(axis) {
            let Some(order) = namesakes(&paths, &values) else { continue };
            let Some(row) = (0..order.len()).find(|row| order[*row] != *row) else { return Ok(()) };
            wrong.get_or_insert((source, row, values[row].clone(), values[order[row]].clone()));
        }
    }
    let Some((source, row, value, own)) = wrong else { return Ok(()) };
    invalid!(
        "--link would pair {} with the value {} of {source}, but its name has {}; give the values in the files' order, or name the pairs in a --table",
        paths[row],
        excerpt(&value),
        excerpt(&own)
    )
}
