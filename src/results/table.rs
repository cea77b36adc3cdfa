//! Prints a table of results as CSV.

use crate::failure::{ErrorContext, Result};
use crate::terminal::{Out, warn};
use space_client::result_table::{Cell, RawOutput, ResultTable};
use space_model::spreadsheet::{as_text, is_formula, quoted};
use space_model::text::counted;
use std::io::Read;

const PIECE: u64 = 64 << 10;

fn field(cell: Cell) -> String {
    match cell {
        Cell::Text(text) => as_text(text),
        Cell::Number(text) => text,
        Cell::Bool(value) => value.to_string(),
        Cell::Empty | Cell::Raw(_) => String::new(),
    }
}

/// A row without its newline.
fn record(cells: impl IntoIterator<Item = Cell>) -> String {
    Vec::from_iter(cells.into_iter().map(field).map(quoted)).join(",")
}

pub fn print_csv(mut table: ResultTable, out: &mut Out) -> Result {
    out.line(record(table.columns().into_iter().map(Cell::Text)))?;
    let (mut binary, mut first_binary) = (0, None);
    for cells in &mut table {
        let cells = cells?;
        let raw = match &cells[..] {
            [Cell::Text(id), .., Cell::Raw(raw)] => Some((id.clone(), raw.clone())),
            _ => None,
        };
        out.text(&record(cells))?;
        if let Some((id, raw)) = raw
            && !print_raw(raw, out)?
        {
            binary += 1;
            first_binary.get_or_insert(id);
        }
        out.text("\n")?;
    }
    out.flush()?;
    if let Some(first) = first_binary {
        warn(format_args!(
            "the output of {}, from {first}, is not UTF-8 text; the table has \\xNN for such bytes, and \\\\ for a backslash",
            counted(binary, "job")
        ));
    }
    if !table.cut_outputs().is_empty() {
        warn(format_args!(
            "output in the table was cut at the taker's limit, as in job {}; raise it with --max-output",
            table.cut_outputs().join(", ")
        ));
    }
    Ok(())
}

/// Prints a cell a piece at a time, since it may not fit into memory. Returns whether it is text. Other output is escaped, so that
/// the table stays UTF-8 and the bytes can be had back.
fn print_raw(raw: RawOutput, out: &mut Out) -> Result<bool> {
    let (mut is_text, mut starts_formula) = (true, None);
    for_each_piece(raw.clone(), |text, invalid| {
        is_text &= invalid.is_empty() && !text.contains('\0');
        if starts_formula.is_none() && !text.trim_start_matches(' ').is_empty() {
            starts_formula = Some(is_formula(&format!("{text}…")));
        }
        Ok(())
    })?;
    out.text(if starts_formula == Some(true) { "\"'" } else { "\"" })?;
    for_each_piece(raw, |text, invalid| {
        let text = text.replace('"', "\"\"");
        out.text(&if is_text { text } else { text.replace('\\', "\\\\").replace('\0', "\\x00") })?;
        invalid.iter().try_for_each(|byte| out.text(&format!("\\x{byte:02x}")))
    })?;
    out.text("\"").map(|()| is_text)
}

/// Calls `each` with a run of text, and the bytes after it that are not UTF-8. No character is split between two calls.
fn for_each_piece(mut bytes: impl Read, mut each: impl FnMut(&str, &[u8]) -> Result) -> Result {
    let mut buffer = Vec::new();
    loop {
        let is_last =
            bytes.by_ref().take(PIECE).read_to_end(&mut buffer).within("the table's temporary file")? == 0;
        // Invalid bytes at the very end may be the start of a character, so they wait for the next piece.
        let waiting =
            buffer.utf8_chunks().last().filter(|_| !is_last).map_or(0, |chunk| chunk.invalid().len());
        let ready = buffer.len() - waiting;
        buffer[..ready].utf8_chunks().try_for_each(|chunk| each(chunk.valid(), chunk.invalid()))?;
        buffer.drain(..ready);
        if is_last {
            return Ok(());
        }
    }
}
