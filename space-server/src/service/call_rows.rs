//! Expands a request for many calls into the arguments of each: its rows or table, times its sweeps.

use serde_json::Value;
use space_model::service::{Arguments, Field, FileArgument, Service, Type};
use space_model::spec::Range;
use space_model::text::excerpt;
use space_model::wire::Calls;
use space_model::{Invalid, invalid, limits};

/// How many lines may stand above a table's header.
const TITLE_LINES: usize = 20;

pub fn too_many() -> Invalid {
    Invalid(format!(
        "one request makes at most {} calls, with {} bytes of arguments; use `space call`, which has no such limit",
        limits::PORTAL_JOBS,
        limits::BODY_BYTES
    ))
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = csv::StringRecord> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    // Text is valid UTF-8 and rows may differ in length, so nothing can fail.
    reader.into_records().flatten().filter(|record| record.iter().any(|cell| !cell.trim().is_empty()))
}

/// The header is the row that names the most arguments, with the separator that makes it so.
fn read_table(service: &Service, text: &str) -> Result<Vec<Arguments>, Invalid> {
    let text = &if text.contains('\n') { text.into() } else { text.replace('\r', "\n") };
    let field = |cell: &str| service.inputs.iter().find(|field| field.name.eq_ignore_ascii_case(cell.trim()));
    let rows = b",;\t|".iter().flat_map(|separator| {
        let rows = records(text, *separator).take(TITLE_LINES).enumerate();
        rows.map(|(place, row)| (row.iter().filter_map(field).count(), place, *separator))
    });
    let best = rows
        .filter(|(named, ..)| *named > 0)
        .min_by_key(|(named, place, _)| (std::cmp::Reverse(*named), *place));
    let Some((_, place, separator)) = best else {
        let names: Vec<_> = service.inputs.iter().map(|field| &*field.name).collect();
        invalid!("the table has no header that names an argument; the service has {}", names.join(", "));
    };
    let mut rows = records(text, separator);
    if rows.by_ref().take(place).filter(|row| row.iter().any(|cell| field(cell).is_some())).count() > 0 {
        invalid!("the table has two headers; keep one, with all rows below it");
    }
    let mut header: Vec<Option<&Field>> = Vec::new();
    for cell in &rows.next().unwrap_or_default() {
        let known =
            field(cell).map(Ok).or_else(|| (!cell.trim().is_empty()).then(|| service.input(cell.trim())));
        let known = known.transpose().map_err(|error| error.within("the table's header"))?;
        if let Some(twice) = known.filter(|_| header.contains(&known)) {
            invalid!("the table has two columns named {}; remove one", twice.name);
        }
        header.push(known);
    }
    let read = |row: csv::StringRecord| {
        let is_stray = |(column, cell): &(usize, &str)| {
            !cell.trim().is_empty() && header.get(*column).is_none_or(Option::is_none)
        };
        let rest = row.position().and_then(|position| text.get(position.byte() as usize..)).unwrap_or(text);
        let line = row.position().map_or(0, |position| position.line());
        if let Some((_, cell)) = row.iter().enumerate().find(is_stray) {
            invalid!("the table, line {line}: the cell {:?} has no name in the header", excerpt(cell));
        } else if row
            .iter()
            .any(|cell| cell.contains('\n') && !rest.contains(&format!("\"{}\"", cell.replace('"', "\"\""))))
        {
            invalid!("the table, line {line}: a quote is not closed at the end of its cell");
        } else if header.len() > 1 && row.iter().map(field).eq(header.iter().copied()) {
            invalid!("the table, line {line}: the header comes again; remove that line");
        }
        let cells = header
            .iter()
            .enumerate()
            .filter_map(|(column, field)| Some(((*field)?, row.get(column).unwrap_or_default())));
        Ok(cells.map(|(field, cell)| (field.name.clone(), cell.into())).collect())
    };
    rows.take(limits::PORTAL_JOBS + 1).map(read).collect()
}

/// Reads the values that are texts.
fn typed(service: &Service, arguments: &mut Arguments) -> Result<(), Invalid> {
    for (name, value) in arguments {
        if let Some(text) = value.as_str() {
            *value = service
                .input(name)?
                .read(text)
                .map_err(|error| error.within(format_args!("the argument {name}")))?;
        }
    }
    Ok(())
}

fn swept_values(field: &Field, values: Value, is_text: bool) -> Result<Vec<Value>, Invalid> {
    let Value::Array(values) = values else { invalid!("its sweep must be a list of values") };
    let (mut all, is_number) = (Vec::new(), matches!(field.kind, Type::Int | Type::Float) && !field.list);
    for value in values {
        match value.as_str().filter(|_| is_text) {
            Some(text) if let Some(range) = text.parse::<Range>().ok().filter(|_| is_number) => {
                let count = range.count().min(limits::PORTAL_JOBS as u64 + 1);
                all.extend((0..count).map(|position| Value::from(range.nth(position) as i64)));
            }
            Some(text) => all.push(field.read(text)?),
            None => all.push(value),
        }
        if all.len() > limits::PORTAL_JOBS {
            return Err(too_many());
        }
    }
    Ok(all)
}

fn size(rows: &[Arguments]) -> usize {
    serde_json::to_vec(rows).map_or(usize::MAX, |json| json.len())
}

pub fn expand(service: &Service, calls: Calls) -> Result<Vec<Arguments>, Invalid> {
    let Calls { mut arguments, sweep, rows, table, files, text, .. } = calls;
    let mut rows = match (rows, &table) {
        (Some(_), Some(_)) => invalid!("give either rows or a table"),
        (None, Some(table)) => read_table(service, table)?,
        (rows, None) => rows.unwrap_or_else(|| vec![Arguments::new()]),
    };
    let mut room = limits::BODY_BYTES;
    for (row, number) in rows.iter_mut().zip(1..).filter(|_| text || table.is_some()) {
        typed(service, row).map_err(|error| error.within(format_args!("row {number}")))?;
        room = room.checked_sub(size(std::slice::from_ref(row))).ok_or_else(too_many)?;
        for (_, file) in service.files(row) {
            let name =
                file.as_str().and_then(|path| path.trim().rsplit(['/', '\\']).next()).unwrap_or_default();
            if let Some(source) =
                files.get(name).filter(|_| !file.as_str().is_some_and(|text| text.starts_with("job:")))
            {
                room = room.checked_sub(source.len()).ok_or_else(too_many)?;
                *file = FileArgument { name: name.into(), source: source.clone() }.into();
            }
        }
    }
    if text {
        typed(service, &mut arguments)?;
    }
    let mut axes = vec![rows];
    for (name, values) in sweep {
        if axes[0].iter().any(|row| row.contains_key(&name)) {
            invalid!("the argument {} has both a sweep and a column; leave one out", excerpt(&name));
        }
        let values = swept_values(service.input(&name)?, values, text)
            .map_err(|error| error.within(format_args!("the argument {name}")))?;
        axes.push(values.into_iter().map(|value| Arguments::from_iter([(name.clone(), value)])).collect());
    }
    let mut all = vec![arguments];
    for axis in axes {
        let bytes =
            size(&all).saturating_mul(axis.len()).saturating_add(size(&axis).saturating_mul(all.len()));
        if all.len() * axis.len() > limits::PORTAL_JOBS || bytes > limits::BODY_BYTES {
            return Err(too_many());
        }
        let joined = |start: &Arguments| {
            Vec::from_iter(axis.iter().map(|more| start.clone().into_iter().chain(more.clone()).collect()))
        };
        all = all.iter().flat_map(joined).collect();
    }
    if all.is_empty() {
        invalid!("there is no row, or a sweep has no values, so there is no call to make");
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn calls(request: Value) -> Result<Value, String> {
        let inputs = json!([{ "name": "width", "type": "float" }, { "name": "label" }, { "name": "n", "type": "int", "default": 7 }]);
        let service = serde_json::from_value(json!({ "inputs": inputs })).unwrap();
        expand(&service, serde_json::from_value(request).unwrap())
            .map(|rows| json!(rows))
            .map_err(|error| error.0)
    }

    #[test]
    fn a_table_gives_the_same_rows_however_it_was_saved() {
        let clean =
            json!([{ "width": 1.5, "label": "a, b", "n": 7 }, { "width": 2.0, "label": "n", "n": 3 }]);
        for table in [
            "width,label,n\n1.5,\"a, b\",\n2,n,3",
            "\u{feff}Width;Label;N\r\n1.5;a, b\r\n;;\r\n\r\n2;n;3;\r\n",
            "My widths\n\n label \twidth\tn\t\na, b\t1.5\nn\t 2\t3",
            "width|label|n\r1.5|a, b|\r2|n|3",
        ] {
            assert_eq!(calls(json!({ "table": table })), Ok(clean.clone()), "{table}");
        }
        for (table, words) in [
            ("1,2\n3,4", "no header"),
            ("width,lable\n1,a", "no argument \"lable\""),
            ("width\n1,5", "line 2: the cell \"5\""),
            ("width,width\n1,2", "two columns"),
            ("label\n\"a\nb\nc", "not closed"),
            ("label,n\n\"a,1\nb,2\n5\" disk,3", "not closed"),
            ("width\n1\nwidth,n\n2,3", "two headers"),
            ("label,n\na,1\nlabel,n", "comes again"),
            ("width", "no call"),
        ] {
            assert!(calls(json!({ "table": table })).unwrap_err().contains(words), "{table}");
        }
    }

    #[test]
    fn sweeps_multiply_within_a_limit() {
        let rows =
            calls(json!({ "text": true, "sweep": { "label": ["1-2"], "n": ["1-5:4", "-3"] } })).unwrap();
        assert_eq!(rows, json!([1, 5, -3].map(|n| json!({ "label": "1-2", "n": n }))));
        assert!(calls(json!({ "rows": [] })).unwrap_err().contains("no call"));
        let huge = json!({ "text": true, "sweep": { "width": ["1-1000"], "n": ["1-1000"] } });
        assert!(calls(huge).unwrap_err().contains("at most 100000 calls"));
    }
}
