//! Recognises commands that need no shell. Starting one takes longer than many short jobs do.

use crate::parallel::shell::{Shell, is_plain};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// The keywords and built-in commands of Bash and Dash. A program of the same name may behave differently.
const BUILT_IN: &str = ". : alias bg bind break builtin caller case cd chdir command compgen complete compopt continue coproc \
    declare dirs disown do done echo elif else enable esac eval exec exit export false fc fg fi for function getopts hash help \
    history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return select set shift \
    shopt source suspend test then time times trap true type typeset ulimit umask unalias unset until wait while";

pub struct Direct {
    functions: Vec<Vec<u8>>,
}

impl Direct {
    /// Returns None if the shell would do more than start the program, such as read a file first.
    pub fn new(shell: &Shell) -> Option<Self> {
        let is_set = |name| std::env::var_os(name).is_some();
        // A shell also supplies a missing PATH, and corrects PWD.
        let has_own_folder = std::env::var_os("PWD").and_then(|path| std::fs::canonicalize(path).ok())
            == std::env::current_dir().ok();
        let is_plain_shell = ["sh", "dash", "bash"].contains(&shell.name())
            && !["BASH_ENV", "SHELLOPTS", "BASHOPTS"].into_iter().any(is_set);
        let function = |(name, _): (OsString, OsString)| {
            let name = name.as_bytes().strip_prefix(b"BASH_FUNC_")?;
            Some(name.strip_suffix(b"%%").or(name.strip_suffix(b"()"))?.to_vec())
        };
        (is_plain_shell && is_set("PATH") && has_own_folder)
            .then(|| Self { functions: std::env::vars_os().filter_map(function).collect() })
    }

    /// The program and its arguments, if the command has only plain words and single quotes.
    pub fn words(&self, command: &[u8]) -> Option<Vec<OsString>> {
        let (mut words, mut word, mut is_quoted) = (Vec::new(), None::<Vec<u8>>, false);
        for &byte in command {
            match byte {
                b'\'' => {
                    word.get_or_insert_default();
                    is_quoted = !is_quoted;
                }
                b' ' if !is_quoted => words.extend(word.take()),
                _ if is_quoted || is_plain(byte) || !words.is_empty() && b"=,:@%".contains(&byte) => {
                    word.get_or_insert_default().push(byte)
                }
                _ => return None,
            }
        }
        words.extend(word);
        let program = words
            .first()
            .filter(|program| !is_quoted && !program.starts_with(b"-") && !program.starts_with(b"+"))?;
        let is_shells_own =
            BUILT_IN.split(' ').any(|name| name.as_bytes() == program) || self.functions.contains(program);
        (!is_shells_own).then(|| words.into_iter().map(OsString::from_vec).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_words_go_without_a_shell() {
        let direct = Direct { functions: vec![b"mine".into()] };
        assert_eq!(
            direct.words(b"gzip  -9 'a $b'.txt '' x=1").unwrap(),
            ["gzip", "-9", "a $b.txt", "", "x=1"]
        );
        for command in [
            "", "A=1 x", "x $y", "x; y", "x *", "x ~", "x 'y", "echo a", "'mine' a", "x\ny", "x #", "x {a,b}",
        ] {
            assert_eq!(direct.words(command.as_bytes()), None, "{command}");
        }
    }
}
