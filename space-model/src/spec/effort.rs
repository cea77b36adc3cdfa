//! Checks and evaluates the expression that says how much work a job is.

use super::{Bindings, JobSpec, Values};
use crate::expression::Expression;
use crate::text::excerpt;
use crate::{Invalid, invalid};

const INPUT_BYTES: &str = "input_bytes";

fn number(value: &str) -> Option<f64> {
    crate::template::number(value.trim())
}

/// None if a value is empty, or the expression gives no number above zero.
pub fn effort_of(expression: &Expression, bindings: &Bindings, input_bytes: u64) -> Option<f64> {
    let lookup = |name: &str| match name {
        INPUT_BYTES => Some(input_bytes as f64),
        "#" => Some(bindings.index() as f64),
        _ => number(bindings.get(name)?),
    };
    expression.value(lookup).filter(|effort| *effort > 0.0)
}

impl JobSpec {
    /// Whether jobs of this description may differ in size.
    pub(super) fn has_size(&self) -> bool {
        self.hints.effort.is_some() || !self.files.inputs.is_empty() && self.command.call.is_none()
    }

    pub(super) fn check_effort(&self) -> Result<(), Invalid> {
        self.hints.effort.iter().try_for_each(|text| Expression::parse(text).map(drop))
    }

    /// Refuses an effort that names a value which the sweep lacks, or one that is not a number.
    pub(super) fn check_effort_values(&self) -> Result<(), Invalid> {
        let Some(expression) = self.hints.effort.as_deref().map(Expression::parse).transpose()? else {
            return Ok(());
        };
        let columns = self.sweep.iter().flat_map(|axis| {
            axis.names.iter().enumerate().map(move |(column, name)| (name.to_lowercase(), axis, column))
        });
        let columns: Vec<_> = columns.filter(|(name, ..)| !name.starts_with('#')).collect();
        for wanted in expression.names().filter(|name| !matches!(*name, INPUT_BYTES | "#")) {
            let only = columns.first().filter(|_| wanted.is_empty() && columns.len() == 1);
            let Some((_, axis, column)) = columns.iter().find(|(name, ..)| name == wanted).or(only) else {
                let known: String = columns.iter().map(|(name, ..)| format!("{{{name}}}, ")).collect();
                invalid!(
                    "the effort names {{{}}}, which is no value of these jobs; it can use {known}{{#}} and {INPUT_BYTES}",
                    excerpt(wanted)
                );
            };
            let Values::List(cells) = &axis.values else { continue };
            let mut cells = cells.iter().skip(*column).step_by(axis.names.len());
            if let Some(cell) = cells.find(|cell| !cell.trim().is_empty() && number(cell).is_none()) {
                invalid!(
                    "the effort needs numbers, and {{{}}} has the value \"{}\"; for the size of files use {INPUT_BYTES}",
                    excerpt(wanted),
                    excerpt(cell)
                );
            }
        }
        Ok(())
    }
}
