//! Shortens a description that is too large, by turning the inputs that go into one folder into one input.

use super::Uploads;
use crate::failure::Result;
use space_client::{JobSpec, Source};
use space_model::limits;
use space_model::spec::{Creation, Input, Tree, TreeEntry};

/// The first folder in a plain input's name, and the path below it.
fn place(input: &Input) -> Option<(&str, &str)> {
    let is_plain = input.creation == Creation::Overwrite
        && !input.delete
        && input.replace.is_empty()
        && !input.name.contains('{')
        && matches!(
            input.source.parse(),
            Ok(Source::File { .. } | Source::Tree { .. } | Source::Inline { .. })
        );
    let (folder, below) = input.name.trim_start_matches("./").split_once('/').filter(|_| is_plain)?;
    let is_name = |part: &str| !matches!(part, "" | "." | "..");
    (is_name(folder) && below.split('/').all(is_name)).then_some((folder, below))
}

/// None if one of them is a folder that only the server knows, or an empty one.
fn as_tree(inputs: &[Input], uploads: &Uploads) -> Option<Tree> {
    let mut tree = Tree::new();
    for input in inputs {
        let (_, below) = place(input)?;
        match input.source.parse().ok()? {
            Source::Tree { hash } => {
                let inner = uploads.tree(&hash).filter(|inner| !inner.is_empty())?;
                tree.extend(inner.into_iter().map(|(name, entry)| (format!("{below}/{name}"), entry)));
            }
            _ => _ = tree.insert(below.into(), TreeEntry::File(input.source.clone())),
        }
    }
    Some(tree)
}

/// The job gets the same files. A description that fits stays as it is, so that its key still matches.
pub async fn fold_inputs(spec: &mut JobSpec, uploads: &mut Uploads) -> Result {
    if spec.weight() <= limits::SPEC_BYTES {
        return Ok(());
    }
    // Afterwards, two inputs with one name would no longer show.
    spec.check_files()?;
    let folder_of = |input: &Input| place(input).map(|(folder, _)| folder.to_owned());
    let mut folded = Vec::new();
    // Only neighbours are joined, since a later input overwrites an earlier one.
    for inputs in spec.inputs.chunk_by(|one, next| folder_of(one) == folder_of(next)) {
        match folder_of(&inputs[0])
            .filter(|_| inputs.len() > 1)
            .and_then(|name| Some((name, as_tree(inputs, uploads)?)))
        {
            Some((name, tree)) => {
                let mut input = Input::new(&name, uploads.add_tree(&tree, name.as_ref()).await?.to_string());
                // Like the single files, it adds to other inputs in that folder and replaces none.
                input.creation = Creation::Append;
                folded.push(input);
            }
            None => folded.extend_from_slice(inputs),
        }
    }
    spec.inputs = folded;
    Ok(())
}
