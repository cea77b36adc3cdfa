//! Refuses braces that look like a placeholder and name no value, such as `{dosis}` for `{dose}`.

use super::inputs::protect_braces;
use super::templates::{Draft, LaterValues};
use crate::failure::{Result, usage};
use space_client::Axis;
use space_model::spec::{Bindings, braced, mentions};
use space_model::text::excerpt;

/// Each is a whole action, as in `awk '{print}'`.
const AWK_ACTIONS: [&str; 8] =
    ["print", "next", "nextfile", "exit", "getline", "break", "continue", "return"];

/// Names as placeholders, for a message.
pub fn listed(names: &[String]) -> String {
    let visible = names.iter().filter(|name| !name.starts_with('#')).take(30);
    visible.map(|name| format!("{{{}}}", excerpt(name))).collect::<Vec<_>>().join(", ")
}

/// Without the ending that cuts a path.
fn uncut(placeholder: &str) -> &str {
    placeholder.trim_end_matches(['/', '.'])
}

fn is_word(name: &str) -> bool {
    name.starts_with(char::is_alphabetic)
        && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
        && !AWK_ACTIONS.contains(&name)
}

/// The braces in a text, less those of `${HOME}`, curl's `%{url}`, Git's `@{u}` and TeX's `\end{table}`.
fn candidates(text: &str) -> impl Iterator<Item = (usize, &str)> {
    braced(text).filter(|(at, _)| {
        let before = &text[..*at];
        let command = before.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        // The one letter of `\t{name}` is no command of TeX.
        let is_tex = command.ends_with('\\') && before.len() > command.len() + 2;
        !is_tex && !before.ends_with(['$', '%', '@'])
    })
}

fn is_doubled(text: &str, at: usize, name: &str) -> bool {
    text[..at].ends_with('{') && text[at + name.len() + 2..].starts_with('}')
}

/// What stands in the first braces that could be a placeholder for some table.
pub fn first_placeholder(draft: &Draft) -> Option<&str> {
    let single =
        draft.texts().flat_map(|text| candidates(text).filter(|(at, name)| !is_doubled(text, *at, name)));
    let could_be =
        |name: &&str| is_word(uncut(name)) || uncut(name).bytes().all(|byte| byte.is_ascii_digit());
    // A step that repeats gets this value later.
    single.map(|(_, name)| name).filter(|name| *name != "round").find(could_be)
}

/// Where `{word}` is refused, `{{word}}` becomes that text, as it does for the name of a value.
pub fn check(draft: &mut Draft) -> Result {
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
    // `{}` and `{2}` are common in other languages, so they are mistakes only if a source is not used.
    let is_mistake = |placeholder: &str| match uncut(placeholder) {
        _ if bindings.lookup(placeholder).is_some() => false,
        name if is_word(name) => {
            (has_words || lacks_placeholder) && !(repeats && name.eq_ignore_ascii_case("round"))
        }
        name => {
            lacks_placeholder
                && (name.is_empty() || name.parse().is_ok_and(|number| (1..=count).contains(&number)))
        }
    };
    let paths = draft.wanted.iter_mut().filter(|(_, wanted)| wanted.template().is_some());
    for text in draft.spec.texts_mut().chain(paths.map(|(_, wanted)| &mut wanted.text)) {
        let mistakes: Vec<_> = candidates(text).filter(|(_, name)| is_mistake(name)).collect();
        if let Some((_, name)) = mistakes.iter().find(|(at, name)| !is_doubled(text, *at, name)) {
            usage!(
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
