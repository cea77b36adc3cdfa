//! Embeds the dashboard's files, and builds the standalone HTML report from some of them.

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

pub const PAGE: &str = "index.html";

/// The content security policy. It requires Trusted Types and allows no policy, so even a bug cannot turn text into markup.
pub const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!($name))),*] };
}

/// The report's modules, each listed after those that it imports.
const REPORT: &[(&str, &str)] =
    files!("dom.js" "format.js" "parts.js" "charts.js" "graph.js" "timeline.js" "run.js" "report.js");
const OTHERS: &[(&str, &str)] = files!(
    "index.html" "style.css" "icon.svg" "api.js" "main.js" "actions.js" "overview.js" "batch.js" "job-table.js"
    "job-columns.js" "job-plot.js" "job.js" "shell.js" "health.js" "sites.js" "spaces.js" "services.js" "call-form.js" "command-form.js"
    "forms.js" "previews.js"
);

/// The content type and the text of a dashboard file.
pub fn file(name: &str) -> Option<(&'static str, &'static str)> {
    let (_, text) = REPORT.iter().chain(OTHERS).find(|(its, _)| *its == name)?;
    let kind = match name.rsplit('.').next()? {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some((kind, text))
}

/// Concatenates the report's modules into one script, so their top-level names must be unique.
fn joined() -> String {
    let lines = REPORT.iter().flat_map(|(_, text)| text.split_inclusive('\n'));
    let kept = lines.scan(false, |in_import, line| {
        let is_import = *in_import || line.starts_with("import ");
        *in_import = is_import && !line.trim_end().ends_with(';');
        Some(if is_import { "" } else { line.strip_prefix("export ").unwrap_or(line) })
    });
    kept.collect()
}

/// Builds a self-contained HTML page. `summary` is not escaped, so it must contain no text from a user.
pub fn report(summary: &str, data: &serde_json::Value) -> String {
    let (script, style) = (joined(), file("style.css").unwrap_or_default().1);
    let [script_hash, style_hash] =
        [&*script, style].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    let data = data.to_string().replace('<', "\\u003c");
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{summary}</title>
<style>{style}</style>
<main id="view"><p>{summary}. The charts and the jobs need JavaScript.</p></main>
<script id="data" type="application/json">{data}</script>
<script type="module">{script}</script>
</html>
"#
    )
}
