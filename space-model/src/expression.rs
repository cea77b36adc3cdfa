//! Reads and evaluates arithmetic and conditions on named numbers, such as `n^2 * steps` or `load < 2 and free_disk > 10G`.
//!
//! MiniJinja parses and evaluates them. It is given only floats, operators and a few functions, so an expression has no loop,
//! text or list, and its cost is bounded by its length.

use crate::text::excerpt;
use crate::{Invalid, invalid, limits, units};
use minijinja::value::Rest;
use minijinja::{Environment, Value};
use regex::Regex;
use std::sync::LazyLock;

type Function = fn(f64) -> f64;

const FUNCTIONS: [(&str, Function); 8] = [
    ("abs", f64::abs),
    ("ceil", f64::ceil),
    ("exp", f64::exp),
    ("floor", f64::floor),
    ("log", f64::ln),
    ("log2", f64::log2),
    ("log10", f64::log10),
    ("sqrt", f64::sqrt),
];
const KEYWORDS: [&str; 7] = ["and", "or", "not", "if", "else", "true", "false"];
/// The parser recurses for each bracket.
const DEPTH: usize = 16;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::empty();
    for (name, function) in FUNCTIONS {
        environment.add_function(name, move |number: f64| function(number));
    }
    for (name, pick) in [("min", f64::min as fn(f64, f64) -> f64), ("max", f64::max)] {
        environment
            .add_function(name, move |first: f64, rest: Rest<f64>| rest.iter().copied().fold(first, pick));
    }
    environment
});

static TOKEN: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    Regex::new(concat!(
        r"(?<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\w*)|\{(?<braced>[^{}]*)\}|(?<word>\w+)(?<call>\s*\()?",
        r"|\*\*|&&|\|\||[<>=!]=|\S"
    ))
});

pub struct Expression {
    /// In lower case.
    names: Vec<String>,
    compiled: minijinja::Expression<'static, 'static>,
}

/// Whether an expression would take this word for something other than a name.
pub fn is_keyword(word: &str) -> bool {
    KEYWORDS.contains(&word)
}

fn number(text: &str) -> Result<f64, Invalid> {
    // A small `m` is more likely to mean minutes than mebibytes.
    let size = || text.contains(|c: char| c.is_ascii_uppercase()).then(|| units::parse_size(text).ok())?;
    match text.parse::<f64>().ok().or_else(|| Some(size()? as f64)) {
        Some(number) if number.is_finite() => Ok(number),
        _ => invalid!("{} is not a number; write it like 2.5, 1e6 or 10G", excerpt(text)),
    }
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        Self::compile(text)
            .map_err(|error| error.within(format_args!("the expression \"{}\"", excerpt(text))))
    }

    fn compile(text: &str) -> Result<Self, Invalid> {
        if text.len() > limits::EXPRESSION_BYTES {
            invalid!("it passes the limit of {} bytes", limits::EXPRESSION_BYTES);
        }
        // For each open bracket, whether it is that of a function.
        let (mut names, mut words, mut brackets) = (Vec::<String>::new(), Vec::<String>::new(), Vec::new());
        let mut variable = |name: &str| {
            let name = name.trim().to_lowercase();
            let position = names.iter().position(|known| *known == name).unwrap_or(names.len());
            names.extend((position == names.len()).then_some(name));
            format!("v{position}")
        };
        for token in TOKEN.as_ref().map_err(|error| Invalid(error.to_string()))?.captures_iter(text) {
            let group = |name| token.name(name).map(|found| found.as_str());
            let (word, previous) =
                (group("word").map(str::to_lowercase), words.last().map_or("(", String::as_str));
            let follows_operand = previous.starts_with(|c: char| c == 'v' || c == ')' || c.is_ascii_digit());
            let translated = match (&token[0], word.as_deref()) {
                _ if let Some(digits) = group("number") => format!("{:?}", number(digits)?),
                _ if let Some(name) = group("braced") => variable(name),
                (_, Some(word)) if is_keyword(word) => word.into(),
                (_, Some(word)) if group("call").is_none() => variable(word),
                (_, Some(word @ ("min" | "max"))) => word.into(),
                (_, Some(word)) if FUNCTIONS.iter().any(|(name, _)| *name == word) => word.into(),
                (_, Some(word)) => invalid!(
                    "there is no function {}; there are min, max, {}",
                    excerpt(word),
                    FUNCTIONS.map(|(name, _)| name).join(", ")
                ),
                ("^", _) => "**".into(),
                ("&&", _) => "and".into(),
                ("||", _) => "or".into(),
                ("!", _) => "not".into(),
                // MiniJinja would read `-x^2` as `(-x)^2`.
                ("-", _) if !follows_operand && !matches!(previous, "/" | "%" | "**") => "-1.0 *".into(),
                // Either would make a list, which can be multiplied to any size.
                (",", _) if brackets.last() != Some(&true) => {
                    invalid!("a comma stands only between the arguments of a function")
                }
                (")", _) if previous == "(" => invalid!("its brackets are empty"),
                ("(", _) if follows_operand => invalid!("an operator is missing before a bracket"),
                (
                    sign @ ("+" | "-" | "*" | "/" | "%" | "**" | "(" | ")" | "," | "<" | ">" | "<=" | ">="
                    | "==" | "!="),
                    _,
                ) => sign.into(),
                ("=", _) => invalid!("to compare, write =="),
                (other, _) => invalid!(
                    "{other} has no meaning; it holds numbers, names, + - * / % ^, comparisons, and, or and not"
                ),
            };
            brackets.extend(
                (translated == "(" || group("call").is_some())
                    .then(|| group("word").is_some_and(|word| !is_keyword(&word.to_lowercase()))),
            );
            brackets.pop_if(|_| translated == ")");
            if brackets.len() > DEPTH {
                invalid!("its brackets are nested more than {DEPTH} deep");
            }
            words.push(translated);
            words.extend(group("call").map(|_| "(".into()));
        }
        let compiled = ENVIRONMENT.compile_expression_owned(words.join(" ")).map_err(|_| {
            Invalid(
                "it is incomplete, or an operator is missing; write it like n^2 * steps or load < 2".into(),
            )
        })?;
        // With every name at 1 only a fault of the expression itself can show, such as a list or a wrong number of arguments.
        let expression = Self { names, compiled };
        match expression.run(|_| Some(1.0)) {
            Some(Ok(value)) if as_number(&value).is_none() => invalid!("it does not come to one number"),
            Some(Err(error)) if error.kind() != minijinja::ErrorKind::InvalidOperation => {
                invalid!("a function has too many or too few arguments")
            }
            _ => Ok(expression),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    fn run(&self, lookup: impl Fn(&str) -> Option<f64>) -> Option<Result<Value, minijinja::Error>> {
        let values =
            self.names().enumerate().map(|(position, name)| Some((format!("v{position}"), lookup(name)?)));
        Some(self.compiled.eval(Value::from_pairs(values.collect::<Option<Vec<_>>>()?)))
    }

    /// A condition is 1 if it holds, and else 0. None if any name is unknown, or the result is no finite number.
    pub fn value(&self, lookup: impl Fn(&str) -> Option<f64>) -> Option<f64> {
        as_number(&self.run(lookup)?.ok()?).filter(|number| number.is_finite())
    }
}

fn as_number(value: &Value) -> Option<f64> {
    match value.kind() {
        minijinja::value::ValueKind::Bool => Some(u8::from(value.is_true()).into()),
        _ => f64::try_from(value.clone()).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Option<f64> {
        let known = [("n", 3.0), ("order", 2.0), ("", 10.0), ("read length", 5.0)];
        Expression::parse(text)
            .unwrap()
            .value(|name| known.iter().find(|(known, _)| *known == name).map(|(_, number)| *number))
    }

    #[test]
    fn it_calculates_as_on_paper() {
        for (text, expected) in [
            ("n^2 * order", 18.0),
            ("N ** 2", 9.0),
            ("-n^2", -9.0),
            ("1 - -n^2", 10.0),
            ("2^-1 + 1/2", 1.0),
            ("6 / -n", -2.0),
            ("{} * {n} + {read length}", 35.0),
            ("max(n, 7, order) + min(n) + log2(8) + sqrt(4)", 15.0),
            ("2K + 1e3 + .5", 3048.5),
            ("n > 2 and not (order == 3) && !(n < 1) || false", 1.0),
            ("1 < n < 2", 0.0),
            ("10 if n > 5 else 20", 20.0),
            ("(n > 2) * 4 + 7 % 4", 7.0),
        ] {
            assert_eq!(value(text), Some(expected), "{text}");
        }
    }

    #[test]
    fn what_is_unknown_is_never_zero() {
        for text in ["missing", "not (missing > 1)", "n / (order - 2)", "log(n - 3)", "sqrt(-n)", "9^9^9^9"] {
            assert_eq!(value(text), None, "{text}");
        }
    }

    #[test]
    fn anything_but_arithmetic_is_refused() {
        let (deep, long) = (format!("{}1{}", "(".repeat(99), ")".repeat(99)), "1+".repeat(999) + "1");
        for (text, cause) in [
            ("", "incomplete"),
            ("n +", "incomplete"),
            ("n order", "operator is missing"),
            ("2(n)", "operator is missing"),
            ("n = 3", "write =="),
            ("'a' * 9", "has no meaning"),
            ("n.x", "has no meaning"),
            ("range(9)", "no function range"),
            ("sqrt(1, 2)", "arguments"),
            ("(1, 2)", "comma"),
            ("((1,) * n,) * n == 1", "comma"),
            ("min((1, 2))", "comma"),
            ("not (1, 2)", "comma"),
            ("() * n", "empty"),
            ("5m", "not a number"),
            (&deep, "nested"),
            (&long, "limit"),
        ] {
            let refusal = Expression::parse(text).err().unwrap_or_else(|| panic!("{text} is accepted"));
            assert!(refusal.0.contains(cause), "{text}: {refusal}");
        }
        for longest in
            ["-".repeat(limits::EXPRESSION_BYTES - 1) + "1", "!".repeat(limits::EXPRESSION_BYTES - 1) + "1"]
        {
            assert!(Expression::parse(&longest).is_err() || value(&longest).is_some());
        }
    }
}
