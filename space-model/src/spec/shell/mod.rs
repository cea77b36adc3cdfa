//! Substitutes sweep values into shell code so that the shell never runs them as code.
//!
//! A value with special characters is passed in an environment variable, and the code refers to that
//! variable. So the value stays data even if we misjudge the quoting around it. Where Bash evaluates even a
//! variable's content, as in arithmetic, only harmless values are accepted.

mod invocation;
mod syntax;
#[cfg(test)]
mod tests;

use super::placeholders::{Piece, is_plain};
use super::{Bindings, JobSpec, Values, shell_quote};
use crate::{Invalid, invalid, text::excerpt};
use std::collections::BTreeMap;
use std::convert::Infallible;
use syntax::{Edit, Quoting, SLOT, SlotContext};

/// Shell code that has been scanned for its placeholders.
struct ScannedCode<'a> {
    /// Each placeholder is one [`SLOT`] here.
    code: String,
    /// The text between each placeholder's braces.
    names: Vec<&'a str>,
    edits: Vec<(std::ops::Range<usize>, Edit)>,
}

impl<'a> ScannedCode<'a> {
    fn new(text: &'a str, bindings: &'a Bindings) -> Self {
        let (mut code, mut names) = (String::with_capacity(text.len()), Vec::new());
        bindings.pieces(text, |piece| match piece {
            Piece::Text(text) => code.push_str(text),
            Piece::Value(name, _) => {
                code.push(SLOT.into());
                names.push(name);
            }
        });
        let edits = if names.is_empty() { Vec::new() } else { syntax::edits(code.as_bytes()) };
        Self { code, names, edits }
    }

    fn places(&self) -> impl Iterator<Item = (&str, SlotContext)> {
        let places = self.edits.iter().filter_map(|(_, edit)| match edit {
            Edit::Value(place, _) => Some(*place),
            Edit::Text(_) => None,
        });
        self.names.iter().copied().zip(places)
    }

    fn fill(&self, bindings: &Bindings, variables: &mut BTreeMap<String, String>) -> Result<String, Invalid> {
        let (mut out, mut done, mut names) = (String::with_capacity(self.code.len()), 0, self.names.iter());
        for (span, edit) in &self.edits {
            out.push_str(self.code.get(done..span.start).unwrap_or_default());
            done = span.end;
            let place = match edit {
                Edit::Text(text) => {
                    out.push_str(text);
                    continue;
                }
                Edit::Value(place, _) => *place,
            };
            let name = names.next().copied().unwrap_or_default();
            let value = bindings.lookup(name).unwrap_or_default();
            check_value(name, &value, place)?;
            match place {
                SlotContext::Word { quoting, inline } if !(inline && can_inline(&value)) => {
                    let variable = format!("SPACE_VALUE_{}", variables.len() + 1);
                    out.push_str(&match quoting {
                        Quoting::None => format!("\"${{{variable}}}\""),
                        Quoting::Double => format!("${{{variable}}}"),
                        Quoting::Single => format!("'\"${{{variable}}}\"'"),
                        Quoting::Dollar => format!("'\"${{{variable}}}\"$'"),
                    });
                    variables.insert(variable, value.into());
                }
                _ => out.push_str(&value),
            }
        }
        Ok(out + self.code.get(done..).unwrap_or_default())
    }
}

/// Whether the value can be written into the code unquoted.
fn can_inline(value: &str) -> bool {
    let reserved = "case coproc do done elif else esac fi for function if in select then time until while";
    is_plain(value) && !reserved.split(' ').any(|word| word == value)
}

/// Rejects a value that cannot be passed unchanged at this position in the code.
fn check_value(name: &str, value: &str, place: SlotContext) -> Result<(), Invalid> {
    let digits = value.strip_prefix(['-', '+']).unwrap_or(value);
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    let shown = || format!("{{{name}}} is {:?}", excerpt(value));
    match place {
        SlotContext::Arithmetic { .. } if !is_number => invalid!(
            "{} in shell arithmetic, where Bash would evaluate it as code; only whole numbers can stand there",
            shown()
        ),
        SlotContext::Arithmetic { has_base: false } if digits.len() > 1 && digits.starts_with('0') => {
            invalid!(
                "{} in shell arithmetic, where Bash would read it as octal; write 10#{{{name}}}",
                shown()
            )
        }
        SlotContext::Bare(what) if !can_inline(value) => invalid!(
            "{} in {what}, where it cannot be quoted; pass it with --env V={{{name}}} and use \"$V\"",
            shown()
        ),
        SlotContext::Nowhere(what) => {
            invalid!("{{{name}}} cannot stand in {what}; for the text itself, write {{{{{name}}}}}")
        }
        _ => Ok(()),
    }
}

impl Bindings {
    /// Fills the placeholders in shell code. Values that are passed as variables are added to `variables`.
    pub(super) fn fill_shell(&self, code: &str, variables: &mut BTreeMap<String, String>) -> String {
        if self.predates_escapes {
            let mut are_plain = true;
            self.pieces(code, |piece| {
                are_plain &= !matches!(piece, Piece::Value(_, value) if !is_plain(&value))
            });
            if are_plain {
                return self.fill(code);
            }
        }
        // A command changed for a rerun was not checked against the values, so a rejected value must fail the job.
        ScannedCode::new(code, self)
            .fill(self, variables)
            .unwrap_or_else(|refusal| format!("printf '%s\\n' {} >&2; exit 2", shell_quote(&refusal.0)))
    }
}

impl JobSpec {
    /// Rejects a sweep if one of its values cannot be passed unchanged to its shell code.
    pub(super) fn check_shell_code(&self) -> Result<(), Invalid> {
        let specs = std::iter::once(self).chain(self.alternatives()).filter(|_| !self.sweep.is_empty());
        let mut codes = specs.flat_map(|spec| {
            let is_quoted = spec.quoted_arguments();
            let quoted =
                spec.command.arguments.iter().enumerate().filter(move |(position, _)| is_quoted(*position));
            spec.command.setup.iter().chain(&spec.recovery.undo).chain(quoted.map(|(_, code)| code))
        });
        codes.try_for_each(|code| self.check_values_in(code))
    }

    /// Each placeholder depends on one axis, so the axes are checked one at a time, with all other values set to 1.
    fn check_values_in(&self, code: &str) -> Result<(), Invalid> {
        let names = self.sweep.iter().flat_map(|axis| &axis.names);
        let ones: Vec<_> = names.map(|name| (name.clone(), "1".to_owned())).collect();
        let all_ones = Bindings::new(1, ones.clone());
        let template = ScannedCode::new(code, &all_ones);
        let strict: Vec<_> =
            template.places().filter(|(_, place)| !matches!(place, SlotContext::Word { .. })).collect();
        let admit_all = |bindings: &Bindings| {
            strict.iter().try_for_each(|(name, place)| {
                check_value(name, &bindings.lookup(name).unwrap_or_default(), *place)
            })
        };
        admit_all(&all_ones)?;
        let mut first = 0;
        for axis in self.sweep.iter().filter(|_| !strict.is_empty()) {
            // For a range it is enough to check both ends, since the shortest numbers, which get zero
            // padding, are at one of them.
            let step = if matches!(axis.values, Values::List(_)) { 1 } else { axis.len().max(2) - 1 };
            for row in (0..axis.len()).step_by(step as usize) {
                let Ok(cells) = axis.row::<Infallible>(row, &mut |_| Ok("1".into()));
                let mut values = ones.clone();
                values[first..].iter_mut().zip(cells).for_each(|((_, value), cell)| *value = cell);
                admit_all(&Bindings::new(1, values))?;
            }
            first += axis.names.len();
        }
        Ok(())
    }
}
