//! Makes a `--cwd` with placeholders absolute, unless it starts with a placeholder whose values are absolute already.

use super::context::Context;
use super::draft::Draft;
use crate::Axis;
use crate::error::{ErrorContext, Result};
use space_model::invalid;
use space_model::spec::{Bindings, Values, braced};
use std::collections::BTreeSet;

/// Contains true if some value of the placeholder is an absolute path, and false if some value is relative.
fn kinds(sweep: &[Axis], placeholder: &str) -> BTreeSet<bool> {
    let dummy = Axis::dummy_value(sweep);
    let mut kinds = BTreeSet::new();
    for axis in sweep {
        let Values::List(cells) = &axis.values else { continue };
        for row in cells.chunks(axis.names.len()) {
            let values = axis.names.iter().cloned().zip(row.iter().cloned()).chain(dummy.clone());
            let Some(is_absolute) =
                Bindings::new(0, values.collect()).lookup(placeholder).map(|value| value.starts_with('/'))
            else {
                break;
            };
            kinds.insert(is_absolute);
        }
    }
    kinds
}

pub fn make_absolute(draft: &mut Draft, context: &Context) -> Result<()> {
    let Some(cwd) =
        draft.spec.command.cwd.as_ref().filter(|cwd| draft.has_typed_cwd && !cwd.starts_with('/'))
    else {
        return Ok(());
    };
    let first = braced(cwd).next().filter(|(at, _)| *at == 0);
    let kinds = first.map(|(_, placeholder)| kinds(&draft.spec.sweep, placeholder)).unwrap_or_default();
    if kinds.len() > 1 {
        invalid!(
            "--cwd {cwd} is an absolute path for some jobs and a relative one for others; write all alike"
        );
    } else if !kinds.contains(&true) {
        let here = context.real_folder().within("--cwd")?;
        draft.spec.command.cwd = Some(format!("{}/{cwd}", here.display()));
    }
    Ok(())
}
