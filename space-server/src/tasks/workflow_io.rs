//! Runs the workflows' I/O tasks, which read or write files between two steps.

use crate::blobs::outputs::{Outputs, collect, store_tree};
use crate::blocking::blocking;
use crate::registry::{NamedSpace, Registry};
use space_core::caller::Caller;
use space_core::error::{Kind, Result, refuse};
use space_core::jobs::{IoKind, IoResult, IoTask, PreparedPage};
use space_core::state_machine::{BackgroundTask, NextIoTask};
use space_model::id::Id;
use space_model::job::Content;
use space_model::list::ListDecoder;
use space_model::page::PagePacker;
use space_model::spec::Bindings;
use space_model::workflow::{Fan, OutputSelector, Over, join};
use space_model::{limits, units};
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

/// How long to wait before retrying an I/O task that failed on storage.
const PAUSE: Duration = Duration::from_secs(2);

/// Collects a step's outputs. In a sweep each job gets a folder, whose number is zero-padded so that names sort in job order.
async fn outputs(space: &NamedSpace, io_task: &IoTask) -> Result<Outputs> {
    let (pick, (first, last)) =
        (OutputSelector::new(&io_task.path, &Bindings::default())?, io_task.indexes.clone().into_inner());
    if io_task.indexes.is_empty() {
        return Ok(Outputs::new());
    }
    let width = (last - first + 1).to_string().len();
    let name = |job: space_model::job::JobInfo| {
        let folder =
            if io_task.is_sweep { format!("{:0width$}", job.index - first + 1) } else { String::new() };
        let (id, step, is_due) = (job.id.clone(), job.step.clone().unwrap_or_default(), job.succeeded());
        let picked = pick.from(job);
        if picked.is_empty() && is_due && matches!(pick, OutputSelector::Path(_)) {
            refuse!(NotFound, "job {id} of step {step} has no output {}", io_task.path);
        }
        Ok(picked
            .into_iter()
            .map(|(name, content)| (join(&[&folder, pick.base(), &name]), content))
            .collect())
    };
    collect(
        &space.engine,
        &space.files,
        &Caller::admin(),
        (Id::Range(io_task.batch, io_task.indexes.clone()), &pick),
        name,
    )
    .await
}

fn too_much<T>(fan: &Fan) -> Result<T> {
    refuse!(
        TooLarge,
        "a step fans out into at most {} jobs, whose values take at most {}; let {} make fewer and larger pieces",
        limits::FAN_JOBS,
        units::format_size(limits::FAN_BYTES as u64),
        fan.step
    );
}

fn values(space: &NamedSpace, fan: &Fan, outputs: Outputs) -> Result<Vec<String>> {
    // A program would take a leading dash for an option.
    let as_value = |name: String| if name.starts_with('-') { format!("./{name}") } else { name };
    let mut cells = Vec::new();
    if fan.over == Over::Lines
        && outputs.values().map(|content| content.size).sum::<u64>() > limits::FAN_BYTES as u64
    {
        return too_much(fan);
    }
    for (name, content) in outputs {
        match fan.over {
            Over::Files => cells.extend([as_value(name), content.source().to_string()]),
            Over::Lines => {
                let Content { hash, data, dropped, .. } = content;
                if dropped > 0 {
                    refuse!(
                        Invalid,
                        "{name} of step {} was cut at its taker's limit, so it lacks lines",
                        fan.step
                    );
                }
                let mut bytes = data.map(Vec::from).unwrap_or_default();
                if let Some(hash) = hash {
                    let read = space
                        .files
                        .open(&hash)?
                        .read_all()?
                        .take(limits::FAN_BYTES as u64)
                        .read_to_end(&mut bytes);
                    read.map_err(|error| Kind::Files.because(error.to_string()))?;
                }
                let mut list = ListDecoder::new(fan.encoding.as_deref(), fan.null)?;
                let mut add = |_, value: &str| {
                    cells.extend((cells.len() as u64 <= limits::FAN_JOBS).then(|| value.to_owned()))
                };
                list.push(&bytes, &mut add)
                    .and_then(|()| list.finish(add))
                    .map_err(|error| error.within(&name))?;
            }
            _ => cells.push(as_value(name)),
        }
        if cells.len() as u64 > 2 * limits::FAN_JOBS {
            return too_much(fan);
        }
    }
    Ok(cells)
}

fn list(space: &NamedSpace, fan: &Fan, outputs: Outputs, values_before: u64) -> Result<Vec<PreparedPage>> {
    let spec = fan.sweep(values(space, fan, outputs)?);
    if spec.count() > limits::FAN_JOBS || spec.size_with_values() > 2 * limits::FAN_BYTES {
        return too_much(fan);
    }
    PreparedPage::pack(PagePacker::appending_after(values_before), [spec], Vec::new())
}

async fn carry_out(space: &Arc<NamedSpace>, io_task: &IoTask) -> Result<IoResult> {
    let (outputs, space, io_kind) = (outputs(space, io_task).await?, space.clone(), io_task.io_kind.clone());
    blocking(move || match io_kind {
        IoKind::Gather => store_tree(&space.files, outputs).map(IoResult::Gathered),
        IoKind::List(fan, values) => list(&space, &fan, outputs, values).map(IoResult::Listed),
    })
    .await
}

/// Runs only one I/O task, so that the spaces take turns.
async fn run_io_task(space: &Arc<NamedSpace>) -> Result<()> {
    let Some(io_task) = space.engine.call_as_admin(NextIoTask(None)).await? else { return Ok(()) };
    let io_result = match carry_out(space, &io_task).await {
        Err(error)
            if matches!(error.kind, Kind::Invalid | Kind::NotFound | Kind::Conflict | Kind::TooLarge) =>
        {
            IoResult::Failed(error.detail)
        }
        io_result => io_result?,
    };
    let stored = if let IoResult::Gathered(file) = &io_result { Some(file.hash.clone()) } else { None };
    let granting = space.granting.read().await;
    space.engine.call_as_admin(NextIoTask(Some((io_task, io_result)))).await?;
    drop(granting);
    let files = space.files.clone();
    blocking(move || files.unpin(stored)).await
}

/// Runs for ever.
pub async fn run(registry: &Arc<Registry>) {
    let mut pauses = std::collections::HashMap::<u32, tokio_util::sync::CancellationToken>::new();
    loop {
        pauses.retain(|_, pause| !pause.is_cancelled());
        let mut spaces = registry.all();
        spaces.retain(|space| {
            !pauses.contains_key(&space.number) && space.engine.take(BackgroundTask::WorkflowIo)
        });
        for space in spaces {
            if let Err(error) = run_io_task(&space).await {
                let paused = pauses.entry(space.number).or_default().clone();
                tracing::warn!(space = space.name, "a workflow's next step cannot be prepared yet: {error}");
                tokio::spawn(async move {
                    tokio::time::sleep(PAUSE).await;
                    paused.cancel();
                    space.engine.wake();
                });
            }
        }
        registry.signals.wait_for_work(BackgroundTask::WorkflowIo).await;
    }
}
