//! Writes the cells of a CSV file so that a spreadsheet shows users' text as text.

/// Whether a spreadsheet would run this text as a formula. A number is none, also if it is padded or infinite.
pub fn is_formula(text: &str) -> bool {
    text.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r'])
        && text.trim().parse::<f64>().is_err()
}

pub fn as_text(text: String) -> String {
    if is_formula(&text) { format!("'{text}") } else { text }
}

/// Many spreadsheets also end a cell at a semicolon or a tab, and would then run a formula that follows it.
pub fn quoted(field: String) -> String {
    match field.contains([',', '"', '\n', '\r', ';', '\t']) {
        true => format!("\"{}\"", field.replace('"', "\"\"")),
        false => field,
    }
}
