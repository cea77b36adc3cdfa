//! Lays out the tables of `squeue` and `sinfo`, and those of `sacct` and `sacctmgr`.

use crate::failure::{Result, usage};
use crate::slurm::options::Options;
use crate::terminal::{Out, printable};

/// A wider column could only waste memory.
const WIDEST: usize = 10_000;

/// A field of `squeue` or `sinfo`: its letter for `--format`, its names for `--Format`, its heading, and its value.
pub struct Field<T>(pub Option<char>, pub &'static str, pub &'static str, pub fn(&T) -> String);

struct Column<T: 'static> {
    field: &'static Field<T>,
    width: usize,
    is_right: bool,
    after: String,
}

pub struct Format<T: 'static> {
    start: String,
    columns: Vec<Column<T>>,
}

fn pad(text: &str, width: usize, is_right: bool) -> String {
    match width {
        0 => text.into(),
        _ if is_right => format!("{text:>width$.width$}"),
        _ => format!("{text:width$.width$}"),
    }
}

/// Reads `.12` at the start of a text. Returns whether to align on the right, the width, and the rest.
fn size(text: &str) -> (bool, Option<usize>, &str) {
    let digits = text.strip_prefix('.').unwrap_or(text);
    let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
    (
        digits.len() < text.len(),
        digits[..digits.len() - rest.len()].parse().ok().map(|width: usize| width.min(WIDEST)),
        rest,
    )
}

pub fn by_letter<T>(fields: &'static [Field<T>], letter: Option<char>) -> Result<&'static Field<T>> {
    match fields.iter().find(|field| field.0 == letter && letter.is_some()) {
        Some(field) => Ok(field),
        None => {
            usage!("the field %{} is not supported by Jobspace", letter.map(String::from).unwrap_or_default())
        }
    }
}

impl<T> Format<T> {
    /// Reads `%.18i %j`.
    fn with_letters(text: &str, fields: &'static [Field<T>]) -> Result<Self> {
        let mut parts = text.split('%');
        let start = parts.next().unwrap_or_default().into();
        let column = |part| {
            let (is_right, width, rest) = size(part);
            let mut rest = rest.chars();
            Ok(Column {
                field: by_letter(fields, rest.next())?,
                width: width.unwrap_or(0),
                is_right,
                after: rest.collect(),
            })
        };
        Ok(Self { start, columns: parts.map(column).collect::<Result<_>>()? })
    }

    /// Reads `jobid:.18,name`.
    fn with_names(text: &str, fields: &'static [Field<T>]) -> Result<Self> {
        let column = |part: &str| {
            let (name, rest) = part.split_once(':').unwrap_or((part, "20"));
            let (is_right, width, after) = size(rest);
            match fields.iter().find(|field| field.1.split(' ').any(|known| known.eq_ignore_ascii_case(name)))
            {
                Some(field) => Ok(Column { field, width: width.unwrap_or(0), is_right, after: after.into() }),
                None => usage!("the field {name} is not supported by Jobspace"),
            }
        };
        Ok(Self {
            start: String::new(),
            columns: text.split(',').filter(|part| !part.is_empty()).map(column).collect::<Result<_>>()?,
        })
    }

    pub fn read(options: &Options, usual: &str, fields: &'static [Field<T>]) -> Result<Self> {
        match options.last_of(&["format", "Format"]) {
            Some(("Format", names)) => Self::with_names(names, fields),
            given => Self::with_letters(given.map_or(usual, |(_, letters)| letters), fields),
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = &'static Field<T>> {
        self.columns.iter().map(|column| column.field)
    }

    fn line(&self, text: impl Fn(&Field<T>) -> String) -> String {
        let cell = |column: &Column<T>| {
            pad(&printable(&text(column.field)), column.width, column.is_right) + &column.after
        };
        self.start.clone() + &self.columns.iter().map(cell).collect::<String>()
    }

    pub fn print(&self, options: &Options, rows: &[T], out: &mut Out) -> Result {
        if !options.has("noheader") {
            if options.has("long") {
                out.line(jiff::Zoned::now().strftime("%a %b %d %H:%M:%S %Y"))?;
            }
            out.line(self.line(|field| field.2.into()))?;
        }
        rows.iter().try_for_each(|row| out.line(self.line(|field| field.3(row))))
    }
}

/// Sorts by a list of letters such as `t,-i`. Values that start with numbers are compared by those.
pub fn sort<T>(rows: &mut [T], order: &str, fields: &'static [Field<T>]) -> Result {
    for key in order.rsplit(',').filter(|key| !key.is_empty()) {
        let field = by_letter(fields, key.trim_start_matches(['+', '-', '#']).chars().next())?;
        let key_of = |row: &T| {
            let text = field.3(row);
            let numbers: Vec<u64> = text.split(['_', ':', '-']).map_while(|part| part.parse().ok()).collect();
            (if text.contains(':') { numbers.len() } else { 0 }, numbers, text)
        };
        match key.starts_with('-') {
            true => rows.sort_by_cached_key(|row| std::cmp::Reverse(key_of(row))),
            false => rows.sort_by_cached_key(key_of),
        }
    }
    Ok(())
}

/// A field of `sacct` or `sacctmgr`: its heading, its width, which is negative to align on the left, and its value.
pub struct AccountingField<T>(pub &'static str, pub isize, pub fn(&T) -> String);

/// `format` has items such as `state%20`. A name may be abbreviated.
pub fn print_accounts<T>(
    options: &Options,
    format: &[&str],
    fields: &[AccountingField<T>],
    rows: &[T],
    out: &mut Out,
) -> Result {
    let mut columns = Vec::new();
    for item in format {
        let (name, width) =
            item.split_once('%').map_or((*item, None), |(name, width)| (name, width.parse::<isize>().ok()));
        let exact = fields.iter().find(|field| field.0.eq_ignore_ascii_case(name));
        let abbreviated =
            || fields.iter().find(|field| field.0.to_lowercase().starts_with(&name.to_lowercase()));
        let Some(field) = exact.or_else(abbreviated) else {
            usage!("the field {name} is not supported by Jobspace")
        };
        columns.push((field, width.unwrap_or(field.1)));
    }
    let (style, delimiter) = (
        options.last_of(&["parsable", "parsable2"]).map(|(name, _)| name),
        options.get("delimiter").unwrap_or("|"),
    );
    let line = |text: &dyn Fn(&AccountingField<T>, usize) -> String, marks_cuts: bool| {
        let cells = columns.iter().map(|(field, width)| {
            let (is_right, width) = (*width > 0, width.unsigned_abs().min(WIDEST));
            match printable(&text(field, width)).into_owned() {
                text if style.is_some() => text,
                text if marks_cuts && width > 0 && text.chars().count() > width => {
                    text.chars().take(width - 1).collect::<String>() + "+"
                }
                text => pad(&text, width, is_right),
            }
        });
        let separator = if style.is_some() { delimiter } else { " " };
        cells.collect::<Vec<_>>().join(separator) + if style == Some("parsable2") { "" } else { separator }
    };
    if !options.has("noheader") {
        out.line(line(&|field, _| field.0.into(), false))?;
        style.is_none().then(|| out.line(line(&|_, width| "-".repeat(width), false))).transpose()?;
    }
    rows.iter().try_for_each(|row| out.line(line(&|field, _| field.2(row), true)))
}
