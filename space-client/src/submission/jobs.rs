//! Takes drafts through the steps that make them finished job descriptions.

use super::context::Context;
use super::draft::{Draft, LaterValues};
use super::options::{JobOptions, Settings};
use super::uploads::Uploads;
use super::{braces, folding, inputs, settings, sweeps, working_folder};
use crate::JobSpec;
use crate::error::{ErrorContext, Result};
use space_model::{invalid, limits};

/// Finishes a draft that holds changes to other jobs, and so need not be a whole job.
pub async fn resolve_changes(
    settings: &Settings,
    mut draft: Draft,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<JobSpec> {
    draft.later_values = LaterValues::Possible;
    settings.apply(&mut draft, context)?;
    draft.quote_code();
    working_folder::make_absolute(&mut draft, context)?;
    inputs::resolve(&mut draft, 1, context, uploads).await?;
    settings::add_alternatives(settings, &mut draft, context, uploads).await?;
    folding::fold_inputs(&mut draft.spec, uploads).await?;
    draft.spec.check_changes()?;
    Ok(draft.spec)
}

/// Applies the options' settings and sweeps to the drafts.
pub async fn apply_options(
    mut drafts: Vec<Draft>,
    options: &JobOptions,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<Vec<Draft>> {
    drafts.iter_mut().try_for_each(|draft| options.each.apply(draft, context))?;
    drafts.iter_mut().for_each(|draft| options.goal.apply(&mut draft.spec));
    let copies = std::iter::repeat_n(sweeps::read(options, &drafts, context, uploads).await?, drafts.len());
    let mut jobs = 0u64;
    for (draft, axes) in drafts.iter_mut().zip(copies) {
        axes.add_to(draft)?;
        draft.check()?;
        jobs += draft.spec.count();
        if jobs > limits::JOBS_PER_BATCH {
            invalid!("the batch passes the limit of {} jobs; split it", limits::JOBS_PER_BATCH);
        }
    }
    Ok(drafts)
}

/// Resolves the drafts' inputs, checks the drafts, and returns the finished descriptions.
pub async fn resolve(
    drafts: Vec<Draft>,
    settings: &Settings,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<Vec<JobSpec>> {
    let (mut specs, mut jobs) = (Vec::new(), 0);
    for mut draft in drafts {
        draft.quote_code();
        braces::check(&mut draft)?;
        working_folder::make_absolute(&mut draft, context)?;
        inputs::resolve(&mut draft, jobs + 1, context, uploads).await?;
        settings::add_alternatives(settings, &mut draft, context, uploads).await?;
        draft.spec.check().within(&draft.origin)?;
        folding::fold_inputs(&mut draft.spec, uploads).await?;
        jobs += draft.spec.count();
        specs.push(draft.spec);
    }
    Ok(specs)
}

/// Checks the size limits early. Submitting checks them too, but only after all files have been uploaded.
pub fn check_sizes<'a>(specs: impl IntoIterator<Item = &'a JobSpec>) -> Result<()> {
    let mut longest = 0;
    for spec in specs {
        spec.check_spec_size()?;
        if spec.sweep.is_empty() || spec.count() == 0 {
            continue;
        }
        longest = spec.listed_values().map(String::len).fold(longest, usize::max);
        let braces = spec.max_placeholders();
        if braces * longest > limits::FILLED_BYTES {
            invalid!(
                "with a value of {longest} bytes in each of {braces} braces, a job could pass the limit of {} bytes; pass long values as files",
                limits::FILLED_BYTES
            );
        }
    }
    Ok(())
}
