//! Generates the manual's pages on commands and on the site file, and fails if the stored ones differ.

use clap::{Arg, Command};
use std::collections::BTreeSet;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

fn assert_current(name: &str, title: &str, source: &str, body: &str) {
    let path = format!("{REPOSITORY}/docs/reference/{name}");
    let page = format!(
        "# {title}\n\nThis page is [generated](../writing.md#generated-pages) from {source}.\n{body}"
    );
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    let is_current = std::fs::read_to_string(&path).is_ok_and(|stored| stored == page);
    assert!(is_current, "{name} is out of date; run `UPDATE_SCHEMAS=1 cargo test --lib reference`");
}

/// Keeps Markdown from interpreting a help text, in which only backticks are markup.
fn plain(text: &str) -> String {
    let parts = text.split('`').enumerate().map(|(number, part)| match number % 2 {
        0 => part.replace('*', "\\*").replace('<', "\\<").replace('$', "\\$"),
        _ => part.into(),
    });
    parts.collect::<Vec<_>>().join("`")
}

fn row(name: &str, meaning: &str) -> String {
    format!("| `{}` | {} |\n", name.replace('|', "\\|"), meaning.replace('|', "\\|"))
}

fn option_row(option: &Arg) -> String {
    let mut help = option.get_help().map(ToString::to_string).unwrap_or_default();
    if option.get_action().takes_values() {
        for value in option.get_possible_values() {
            let meaning = value.get_help().map(|help| format!(": {help}")).unwrap_or_default();
            help += &format!(" [`{}`{meaning}]", value.get_name());
        }
        help.extend(
            option.get_default_values().iter().map(|value| format!(" [default: {}]", value.display())),
        );
    }
    let short = option.get_short().filter(|_| option.get_long().is_some()).map(|short| format!("-{short}, "));
    row(&format!("{}{option}", short.unwrap_or_default()), &plain(&help))
}

fn table(heading: Option<&str>, options: &[&Arg]) -> String {
    let rows: String = options.iter().copied().map(option_row).collect();
    format!("\n| {} | |\n|---|---|\n{rows}", plain(heading.unwrap_or("Arguments and options")))
}

/// Appends a command and its verbs. `of_submit` has the rows of `space submit`, which other verbs refer to.
fn describe(command: &Command, name: &str, of_submit: &mut BTreeSet<String>, page: &mut String) {
    let is_program = !name.contains(' ');
    let about = command.get_long_about().or(command.get_about()).map(ToString::to_string).unwrap_or_default();
    let usage = command.clone().render_usage().to_string();
    let level = if is_program { "##" } else { "###" };
    *page +=
        &format!("\n{level} {name}\n\n{}.\n\n```text\n{usage}\n```\n", plain(about.trim_end_matches('.')));

    let is_shown = |option: &&Arg| {
        !option.is_hide_set()
            && !["help", "version", "summary"].contains(&option.get_id().as_str())
            && (is_program || !option.is_global_set())
    };
    let mut options: Vec<_> = command.get_arguments().filter(is_shown).collect();
    let mut shared = Vec::new();
    match name {
        "space submit" => of_submit.extend(options.iter().copied().map(option_row)),
        "space run" | "space call" | "space retry" => {
            (shared, options) =
                options.into_iter().partition(|option| of_submit.contains(&option_row(option)));
        }
        _ => {}
    }
    let mut headings = Vec::new();
    for heading in options.iter().map(|option| option.get_help_heading()) {
        if !headings.contains(&heading) {
            headings.push(heading);
            let under: Vec<_> =
                options.iter().copied().filter(|other| other.get_help_heading() == heading).collect();
            *page += &table(heading, &under);
        }
    }
    if !shared.is_empty() {
        let names: Vec<_> =
            shared.iter().filter_map(|option| Some(format!("`--{}`", option.get_long()?))).collect();
        *page += &format!(
            "\nIt also takes these options of [space submit](#space-submit): {}.\n",
            names.join(", ")
        );
    }
    if let Some(after) = command.get_after_help() {
        *page += &format!("\n{}\n", plain(&after.to_string()));
    }
    let verbs = command.get_subcommands().filter(|verb| !verb.is_hide_set() && verb.get_name() != "help");
    let verbs: Vec<_> = verbs.map(|verb| (format!("{name} {}", verb.get_name()), verb)).collect();
    if !verbs.is_empty() {
        let link =
            |(name, verb): &(String, &Command)| format!("[{}](#{})", verb.get_name(), name.replace(' ', "-"));
        *page += &format!("\nCommands: {}.\n", verbs.iter().map(link).collect::<Vec<_>>().join(", "));
    }
    verbs.iter().for_each(|(name, verb)| describe(verb, name, of_submit, page));
}

#[test]
fn the_page_of_commands_is_current() {
    let mut page = String::from(
        "The programs are [space](#space), [space-server](#space-server) and [job-taker](#job-taker). \
         [IDs, units and exit statuses](conventions.md) has what they share.\n",
    );
    for mut program in super::space::command_lines() {
        program.build();
        describe(&program, program.get_name(), &mut BTreeSet::new(), &mut page);
    }
    assert_current("commands.md", "Commands", "the help texts", &page);
}

/// The tables of a site file: each one's heading, its struct, and the prefix of its keys.
const TABLES: [(&str, &str, &str); 10] = [
    ("Top-level keys", "Site", ""),
    ("[limits]", "Limits", "limits."),
    ("[staging]", "Staging", "staging."),
    ("[staging.schemes.NAME]", "Scheme", "staging.schemes.x."),
    ("[services.NAME]", "ServiceTable", "services.x."),
    ("[sensors.NAME]", "Sensor", "sensors.x."),
    ("[[remedies]]", "Remedy", "[[remedies]]\n"),
    ("[batch]", "Batch", "batch."),
    ("[pilots]", "Pilots", "pilots."),
    ("[commands]", "Commands", "commands."),
];

/// The keys that a taker accepts in a table. Its error for an unknown key lists them.
fn accepted_keys(prefix: &str) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{prefix}unknown = 1")).unwrap();
    let error = job_taker::Site::read(file.path()).unwrap_err().to_string();
    let known = error.split_once("`unknown`, expected").and_then(|(_, rest)| rest.lines().next()).unwrap();
    known.split('`').skip(1).step_by(2).map(String::from).collect()
}

/// The doc comment of a struct's field.
fn comment_of(source: &str, structure: &str, field: &str) -> Option<String> {
    let (_, body) = source.split_once(&format!(" struct {structure} {{\n"))?;
    let lines: Vec<_> = body.lines().take_while(|line| *line != "}").map(str::trim).collect();
    let declaration = format!("{field}:");
    let at = lines
        .iter()
        .position(|line| line.starts_with("pub") && line.split(' ').nth(1) == Some(&declaration))?;
    let above = lines[..at].iter().rev().take_while(|line| line.starts_with("///") || line.starts_with("#["));
    let mut comment: Vec<_> = above.filter_map(|line| line.strip_prefix("/// ")).collect();
    comment.reverse();
    Some(comment.join(" ")).filter(|comment| !comment.is_empty())
}

#[test]
fn the_page_of_site_keys_is_current() {
    let files = std::fs::read_dir(format!("{REPOSITORY}/job-taker/src/site")).unwrap().flatten();
    let source: String = files.flat_map(|file| std::fs::read_to_string(file.path())).collect();
    let mut page = String::from(
        "[Sites](../operating/sites.md) and [Clusters](../operating/clusters.md) have examples. Keys are optional unless \
         they say otherwise. Durations and sizes are strings [with a unit](conventions.md#durations-and-sizes).\n",
    );
    for (heading, structure, prefix) in TABLES {
        page += &format!("\n## {heading}\n\n| Key | Meaning | Default |\n|---|---|---|\n");
        for key in accepted_keys(prefix) {
            let comment = comment_of(&source, structure, &key)
                .unwrap_or_else(|| panic!("{prefix}{key} has no comment"));
            let (meaning, default) = comment.split_once(" Default: ").unwrap_or((&comment, ""));
            page += &format!("| `{key}` | {meaning} | {} |\n", default.trim_end_matches('.'));
        }
    }
    assert_current("site-file.md", "The site file", "the doc comments in `job-taker/src/site`", &page);
}
