//! Takes drafts through the steps that make them finished job descriptions.

use super::context::Context;
use super::draft::{Draft, LaterValues};
use super::options::{JobOptions, Settings};
use super::sources::{self, Source};
use super::sweeps::SweepAxes;
use super::uploads::Uploads;
use super::{braces, folding, inputs, services, settings, working_folder};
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
    drafts.iter_mut().try_for_each(|draft| apply_settings(draft, options, context))?;
    for draft in &mut drafts {
        services::look_up(draft, uploads).await?;
    }
    let sources = sources::read(options, &drafts, context, uploads)?;
    add_sweeps(drafts, sources, options, context, uploads).await
}

pub fn apply_settings(draft: &mut Draft, options: &JobOptions, context: &Context) -> Result<()> {
    options.each.apply(draft, context)?;
    options.goal.apply(&mut draft.spec);
    Ok(())
}

pub async fn add_sweeps(
    mut drafts: Vec<Draft>,
    sources: Vec<Source>,
    options: &JobOptions,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<Vec<Draft>> {
    let axes = SweepAxes::new(sources, options, &drafts, context, uploads).await?;
    let copies = std::iter::repeat_n(axes, drafts.len());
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
    for draft in drafts {
        let spec = resolve_one(draft, jobs + 1, settings, context, uploads).await?;
        jobs += spec.count();
        specs.push(spec);
    }
    Ok(specs)
}

/// `first_index` is the index of the draft's first job in the batch.
pub async fn resolve_one(
    mut draft: Draft,
    first_index: u64,
    settings: &Settings,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<JobSpec> {
    draft.quote_code();
    services::bind(&mut draft, context)?;
    braces::check(&mut draft)?;
    working_folder::make_absolute(&mut draft, context)?;
    inputs::resolve(&mut draft, first_index, context, uploads).await?;
    settings::add_alternatives(settings, &mut draft, context, uploads).await?;
    draft.spec.check().within(&draft.origin)?;
    services::check(&draft)?;
    folding::fold_inputs(&mut draft.spec, uploads).await?;
    Ok(draft.spec)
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
