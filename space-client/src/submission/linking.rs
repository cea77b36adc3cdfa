//! Carries out `--link`, which pairs the sources value by value. It refuses sources that do not belong together.

use super::context::{Context, input_name};
use super::options::Sweep;
use super::pairing;
use super::sources::Source;
use super::split::Summary;
use super::splitter::Records;
use crate::Axis;
use crate::error::{ErrorContext, Result};
use space_model::list::ListDecoder;
use space_model::text::{counted, excerpt};
use space_model::{invalid, limits};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

/// Checks that the sources can be paired. The files of a pattern may be reordered to meet their partners.
pub fn check(sources: &mut [Source], is_null: bool, context: &Context) -> Result<()> {
    for position in 1..sources.len() {
        let (earlier, rest) = sources.split_at_mut(position);
        let source = &mut rest[0];
        let same_kind = earlier.iter().find(|other| other.option == source.option);
        let mut splits =
            earlier.iter().filter_map(|other| other.summary.as_ref().zip(source.summary.as_ref()));
        splits.try_for_each(|(one, other)| check_records(one, other))?;
        if source.len() != earlier[0].len() {
            invalid!(
                "--link needs sources of equal length, but {} has {} and {source} has {}",
                earlier[0],
                counted(earlier[0].len(), "value"),
                source.len()
            );
        }
        if let Some(first) = same_kind.filter(|first| first.option == Sweep::EachFile) {
            pairing::pair_files(first, source, context)?;
        } else if let Some(first) = same_kind {
            check_places(first, source, is_null)?;
        }
    }
    for files in sources.iter().filter(|source| source.option == Sweep::EachFile) {
        pairing::check_labels(files, sources)?;
    }
    let is_range = |source: &Source| source.option == Sweep::Range;
    if sources.len() > 1 && sources.iter().all(is_range) && sources[0].len() > limits::LISTED_NUMBERS {
        invalid!(
            "linked ranges have at most {} values; use one range, and compute the other number in the job",
            limits::LISTED_NUMBERS
        );
    }
    Ok(())
}

/// A blank line is no value, so one that is only in one list shifts all later pairs.
fn check_places(one: &Source, other: &Source, is_null: bool) -> Result<()> {
    let mut places = one.places.iter().zip(&other.places);
    let Some((place, other_place)) = places.find(|(place, other)| place != other) else { return Ok(()) };
    invalid!(
        "--link would pair {} of {one} with {} of {other}, as they have blanks in different places; fill those in or remove them, or name the pairs in a --table",
        ListDecoder::place(is_null, *place),
        ListDecoder::place(is_null, *other_place)
    )
}

/// Equal numbers of pieces can hide a missing record, which shifts all later ones.
fn check_records(one: &Summary, other: &Summary) -> Result<()> {
    let (name, other_name) = (input_name(&one.split.path), input_name(&other.split.path));
    let (layout, other_layout) = (one.split.layout, other.split.layout);
    if layout.size == other_layout.size && one.records != other.records {
        let what = |records| match records {
            Records::Lines => "line",
            Records::Fasta => "sequence",
            Records::Fastq => "read",
        };
        invalid!(
            "--link needs files of equal length, but {name} has {} and {other_name} has {}",
            counted(one.records, what(layout.records)),
            counted(other.records, what(other_layout.records))
        );
    }
    let Some((names, other_names)) = one.read_names.as_ref().zip(other.read_names.as_ref()) else {
        return Ok(());
    };
    if layout.size != other_layout.size {
        invalid!(
            "--link would pair {} reads of {name} with {} of {other_name}; give both the same number",
            layout.size,
            other_layout.size
        );
    }
    let lines =
        |path: &Path| File::open(path).map(|file| BufReader::new(file).split(b'\n')).within(path.display());
    let mut mates = Mates::default();
    for (number, (read, other_read)) in (1u64..).zip(lines(names)?.zip(lines(other_names)?)) {
        let (read, other_read) = (read.within(names.display())?, other_read.within(other_names.display())?);
        if !mates.accepts(&read, &other_read) {
            invalid!(
                "read {number} is {} in {name} but {} in {other_name}, so the files are not paired; check that they belong together and have one order. To pair them all the same, use --split-lines with four lines a read",
                excerpt(&String::from_utf8_lossy(&read)),
                excerpt(&String::from_utf8_lossy(&other_read))
            );
        }
    }
    Ok(())
}

/// Compares the names of paired reads. They are equal, or differ in one character that is the same in all pairs, as in
/// `@a/1` and `@a/2`.
#[derive(Default)]
struct Mates {
    /// The first pair's difference, once it is known.
    marks: Option<Option<(u8, u8)>>,
}

impl Mates {
    fn accepts(&mut self, one: &[u8], other: &[u8]) -> bool {
        // Files that were joined from several runs may mark only some of their reads.
        if one.strip_suffix(b"/1").is_some_and(|name| other.strip_suffix(b"/2") == Some(name)) {
            return true;
        }
        let mut differences =
            one.iter().copied().zip(other.iter().copied()).filter(|(one, other)| one != other);
        let marks = differences.next();
        one.len() == other.len() && differences.next().is_none() && *self.marks.get_or_insert(marks) == marks
    }
}

/// Joins axes of equal length into one table.
pub fn join(axes: &[Axis]) -> Axis {
    let names = axes.iter().flat_map(|axis| axis.names.iter().cloned()).collect();
    let cells_of = |row| axes.iter().flat_map(move |axis| axis.listed_row(row));
    Axis::table(names, (0..axes.first().map_or(0, Axis::len)).flat_map(cells_of).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mates_differ_in_the_same_way_throughout() {
        for (pairs, is_paired) in [
            ("a a,b b", true),
            ("a/1 a/2,b b,c/1 c/2", true),
            ("S.1.1 S.1.2,S.2.1 S.2.2", true),
            ("R1_7 R2_7,R1_8 R2_8", true),
            ("S.1 S.2,S.2 S.3", false),
            ("S.1 S.1,S.2 S.3", false),
            ("a/1 b/2", false),
            ("a ab", false),
        ] {
            let mut mates = Mates::default();
            let mut names = pairs.split(',').map(|pair| pair.split_once(' ').unwrap());
            assert_eq!(
                names.all(|(one, other)| mates.accepts(one.as_bytes(), other.as_bytes())),
                is_paired,
                "{pairs}"
            );
        }
    }
}
