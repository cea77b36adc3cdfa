//! Parses CSV and similar text tables, as people and spreadsheets write them. Cells stay text.
//!
//! The `csv` crate cannot tell the padding around a cell from the spaces inside its quotes, nor
//! report a quote that is never closed, so the cells are cut here.

use crate::Axis;
use space_model::{Invalid, invalid};

const SEPARATORS: [(char, &str); 4] = [(',', "commas"), (';', "semicolons"), ('\t', "tabs"), ('|', "bars")];
/// A title and notes above the header take at most this many rows.
pub const HEADER_ROWS: usize = 30;

/// A row's first line and its cells.
pub type Row = (usize, Vec<String>);

/// The first rows, up to any parse error, for finding the header.
fn first_rows(text: &str, separator: char) -> Vec<Row> {
    let mut rows = Vec::new();
    read_rows(text, separator, HEADER_ROWS, &mut rows).ok();
    rows
}

/// The quoted text that `text` starts with, if any, and what follows it.
fn unquote(text: &str) -> Result<Option<(String, &str)>, Invalid> {
    let (mut cell, mut rest) = (None::<String>, text);
    while let Some(inside) = rest.strip_prefix('"') {
        let Some((quoted, after)) = inside.split_once('"') else {
            invalid!("a quote is never closed; quote the whole cell, and write a quote inside it as \"\"")
        };
        cell.get_or_insert_default().extend([quoted, if after.starts_with('"') { "\"" } else { "" }]);
        rest = after;
    }
    Ok(cell.map(|cell| (cell, rest)))
}

/// Refuses a quoted cell that may have swallowed rows. Tab- and bar-separated files are often written without quoting, so `"5
/// in` and a later `6 in"` may be two cells.
fn check_quotes(rows: &[Row], separator: char) -> Result<(), Invalid> {
    let could_be_rows =
        |cell: &String| cell.contains('\n') && (separator == '\0' || cell.contains(separator));
    match rows.iter().find(|(_, cells)| !",;".contains(separator) && cells.iter().any(could_be_rows)) {
        Some((line, _)) => invalid!(
            "line {line}: a quote opens a cell that takes in the rows below it; if it is part of the value, quote the whole cell and write it as \"\"; if the cell has several lines, name the separator in a first line such as sep=,"
        ),
        None => Ok(()),
    }
}

fn read_rows(text: &str, separator: char, most: usize, rows: &mut Vec<Row>) -> Result<(), Invalid> {
    let (mut cells, mut rest) = (Vec::new(), text);
    let (mut line, mut first_line) = (1, 1);
    let padding = |c: char| c != separator && c != '\n' && c.is_whitespace();
    while rows.len() < most {
        rest = rest.trim_start_matches(padding);
        let is_whole_cell = |(_, after): &(String, &str)| {
            after
                .trim_start_matches(padding)
                .chars()
                .next()
                .is_none_or(|next| next == separator || next == '\n')
        };
        // In `"5" disk` the quotes do not enclose the cell, and so belong to it.
        let quoted =
            unquote(rest).map_err(|error| error.within(format_args!("line {line}")))?.filter(is_whole_cell);
        let (cell, after) = quoted.unwrap_or((String::new(), rest));
        (line, rest) = (line + cell.matches('\n').count(), after);
        let end = rest.find([separator, '\n']).unwrap_or(rest.len());
        cells.push(cell + rest[..end].trim_end_matches(padding));
        let next = rest[end..].chars().next();
        if next != Some(separator) {
            rows.extend(
                Some((first_line, std::mem::take(&mut cells))).filter(|(_, cells)| filled(cells) > 0),
            );
            line += 1;
            first_line = line;
        }
        match next {
            Some(next) => rest = &rest[end + next.len_utf8()..],
            None => break,
        }
    }
    Ok(())
}

fn filled(cells: &[String]) -> usize {
    cells.iter().filter(|cell| !cell.is_empty()).count()
}

fn column_name(cell: &str) -> String {
    cell.trim_start_matches('#').split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Finds the header: the row that names the most placeholders in use. Ties go to the widest row, counting no more cells than
/// the row below has, and then to the first. Returns its position and score.
fn header(rows: &[Row], used: &dyn Fn(&str) -> bool) -> Option<(usize, (usize, usize))> {
    let score = |position: usize| {
        let cells = &rows[position].1;
        let named = cells
            .iter()
            .filter(|cell| cell.contains(char::is_alphabetic) && used(&column_name(cell)))
            .count();
        (named, filled(cells).min(rows.get(position + 1).map_or(usize::MAX, |(_, below)| below.len())))
    };
    (0..rows.len()).rev().map(|position| (position, score(position))).max_by_key(|(_, score)| *score)
}

/// Parses a text table. `used` tells whether the job has a placeholder with a given name.
pub fn read(text: &str, used: &dyn Fn(&str) -> bool, warn: &dyn Fn(String)) -> Result<Axis, Invalid> {
    let mut text = text.replace("\r\n", "\n").replace('\r', "\n");
    let stated = text
        .strip_prefix("sep=")
        .and_then(|rest| rest.chars().next().filter(|c| rest[c.len_utf8()..].starts_with('\n')));
    if let Some(separator) = stated {
        text.replace_range(..4 + separator.len_utf8(), "");
    }
    let candidates = stated.map_or(SEPARATORS.into(), |separator| vec![(separator, "")]);
    let mut readings: Vec<_> = candidates
        .iter()
        .filter_map(|(separator, word)| {
            Some((header(&first_rows(&text, *separator), used)?, *separator, word))
        })
        .collect();
    readings.sort_by_key(|((_, score), ..)| std::cmp::Reverse(*score));
    let (position, separator) = match readings[..] {
        [((_, best), _, one), ((_, second), _, other), ..] if best == second && best.1 > 1 => {
            invalid!(
                "both {one} and {other} could separate the columns; say which in a first line such as sep=;"
            )
        }
        // One column has no separator, so that "1,5" stays one value.
        [((position, (_, 1)), separator, _), ..] if first_rows(&text, separator)[position].1.len() == 1 => {
            (position, '\0')
        }
        [((position, _), separator, _), ..] => (position, separator),
        [] => (0, ','),
    };
    let mut rows = Vec::new();
    read_rows(&text, separator, usize::MAX, &mut rows)?;
    if stated.is_none() {
        check_quotes(&rows, separator)?;
    }
    below_header(rows, position, used, warn)
}

/// How many of the placeholders in use the header of these rows names.
pub fn named_columns(rows: &[Row], used: &dyn Fn(&str) -> bool) -> usize {
    header(&rows[..rows.len().min(HEADER_ROWS)], used).map_or(0, |(_, (named, _))| named)
}

/// Builds the table from rows that are already split into cells.
pub fn of_rows(rows: Vec<Row>, used: &dyn Fn(&str) -> bool, warn: &dyn Fn(String)) -> Result<Axis, Invalid> {
    let position = header(&rows[..rows.len().min(HEADER_ROWS)], used).map_or(0, |(position, _)| position);
    below_header(rows, position, used, warn)
}

/// Refuses rows above the header that look like a part of the table, since their jobs would be lost.
fn check_title(rows: &[Row], position: usize) -> Result<(), Invalid> {
    let Some((header_line, header)) = rows.get(position) else { return Ok(()) };
    let is_set_off = position > 0 && rows[position - 1].0 + 1 < *header_line;
    let is_title = |cells: &[String]| {
        // `#sample,type` and pandas' `,type` are headers.
        let is_alike = filled(&cells[1..]) + 1 == filled(header) && filled(header) > 1;
        let is_marked = cells[0].is_empty() || cells[0].starts_with('#') && !cells[0].contains(' ');
        !(is_alike && is_marked)
            && (filled(cells) < filled(header) || cells[0].starts_with('#') || is_set_off && position == 1)
    };
    match rows[..position].iter().find(|(_, cells)| !is_title(cells)) {
        Some((line, cells)) => invalid!(
            "line {header_line} names a placeholder, but line {line} looks like the header, with {}; use those names, or delete the lines above the header",
            super::braces::listed(cells)
        ),
        None => Ok(()),
    }
}

fn below_header(
    rows: Vec<Row>,
    position: usize,
    used: &dyn Fn(&str) -> bool,
    warn: &dyn Fn(String),
) -> Result<Axis, Invalid> {
    check_title(&rows, position)?;
    let mut rows = rows.into_iter().skip(position);
    let Some((header_line, header)) = rows.next() else {
        invalid!("the table is empty; its first row must name the columns")
    };
    let names: Vec<String> = header.iter().map(|cell| column_name(cell)).collect();
    let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if width == 0 {
        invalid!("line {header_line} names no column; the table's first row must name them");
    }
    if !names.iter().any(|name| !name.is_empty() && used(name)) {
        warn(format!("line {header_line} is taken as the header, and only the rows below it make jobs"));
    }
    let mut values = Vec::new();
    for (line, cells) in rows {
        if cells == header && width == 1 {
            invalid!("line {line} repeats the header; delete it, or if it is a value, rename the column");
        } else if cells == header {
            warn(format!("line {line} repeats the header, and makes no job"));
            continue;
        } else if cells.len() < width || filled(&cells[width..]) > 0 {
            invalid!(
                "line {line} has {} cells, but the header in line {header_line} has {width}; quote a cell that holds the separator, and remove notes and totals",
                cells.len()
            );
        }
        values
            .extend(cells.into_iter().zip(&names).filter(|(_, name)| !name.is_empty()).map(|(cell, _)| cell));
    }
    Ok(Axis::table(names.into_iter().filter(|name| !name.is_empty()).collect(), values))
}

#[cfg(test)]
mod tests {
    use super::*;
    use space_model::spec::Values;

    fn cells(text: &str) -> Result<Vec<String>, Invalid> {
        let axis =
            read(text, &|name| ["id", "dose"].contains(&name.to_lowercase().as_str()) || name == "3", &drop)?;
        let Values::List(cells) = axis.values else { unreachable!() };
        Ok(axis.names.iter().map(|name| name.to_lowercase()).chain(cells).collect())
    }

    #[test]
    fn every_way_of_saving_gives_the_same_cells() {
        let saved = [
            "id,dose\n007,\"1,50\"\n\" a \"\"b\"\"\",\n",
            "id;dose\r\n007;1,50\r\n;\r\n\" a \"\"b\"\"\";",
            "Doses, March\n\n ID \t Dose\t\n007\t1,50\t\n\" a \"\"b\"\"\"\t\t\n",
            "sep=;\nScreen 4;\n\"id\";\"dose\"\r007 ; \"1,50\"\r\" a \"\"b\"\"\";\"\"\r\r",
            ",id,dose\n0,007,\"1,50\"\n1,\" a \"\"b\"\"\",\n",
        ];
        for text in saved {
            assert_eq!(cells(text).unwrap(), ["id", "dose", "007", "1,50", " a \"b\"", ""], "{text:?}");
        }
        assert_eq!(cells("a,b\nx,7\ny,3\na,b\n").unwrap(), ["a", "b", "x", "7", "y", "3"]);
        assert_eq!(cells("Doses\n\ndose\n1,5\n2;5\n").unwrap(), ["dose", "1,5", "2;5"]);
        assert_eq!(cells("id\tx\n\"5\" disk\t6 in\"\n").unwrap(), ["id", "x", "\"5\" disk", "6 in\""]);
        assert_eq!(cells("sep=\t\nid\tx\n1\t\"a\n\tb\"\n").unwrap(), ["id", "x", "1", "a\n\tb"]);
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_its_cause() {
        let cases = [
            ("id,dose\n1,2\n3,4,5\n", "line 3 has 3 cells"),
            ("id,dose\n\"1\n2\",3\n4\n", "line 4 has 1"),
            ("id,dose\n1,\"2\n", "line 2"),
            ("a,b;c\n1,2;3\n", "sep="),
            ("sample,type\ns1,control\ns2,dose\ns3,x\n", "line 1 looks like the header"),
            ("id\tsize\na\t\"5 in\nb\t3\nc\t6 in\"\n", "line 2: a quote opens"),
            ("id\n\"5 in\n6 in\"\n", "line 2: a quote opens"),
            ("\n", "empty"),
            ("#\n", "line 1 names no column"),
        ];
        for (text, cause) in cases {
            assert!(cells(text).unwrap_err().0.contains(cause), "{text:?}: {:?}", cells(text));
        }
    }
}
