//! Finds the code in a command such as `timeout 5 bash -e -c 'CODE' name`.

use crate::spec::JobSpec;
use crate::spec::placeholders::base;

/// Wrappers that run the rest of their command line and pass on the environment, whose variables may hold a job's values.
const PREFIXES: [&str; 7] = ["env", "nice", "nohup", "stdbuf", "taskset", "time", "timeout"];

impl JobSpec {
    /// The position of the argument that a shell runs as code.
    #[doc(hidden)]
    pub fn code_argument(&self) -> Option<usize> {
        let words: Vec<&str> =
            self.command.executable.iter().chain(&self.command.arguments).map(String::as_str).collect();
        let shell = words.iter().position(|word| matches!(base(word), "sh" | "bash" | "dash"))?;
        let is_operand =
            |word: &str| word.contains('=') || word.starts_with(|c: char| c.is_ascii_digit() || c == '-');
        let clears_variables = |word: &str| matches!(word, "-" | "-i" | "--ignore-environment");
        let before = &words[..shell];
        let is_direct = before.first().is_none_or(|first| PREFIXES.contains(&base(first)))
            && before
                .iter()
                .all(|word| PREFIXES.contains(&base(word)) || is_operand(word) && !clears_variables(word));
        let (mut at, mut runs_code) = (shell + 1, false);
        while let Some(option) = words.get(at).filter(|word| word.starts_with(['-', '+'])) {
            let is_long = option.starts_with("--");
            runs_code |= !is_long && option.contains('c');
            at += 1 + usize::from(!is_long && option.contains(['o', 'O']) || *option == "--rcfile");
            if *option == "--" {
                break;
            }
        }
        (self.command.executable.is_some() && is_direct && runs_code && at < words.len()).then(|| at - 1)
    }

    /// Returns a function that tells, for an argument's position, whether sweep values in that argument must be quoted.
    pub(in crate::spec) fn quoted_arguments(&self) -> impl Fn(usize) -> bool + use<> {
        let (quote, code) = (self.command.quote, self.command.quote.then(|| self.code_argument()).flatten());
        move |position| quote && code.is_none_or(|code| code == position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_operand_after_c_is_code() {
        for (command, code) in [
            ("bash -c X _ a", Some(1)),
            ("/bin/sh -eo pipefail -c -x -- X", Some(5)),
            ("env A=1 timeout 5s bash -lc X", Some(5)),
            ("bash -e run.sh -c X", None),
            ("env -i bash -c X", None),
            ("ssh host bash -c X", None),
            ("bash -c", None),
        ] {
            let (program, arguments) = command.split_once(' ').unwrap();
            assert_eq!(
                JobSpec::program(program).args(arguments.split(' ')).code_argument(),
                code,
                "{command}"
            );
        }
    }
}
