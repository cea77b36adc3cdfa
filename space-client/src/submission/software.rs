//! Replaces what the user gave as a job's image or environment by what any taker can get, and what cannot change.

use super::context::Context;
use super::uploads::Uploads;
use super::{images, requirement_files};
use crate::{Input, JobSpec, Result};
use space_model::spec::ENVIRONMENT_FILES;

/// The value for the job's description, and the inputs that go with it.
pub type Resolved = (String, Vec<Input>);

pub async fn resolve(spec: &mut JobSpec, context: &Context, uploads: &mut Uploads) -> Result<()> {
    let has_input = |name: &str| spec.files.inputs.iter().any(|input| input.name == name);
    let (field, is_image) = match (&mut spec.command.image, &mut spec.command.environment) {
        (Some(image), _) if !has_input(image) || !image.starts_with(".image.") => (image, true),
        (None, Some(file)) if !has_input(&format!("{ENVIRONMENT_FILES}{file}")) => (file, false),
        _ => return Ok(()),
    };
    // Steps in different folders may name one image, which must then have one digest.
    let key = if context.locate(&*field).exists() { context.locate(&*field) } else { field.as_str().into() };
    let resolved = match uploads.software.get(&key) {
        Some(resolved) => resolved.clone(),
        None if is_image => Box::pin(images::resolve(field, context, uploads)).await?,
        None => Box::pin(requirement_files::resolve(field, context, uploads)).await?,
    };
    uploads.software.insert(key, resolved.clone());
    *field = resolved.0;
    spec.files.inputs.extend(resolved.1);
    Ok(())
}
