//! Reads a command's options as Slurm does, with abbreviations, and refuses the unknown ones by name.

use crate::failure::{Exit, Result, usage};
use lexopt::Arg;
use std::str::FromStr;

/// Lists options as words such as `J:job-name=`, `exclusive?` or `parsable`. `=` marks a value, and `?` one that may be left out.
/// `cluster>clusters=` is another name for `clusters`.
pub struct Syntax {
    pub usage: &'static str,
    pub honoured: &'static [&'static str],
    /// Options that cannot change a result here.
    pub ignored: &'static [&'static str],
    /// Options that are listed so that they are refused by their long names, each with a hint.
    pub refused: &'static [(&'static str, &'static str)],
    /// Whether the first word that is no option ends the options.
    pub has_command: bool,
}

#[derive(Clone, Copy)]
struct Known {
    short: Option<char>,
    long: &'static str,
    name: &'static str,
    /// `=`, `?` or none.
    value: Option<char>,
    refusal: Option<&'static str>,
}

impl Known {
    fn read(word: &'static str, refusal: Option<&'static str>) -> Self {
        let (short, rest) =
            word.split_once(':').map_or((None, word), |(short, rest)| (short.chars().next(), rest));
        let names = rest.trim_end_matches(['=', '?']);
        let (long, name) = names.split_once('>').unwrap_or((names, names));
        Self { short, long, name, value: rest[names.len()..].chars().next(), refusal }
    }
}

/// Options in the order in which they were given, so that a later one wins.
#[derive(Clone, Default)]
pub struct Options {
    pub given: Vec<(&'static str, String)>,
    pub operands: Vec<String>,
}

impl Syntax {
    fn known(&self) -> Vec<Known> {
        let accepted = self.honoured.iter().chain(self.ignored).chain([&"help usage V:version"]);
        let lists = accepted
            .map(|list| (*list, None))
            .chain(self.refused.iter().map(|(list, hint)| (*list, Some(*hint))));
        lists
            .flat_map(|(list, hint)| list.split_whitespace().map(move |word| Known::read(word, hint)))
            .collect()
    }

    fn find(known: &[Known], argument: &Arg<'_>) -> Result<Known> {
        let (typed, matches): (_, Vec<_>) = match argument {
            Arg::Short(letter) => {
                (format!("-{letter}"), known.iter().filter(|known| known.short == Some(*letter)).collect())
            }
            Arg::Long(start) => {
                let is_exact = known.iter().any(|known| known.long == *start);
                let fits = |known: &&Known| {
                    if is_exact { known.long == *start } else { known.long.starts_with(start) }
                };
                (format!("--{start}"), known.iter().filter(fits).collect())
            }
            Arg::Value(_) => Default::default(),
        };
        match matches[..] {
            [] => usage!("the option {typed} is not supported by Jobspace; --help lists those that are"),
            [first, ..] if matches.iter().any(|other| other.name != first.name) => {
                usage!("the option {typed} is ambiguous; write it out")
            }
            [Known { name, refusal: Some(hint), .. }, ..] => {
                usage!("the option --{name} is not supported by Jobspace; {hint}")
            }
            [first, ..] => Ok(*first),
        }
    }

    /// Prints the help or the version and exits, if the words ask for that.
    pub fn read(&self, words: &[String]) -> Result<Options> {
        let (known, mut parser, mut options) =
            (self.known(), lexopt::Parser::from_args(words), Options::default());
        parser.set_short_equals(false);
        let (wrong, text) = (
            |error| Exit::Usage.because(error),
            |word: std::ffi::OsString| word.to_string_lossy().into_owned(),
        );
        while let Some(argument) = parser.next().map_err(wrong)? {
            if let Arg::Value(word) = argument {
                options.operands.push(text(word));
                if self.has_command {
                    options.operands.extend(parser.raw_args().map_err(wrong)?.map(text));
                }
                continue;
            }
            let option = Self::find(&known, &argument)?;
            let value = match option.value {
                Some('=') => Some(parser.value().map_err(wrong)?),
                Some(_) => parser.optional_value(),
                None => None,
            };
            match option.name {
                "version" => self.exit_with(super::VERSION),
                "help" | "usage" => self.exit_with(&self.help()),
                name => options.given.push((name, value.map(text).unwrap_or_default())),
            }
        }
        Ok(options)
    }

    fn exit_with(&self, text: &str) -> ! {
        let mut out = crate::terminal::Out::default();
        std::process::exit(out.line(text).and_then(|()| out.flush()).is_err().into())
    }

    fn help(&self) -> String {
        let show = |lists: &[&'static str]| -> String {
            let known =
                lists.iter().flat_map(|list| list.split_whitespace()).map(|word| Known::read(word, None));
            let line = |known: Known| {
                let short = known.short.map_or("   ".into(), |short| format!("-{short},"));
                let value = known.value.map_or("", |kind| if kind == '=' { "=VALUE" } else { "[=VALUE]" });
                format!("\n  {short} --{}{value}", known.long)
            };
            known.map(line).collect()
        };
        format!(
            "Usage: {}\n\nThis is the Slurm front of Jobspace. These options mean what they do in Slurm:{}\n\nThese have no effect:{}",
            self.usage,
            show(self.honoured),
            show(self.ignored)
        )
    }
}

impl Options {
    /// The options that these variables stand for, as in `SBATCH_TIMELIMIT:time`.
    pub fn from_variables(pairs: &'static str) -> Self {
        let pairs = pairs.split_whitespace().filter_map(|pair| pair.split_once(':'));
        let set = pairs.filter_map(|(variable, name)| {
            Some((name, std::env::var(variable).ok().filter(|value| !value.is_empty())?))
        });
        Self { given: set.collect(), operands: Vec::new() }
    }

    /// Adds options that take precedence, with their operands.
    pub fn then(mut self, later: Self) -> Self {
        self.given.extend(later.given);
        Self { operands: later.operands, ..self }
    }

    /// The last of these options, which exclude each other.
    pub fn last_of(&self, names: &[&str]) -> Option<(&'static str, &str)> {
        self.given.iter().rfind(|(name, _)| names.contains(name)).map(|(name, value)| (*name, &**value))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.last_of(&[name]).map(|(_, value)| value)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name).filter(|value| !value.is_empty()).map(String::from)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The comma-separated items of all uses of an option.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let values = self.given.iter().filter(|(given, _)| *given == name);
        values
            .flat_map(|(_, value)| value.split(','))
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .collect()
    }

    /// Whether a filter such as `--partition=a,b` is absent or has this value.
    pub fn admits(&self, name: &str, value: &str) -> bool {
        !self.has(name) || self.list(name).contains(&value)
    }

    pub fn parse<T>(&self, name: &str, read: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        let invalid = |value| Exit::Usage.because(format_args!("Invalid --{name} specification: {value}"));
        self.get(name).map(|value| read(value).ok_or_else(|| invalid(value))).transpose()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.parse(name, |value| value.trim().parse().ok())
    }

    pub fn count(&self, name: &str) -> Result<Option<u64>> {
        Ok(self.number::<std::num::NonZero<u32>>(name)?.map(|count| count.get().into()))
    }

    pub fn refuse_operands(&self) -> Result {
        self.operands.first().map_or(Ok(()), |word| usage!("Unrecognized option: {word}"))
    }
}
