//! Rewrites a command line in GNU parallel's style into one that clap cannot misread.
//!
//! Options end at the first other word. Long ones may be abbreviated, in any case and without their inner dashes, and a value
//! may start with a dash.

use super::{ERROR_STATUS, Options, exit_with, refusals};
use crate::connect::Connect;
use crate::failure::{Result, usage};
use clap::{Arg, Args, Command, Parser};
use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

type Words = VecDeque<OsString>;

/// Parses the program's arguments if their verb is `parallel`, and exits if they are wrong.
pub fn parse<T: Parser>() -> Option<T> {
    let mut words: Words = std::env::args_os().collect();
    let verb = verb_position(&words).filter(|position| words[*position] == "parallel")?;
    let mut plain: Vec<OsString> = words.drain(..=verb).collect();
    rewrite_all(words, &mut plain).unwrap_or_else(|failure| exit_with(failure));
    Some(T::try_parse_from(plain).unwrap_or_else(|error| {
        error.print().ok();
        std::process::exit(if error.use_stderr() { ERROR_STATUS } else { 0 })
    }))
}

/// All of the options that may come before a verb take a value, except for `--json`.
fn verb_position(words: &Words) -> Option<usize> {
    let mut position = 1;
    loop {
        position += match words.get(position)?.as_bytes() {
            b"--help" | b"--version" | b"--" => return None,
            b"--json" => 1,
            word if word.starts_with(b"--") => 2 - usize::from(word.contains(&b'=')),
            _ => return Some(position),
        };
    }
}

fn rewrite_all(mut words: Words, plain: &mut Vec<OsString>) -> Result {
    let ours = Options::augment_args(Command::new("parallel"));
    if let Some(defaults) = std::env::var_os("PARALLEL") {
        let Some(defaults) = shlex::bytes::split(defaults.as_bytes()) else {
            usage!("the variable PARALLEL has a quote that is not closed");
        };
        let mut defaults = defaults.iter().map(|word| OsStr::from_bytes(word).into()).collect();
        if let Err(failure) = rewrite(&ours, &mut defaults, plain) {
            usage!("in the variable PARALLEL: {}", failure.message);
        } else if let Some(word) = defaults.front() {
            usage!("the variable PARALLEL may hold only options, but it has {word:?}");
        }
    }
    rewrite(&ours, &mut words, plain)?;
    plain.push("--".into());
    plain.extend(words);
    Ok(())
}

/// Moves the leading options from `words` to `plain`, each as one word.
fn rewrite(ours: &Command, words: &mut Words, plain: &mut Vec<OsString>) -> Result {
    while let Some(word) = words.pop_front_if(|word| word.len() > 1 && word.as_bytes().starts_with(b"-")) {
        match word.as_bytes() {
            b"--" => break,
            b"-h" | b"--help" => plain.push(word),
            [b'-', b'-', rest @ ..] => {
                let mut parts = rest.splitn(2, |byte| *byte == b'=');
                let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
                plain.push(spelled(&long_option(ours, &name)?, parts.next(), words)?);
            }
            bundle => {
                for (position, letter) in bundle.iter().enumerate().skip(1) {
                    let option = short_option(ours, char::from(*letter))?;
                    let rest =
                        Some(&bundle[position + 1..]).filter(|rest| !rest.is_empty() && takes_value(&option));
                    plain.push(spelled(&option, rest, words)?);
                    if takes_value(&option) {
                        break;
                    }
                }
            }
        }
    }
    Ok(())
}

fn takes_value(option: &Arg) -> bool {
    option.get_action().takes_values()
}

fn spelled(option: &Arg, attached: Option<&[u8]>, words: &mut Words) -> Result<OsString> {
    let name = match option.get_long() {
        Some(long) => format!("--{long}"),
        None => format!("-{}", option.get_short().unwrap_or_default()),
    };
    let value = attached.map(|value| OsStr::from_bytes(value).to_owned());
    match (takes_value(option), value) {
        (false, None) => Ok(name.into()),
        (false, Some(_)) => usage!("{name} takes no value"),
        (true, value) => match value.or_else(|| words.pop_front()) {
            Some(value) => Ok([name.into(), value].join("=".as_ref())),
            None => usage!("{name} needs a value"),
        },
    }
}

fn short_option(ours: &Command, letter: char) -> Result<Arg> {
    let has_letter = |option: &&Arg| {
        option
            .get_short()
            .into_iter()
            .chain(option.get_all_short_aliases().unwrap_or_default())
            .any(|own| own == letter)
    };
    ours.get_arguments().find(has_letter).cloned().ok_or_else(|| refusals::refuse(&letter.to_string()))
}

fn long_option(ours: &Command, typed: &str) -> Result<Arg> {
    if let [letter] = typed.as_bytes() {
        return short_option(ours, char::from(*letter));
    }
    // GNU parallel has a --profile of its own, so ours must come before the verb.
    let connect = Connect::augment_args(Command::new("space"));
    if let Some(option) =
        connect.get_arguments().find(|option| option.get_long() == Some(typed) && typed != "profile")
    {
        return Ok(option.clone());
    }
    let bare = |name: &str| name.replace('-', "").to_lowercase();
    let supported = ours.get_arguments().flat_map(|option| {
        let names = option.get_long().into_iter().chain(option.get_all_aliases().unwrap_or_default());
        names.map(move |name| (name, Some(option)))
    });
    let wanted = bare(typed);
    let mut found: Vec<_> = (supported.chain(refusals::long_names().map(|name| (name, None))))
        .filter(|(name, _)| bare(name).starts_with(&wanted) && (*name != "remote" || typed == "remote"))
        .collect();
    if let Some(exact) = found.iter().find(|(name, _)| bare(name) == wanted) {
        found = vec![*exact];
    }
    found.dedup_by(|(_, one), (_, other)| one.is_some() && one == other);
    match found[..] {
        [(_, Some(option))] => Ok(option.clone()),
        [(name, None)] => Err(refusals::refuse(name)),
        [] => Err(refusals::refuse(typed)),
        _ => {
            let names: Vec<_> = found.iter().map(|(name, _)| *name).collect();
            usage!("--{typed} could be --{}; write it out", names.join(" or --"))
        }
    }
}
