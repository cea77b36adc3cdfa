//! Refuses braces that look like a placeholder and name no value, such as `{dosis}` for `{dose}`.

use super::draft::{Draft, LaterValues};
use super::inputs::protect_braces;
use crate::Axis;
use crate::Result;
use space_model::invalid;
use space_model::spec::{Bindings, braced, mentions};
use space_model::text::excerpt;

/// Words that are a complete awk action, as in `awk '{print}'`, and so are no placeholders.
const AWK_ACTIONS: [&str; 8] =
    ["print", "next", "nextfile", "exit", "getline", "break", "continue", "return"];

/// Programs whose arguments are code with its own use of braces.
const LANGUAGES: [&str; 7] = ["awk", "gawk", "grep", "jq", "perl", "sed", "yq"];

/// Formats names for a message, as in `{dose}, {seed}`.
pub fn listed(names: &[String]) -> String {
    let visible = names.iter().filter(|name| !name.starts_with('#')).take(30);
    visible.map(|name| format!("{{{}}}", excerpt(name))).collect::<Vec<_>>().join(", ")
}

/// Strips a placeholder's path modifier, so `file/.` becomes `file`.
fn strip_path_modifier(placeholder: &str) -> &str {
    placeholder.trim_end_matches(['/', '.'])
}

fn is_word(name: &str) -> bool {
    name.starts_with(char::is_alphabetic)
        && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
        && !AWK_ACTIONS.contains(&name)
}

/// The possible placeholders in a text. It skips `${HOME}`, curl's `%{url}`, Git's `@{u}` and TeX's `\end{table}`.
fn candidates(text: &str) -> impl Iterator<Item = (usize, &str)> {
    braced(text).filter(|(at, _)| {
        let before = &text[..*at];
        let command = before.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        // In `\t{name}`, the `\t` is an escape and not a TeX command.
        let is_tex = command.ends_with('\\') && before.len() > command.len() + 2;
        !is_tex && !before.ends_with(['$', '%', '@'])
    })
}

/// Whether `text` could be a typo for `name`.
pub fn resembles(text: &str, name: &str) -> bool {
    let distance = strsim::damerau_levenshtein(&text.to_lowercase(), &name.to_lowercase());
    let length = name.chars().count().min(text.chars().count());
    length >= 3
        && distance <= (length / 2).min(2)
        && !text.contains([',', '$', ':'])
        && !AWK_ACTIONS.contains(&text)
}

/// Whether braces stand in a plain word such as `--seed={seed}`, and not in another language's code.
fn is_in_plain_word(text: &str, at: usize, is_shell_code: bool) -> bool {
    let is_plain = |word: &str| word.chars().all(|c| c.is_alphanumeric() || "_-+./=:,{}#".contains(c));
    let (before, after) = text.split_at(at);
    if !is_shell_code {
        return is_plain(text);
    }
    let is_break = |c: char| c.is_whitespace() || ";|&".contains(c);
    let start = before.rsplit(|c| is_break(c) || "<>".contains(c)).next().unwrap_or_default();
    let end = after.split(is_break).next().unwrap_or_default();
    let is_quoted = |quote| before.matches(quote).count() % 2 == 1;
    let is_one_word = start.starts_with('"') && end.ends_with('"');
    is_plain(start.trim_start_matches('"'))
        && is_plain(end.trim_end_matches('"'))
        && !is_quoted('\'')
        && (is_one_word || !is_quoted('"'))
        && !before.contains("<<")
}

fn is_doubled(text: &str, at: usize, name: &str) -> bool {
    text[..at].ends_with('{') && text[at + name.len() + 2..].starts_with('}')
}

/// Whether a number in braces follows a class of characters, as in `[0-9]{2}` and `\d{2}`.
fn is_repeat_count(text: &str, at: usize, name: &str) -> bool {
    let before = &text[..at];
    let class = before.strip_suffix(']').and_then(|before| before.rsplit_once('[')).map(|(_, class)| class);
    let follows_class = class.is_some_and(|class| class.contains(['-', ':']) && !class.contains('{'))
        || ["\\d", "\\w", "\\s"].iter().any(|class| before.ends_with(class));
    follows_class && name.parse::<u32>().is_ok()
}

/// The name in the first pair of braces that could refer to a table's column.
pub fn first_placeholder(draft: &Draft) -> Option<&str> {
    let single =
        draft.texts().flat_map(|text| candidates(text).filter(|(at, name)| !is_doubled(text, *at, name)));
    let could_be = |name: &&str| {
        is_word(strip_path_modifier(name))
            || strip_path_modifier(name).bytes().all(|byte| byte.is_ascii_digit())
    };
    // `{round}` is filled in later, for steps that repeat.
    single.map(|(_, name)| name).filter(|name| *name != "round").find(could_be)
}

/// Refuses mistyped placeholders. Where `{word}` would be refused, `{{word}}` is unescaped to the literal text `{word}`, as it
/// is for real placeholders.
pub fn check(draft: &mut Draft) -> Result<()> {
    let fans_out = draft.later_values == LaterValues::Certain;
    let names = draft.spec.sweep.iter().flat_map(|axis| axis.names.iter().cloned());
    let names: Vec<String> = names.chain(fans_out.then(String::new)).collect();
    if draft.has_own_values || names.is_empty() {
        return Ok(());
    }
    protect_braces(draft)?;
    let hidden = draft.spec.sweep.iter().flat_map(|axis| &axis.names).filter(|name| name.starts_with('#'));
    let values = names.iter().chain(hidden).map(|name| (name.clone(), String::new()));
    let (bindings, count) =
        (Bindings::new(0, values.collect()), names.iter().filter(|name| !name.starts_with('#')).count());
    let used = |name: &str| draft.texts().any(|text| mentions(text, name));
    let is_used = |axis: &Axis| axis.names.iter().any(|name| used(name)) || count == 1 && used("");
    let goes_by_index = used("#") || draft.texts().any(|text| text.contains("SPACE_JOB_INDEX"));
    let lacks_placeholder = !goes_by_index && !draft.spec.sweep.iter().all(is_used);
    let has_words = names.iter().any(|name| name.starts_with(char::is_alphabetic));
    let repeats = draft.later_values != LaterValues::None;
    // `{}` and `{2}` are common in other languages, so they count as mistakes only if a sweep source is otherwise unused.
    let is_unknown = |placeholder: &str| {
        bindings.lookup(placeholder).is_none()
            && !(repeats && strip_path_modifier(placeholder).eq_ignore_ascii_case("round"))
    };
    let is_position = |name: &str| name.parse().is_ok_and(|number| (1..=count).contains(&number));
    let is_mistake = |placeholder: &str| match strip_path_modifier(placeholder) {
        _ if !is_unknown(placeholder) => false,
        name if names.iter().any(|known| !known.starts_with('#') && resembles(name, known)) => true,
        // `{1}` may be part of a regular expression, but `{1.}` cannot be.
        name if is_position(name) => lacks_placeholder || name != placeholder,
        name => lacks_placeholder && (name.is_empty() || is_word(name)),
    };
    let program = draft.spec.command.executable.as_deref().and_then(|program| program.rsplit('/').next());
    let is_language = program.is_some_and(|program| LANGUAGES.contains(&program));
    let code = draft.spec.code_argument().map(|position| &*draft.spec.command.arguments[position]);
    for text in draft.texts().filter(|_| has_words) {
        let is_shell_code = Some(text) == code
            || draft.spec.command.setup.iter().chain(&draft.spec.recovery.undo).any(|line| line == text);
        let is_code = is_language && draft.spec.command.arguments.iter().any(|argument| argument == text);
        let is_stray = |(at, name): &(usize, &str)| {
            is_word(strip_path_modifier(name))
                && is_unknown(name)
                && !is_doubled(text, *at, name)
                && is_in_plain_word(text, *at, is_shell_code)
        };
        if let Some((_, name)) =
            candidates(text).find(is_stray).filter(|(_, name)| !is_code && !is_mistake(name))
        {
            invalid!(
                "{{{name}}} names no value; the sweep has {}. For the text itself, put it in single quotes in --shell code",
                listed(&names)
            );
        }
    }
    let all_braces = || draft.texts().flat_map(|text| braced(text).map(move |(at, name)| (text, at, name)));
    for (_, _, name) in
        all_braces().filter(|(text, at, name)| is_repeat_count(text, *at, name) && !is_unknown(name))
    {
        if all_braces()
            .any(|(text, at, other)| strip_path_modifier(other) == name && !is_repeat_count(text, at, other))
        {
            invalid!(
                "{{{name}}} is a value of the sweep, but in one place it looks like a count in a regular expression. For the count, write {{{{{name}}}}}; for the value, give it a name with --param or --table"
            );
        }
    }
    let paths = draft.unresolved.iter_mut().filter(|(_, wanted)| wanted.template().is_some());
    for text in draft.spec.texts_mut().chain(paths.map(|(_, wanted)| &mut wanted.text)) {
        let mistakes: Vec<_> = candidates(text).filter(|(_, name)| is_mistake(name)).collect();
        if let Some((_, name)) = mistakes.iter().find(|(at, name)| !is_doubled(text, *at, name)) {
            invalid!(
                "{{{name}}} names no value; the sweep has {}. For the text itself, write {{{{{name}}}}}",
                listed(&names)
            );
        }
        let (mut plain, mut done) = (String::new(), 0);
        for (at, name) in mistakes {
            plain.extend([&text[done..at], name]);
            done = at + name.len() + 2;
        }
        *text = plain + &text[done..];
    }
    Ok(())
}
