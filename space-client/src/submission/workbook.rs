//! Reads a sheet of a workbook as a table, with each value as the sheet shows it.

use super::table::{self, Row};
use crate::Axis;
use calamine::{Data, Reader, SheetType, SheetVisible, Sheets, Xlsx};
use space_model::{Invalid, invalid, text::excerpt};
use ssfmt::{DateSystem, FormatOptions};
use std::collections::BTreeMap;
use std::io::Cursor;

/// The maximum size of the rectangle that holds a sheet's values. A small file can describe billions of cells.
const MOST_CELLS: usize = 50_000_000;
/// The serial number of 1 January 10000.
const END_OF_DATES: f64 = 2_958_466.0;

/// The cells that are not empty, by row and column. One that cannot be shown holds the reason.
type Cells = BTreeMap<(u32, u32), Result<String, &'static str>>;

fn damaged(error: impl std::fmt::Display) -> Invalid {
    Invalid(format!("it cannot be read as a workbook ({error}); save it as .xlsx or CSV, without a password"))
}

/// A cell's name, such as `B7`.
fn cell_name((row, column): (u32, u32)) -> String {
    let numbers = std::iter::successors(Some(column), |rest| (rest / 26).checked_sub(1));
    let letters: String = numbers.map(|number| char::from(b'A' + (number % 26) as u8)).collect();
    format!("{}{}", String::from_iter(letters.chars().rev()), u64::from(row) + 1)
}

/// A cell's format code. None if the format depends on the locale, except for dates, which get the ISO format.
fn format_code(format: Option<&calamine::NumberFormat>) -> Option<&str> {
    let Some(format) = format else { return Some("General") };
    match (format.format_id, &*format.format_code) {
        (Some(14), _) => Some("yyyy-mm-dd"),
        (Some(22), _) => Some("yyyy-mm-dd hh:mm"),
        (Some(47), _) => Some("mm:ss.0"),
        (Some(5..=8 | 23..=36 | 42 | 44 | 50..=163), "General") => None,
        (_, code) => Some(code),
    }
}

fn number(value: f64, code: Option<&str>, options: &FormatOptions) -> Result<String, &'static str> {
    let unknown = "its number format cannot be applied here";
    let code = code.filter(|_| value.is_finite()).ok_or(unknown)?;
    if code.eq_ignore_ascii_case("general") || code == "@" {
        // A sheet keeps 15 digits, and how many of them it shows depends only on the column's width.
        return Ok(format!("{value:.14e}").parse::<f64>().unwrap_or(value).to_string());
    }
    let format = ssfmt::NumberFormat::parse(code).map_err(|_| unknown)?;
    // A locale such as [$-407] changes the names of months and days. 409 is American English.
    let has_locale = code.contains("[$-") && !code.contains("409]");
    let code = code.to_ascii_lowercase();
    if has_locale && (code.contains("mmm") || code.contains("ddd")) {
        return Err("its date format depends on the reader's language");
    } else if format.is_date_format() && !(0.0..END_OF_DATES).contains(&value) {
        return Err("its date is out of range");
    } else if format.is_date_format() {
        return format.try_format(value, options).map(|shown| shown.trim().into()).map_err(|_| unknown);
    }
    // `ssfmt` truncates instead of rounding for formats such as `#,##0,`, and is exact only up to 15 digits.
    let counts_thousands = code.match_indices("0,").any(|(at, _)| !code[at + 2..].starts_with(['0', '#']));
    if counts_thousands || value.abs() >= 1e15 && !code.contains("e+") {
        return Err(unknown);
    }
    // A sheet rounds the decimal 1.005 up, though the nearest double is just below it.
    let nudged = if value.fract() == 0.0 { value } else { value.abs().next_up().next_up().copysign(value) };
    let shown = format.try_format(nudged, options).map_err(|_| unknown)?;
    let is_zero = !shown.contains(|digit| ('1'..='9').contains(&digit)) && !code.contains([';', '-']);
    Ok(shown.trim().trim_start_matches(|sign| is_zero && sign == '-').into())
}

fn shown(
    value: Data,
    number: impl Fn(f64) -> Result<String, &'static str>,
) -> Option<Result<String, &'static str>> {
    Some(match value {
        Data::Empty => return None,
        Data::String(text) if text.trim().is_empty() => return None,
        // As in a text table, padding is dropped.
        Data::String(text) => Ok(text.trim().into()),
        Data::DateTimeIso(text) => Ok(text),
        Data::Bool(flag) => Ok(if flag { "TRUE" } else { "FALSE" }.into()),
        Data::Int(value) => number(value as f64),
        Data::Float(value) => number(value),
        Data::DateTime(time) => number(time.as_f64()),
        Data::DurationIso(_) => Err("its format cannot be read from this kind of workbook"),
        Data::Error(_) => Err("it holds an error such as #N/A"),
    })
}

fn xlsx_cells(book: &mut Xlsx<Cursor<&[u8]>>, sheet: &str) -> Result<Cells, calamine::XlsxError> {
    let date_system = if book.has_1904_epoch() { DateSystem::Date1904 } else { DateSystem::Date1900 };
    let (options, mut cells) = (FormatOptions { date_system, ..FormatOptions::default() }, Cells::new());
    let (mut reader, mut without_value) = (book.worksheet_cells_reader(sheet)?, Vec::new());
    let mut zeros = Vec::new();
    while let Some((cell, style)) = reader.next_cell_with_style_id()?.filter(|_| cells.len() <= MOST_CELLS) {
        let code = format_code(reader.styles().get(style).and_then(|style| style.number_format.as_ref()));
        let value = Data::from(cell.get_value().clone());
        zeros.extend(matches!(value, Data::Float(0.0) | Data::Int(0)).then_some(cell.get_position()));
        without_value.extend((value == Data::Empty).then_some(cell.get_position()));
        cells.extend(
            shown(value, |value| number(value, code, &options)).map(|text| (cell.get_position(), text)),
        );
    }
    drop(reader);
    // Some libraries write formulas without their results.
    without_value.sort_unstable();
    zeros.sort_unstable();
    let mut reader = book.worksheet_cells_reader(sheet)?;
    let mut formulas = Vec::new();
    while let Some(formula) = reader.next_formula()? {
        formulas.extend((!formula.get_value().is_empty()).then_some(formula.get_position()));
    }
    drop(reader);
    // Other libraries store 0 as the result of every formula.
    let are_zero = formulas.iter().all(|position| zeros.binary_search(position).is_ok());
    formulas.retain(|position| are_zero || without_value.binary_search(position).is_ok());
    cells.extend(formulas.into_iter().map(|position| (position, Err("its formula has not been calculated"))));
    // A cell that is merged downwards shows its value beside each of those rows.
    let last_row = cells.last_key_value().map_or(0, |((row, _), _)| *row);
    for merged in book.merge_cells_by_sheet_name(sheet)? {
        let Some(value) = cells.get(&merged.start).cloned() else { continue };
        let rows = (merged.start.0..=merged.end.0.min(last_row)).take(MOST_CELLS.saturating_sub(cells.len()));
        cells.extend(rows.map(|row| ((row, merged.start.1), value.clone())));
    }
    Ok(cells)
}

fn cells(book: &mut Sheets<Cursor<&[u8]>>, sheet: &str) -> Result<Cells, Invalid> {
    if let Sheets::Xlsx(book) = book {
        return xlsx_cells(book, sheet).map_err(damaged);
    }
    // Without its format, 7 could be shown as 007 or as 700%.
    let number = |_| Err("its number format can be read only from an .xlsx file");
    let range = book.worksheet_range(sheet).map_err(damaged)?;
    let (top, left) = range.start().unwrap_or_default();
    let cell = |(row, column, value): (usize, usize, &Data)| {
        Some(((top + row as u32, left + column as u32), shown(value.clone(), number)?))
    };
    Ok(range.used_cells().filter_map(cell).collect())
}

/// Rows of equal width, in which a cell that cannot be shown is a question mark.
fn rows(cells: &Cells) -> Result<Vec<Row>, Invalid> {
    let columns = || cells.keys().map(|(_, column)| *column as usize);
    let (left, right) = (columns().min().unwrap_or(0), columns().max().unwrap_or(0));
    let (width, mut rows) = (right - left + 1, Vec::<Row>::new());
    for ((row, column), value) in cells {
        let line = *row as usize + 1;
        if (rows.len() + 1).saturating_mul(width) > MOST_CELLS {
            invalid!("it passes the limit of {MOST_CELLS} cells; save it as CSV");
        } else if rows.last().is_none_or(|(last, _)| *last != line) {
            rows.push((line, vec![String::new(); width]));
        }
        if let Some((_, row)) = rows.last_mut() {
            row[*column as usize - left] = value.as_deref().unwrap_or("?").into();
        }
    }
    Ok(rows)
}

/// Without a `wanted` sheet, this reads the only one with values, or the only one that has the columns in use.
pub fn read(
    bytes: &[u8],
    wanted: Option<&str>,
    used: &dyn Fn(&str) -> bool,
    warn: &dyn Fn(String),
) -> Result<Axis, Invalid> {
    let mut book = calamine::open_workbook_auto_from_rs(Cursor::new(bytes)).map_err(damaged)?;
    let all = book.sheets_metadata().to_vec();
    let mut sheets = Vec::new();
    for sheet in all.iter().filter(|sheet| sheet.typ == SheetType::WorkSheet) {
        if wanted.map_or(sheet.visible == SheetVisible::Visible, |wanted| wanted == sheet.name) {
            let cells = cells(&mut book, &sheet.name)?;
            let rows = rows(&cells)?;
            let fault = cells.into_iter().find_map(|(position, value)| Some((position, value.err()?)));
            sheets.extend(
                (!rows.is_empty()).then(|| (table::named_columns(&rows, used), &sheet.name, rows, fault)),
            );
        }
    }
    let most = sheets.iter().map(|(named, ..)| *named).max();
    sheets.retain(|(named, ..)| Some(*named) == most);
    let quoted = |name: &str| format!("{:?}", excerpt(name));
    if let [(_, one, ..), (_, other, ..), ..] = sheets[..] {
        invalid!(
            "both {} and {} could be the sheet; name one, as in --table FILE:{one}",
            quoted(one),
            quoted(other)
        );
    }
    let Some((_, name, rows, fault)) = sheets.pop() else {
        let names: Vec<_> = all.iter().map(|sheet| quoted(&sheet.name)).collect();
        let wanted = wanted.map(|name| format!(" named {}", quoted(name))).unwrap_or_default();
        invalid!("no sheet{wanted} has values; its sheets are {}", names.join(", "));
    };
    if let Some((position, reason)) = fault {
        invalid!(
            "sheet {}, cell {}: {reason}; change the cell, or save the sheet as CSV",
            quoted(name),
            cell_name(position)
        );
    }
    table::of_rows(rows, used, warn).map_err(|error| error.within(format_args!("sheet {}", quoted(name))))
}
