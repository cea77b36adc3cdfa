//! Shrinks a job description that is too large, by merging the inputs that go into one folder into a single input.

use super::uploads::Uploads;
use crate::Result;
use crate::{JobSpec, Source};

use space_model::spec::{Creation, Input, Tree, TreeEntry};

/// Splits a plain input's name into its top folder and the rest, as in `db` and `x/a.fa`. None if it cannot be merged.
fn place(input: &Input) -> Option<(&str, &str)> {
    let is_plain = input.creation == Creation::Overwrite
        && !input.delete
        && input.replace.is_empty()
        && !input.name.contains('{')
        && !input.name.starts_with(space_model::spec::ENVIRONMENT_FILES)
        && matches!(
            input.source.parse(),
            Ok(Source::File { .. } | Source::Tree { .. } | Source::Inline { .. })
        );
    let (folder, below) = input.name.trim_start_matches("./").split_once('/').filter(|_| is_plain)?;
    let is_name = |part: &str| !matches!(part, "" | "." | "..");
    (is_name(folder) && below.split('/').all(is_name)).then_some((folder, below))
}

/// Merges inputs into one tree. Returns None if one of them is an empty folder, or a folder that only the server has.
fn as_tree(inputs: &[Input], uploads: &Uploads) -> Option<Tree> {
    let mut tree = Tree::new();
    for input in inputs {
        let (_, below) = place(input)?;
        match input.source.parse().ok()? {
            Source::Tree { hash, .. } => {
                let inner = uploads.tree(&hash).filter(|inner| !inner.is_empty())?;
                tree.extend(inner.into_iter().map(|(name, entry)| (format!("{below}/{name}"), entry)));
            }
            _ => _ = tree.insert(below.into(), TreeEntry::File(input.source.clone())),
        }
    }
    Some(tree)
}

/// Merges inputs without changing the files that the job gets. A description within the size limit is left as it is, so that
/// resubmitting it under the same key still matches.
pub async fn fold_inputs(spec: &mut JobSpec, uploads: &mut Uploads) -> Result<()> {
    if spec.check_spec_size().is_ok() {
        return Ok(());
    }
    // Check for duplicate input names now, because merging would hide them.
    spec.check_files()?;
    let folder_of = |input: &Input| place(input).map(|(folder, _)| folder.to_owned());
    let mut folded = Vec::new();
    // Only neighbours are joined, since a later input overwrites an earlier one.
    for inputs in spec.files.inputs.chunk_by(|one, next| folder_of(one) == folder_of(next)) {
        match folder_of(&inputs[0])
            .filter(|_| inputs.len() > 1)
            .and_then(|name| Some((name, as_tree(inputs, uploads)?)))
        {
            Some((name, tree)) => {
                let mut input = Input::new(&name, uploads.add_tree(&tree, name.as_ref()).await?.to_string());
                // As with the single files, other inputs in that folder are kept and not replaced.
                input.creation = Creation::Append;
                folded.push(input);
            }
            None => folded.extend_from_slice(inputs),
        }
    }
    spec.files.inputs = folded;
    Ok(())
}
