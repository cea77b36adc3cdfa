//! Adds the outputs of earlier steps to the inputs of a job, when it is handed out.

use crate::error::Result;
use crate::error::damaged;
use crate::files::archives;
use crate::store::Tx;
use crate::table::{Description, JobTable, Step};
use crate::tuples::Rank;
use space_model::limits;
use space_model::spec::{Bindings, Input, JobSpec, Source};
use space_model::workflow::{OutputSelector, Over, Selection, join};
use std::collections::{HashMap, HashSet};

/// Adds the outputs of earlier steps to a job's inputs. The inner error is why it cannot run.
pub fn add_step_inputs(
    table: &JobTable,
    tx: &Tx<'_>,
    rank: Rank,
    Description { spec, bindings, .. }: &mut Description,
) -> Result<Result<(), String>> {
    let batch = table.batch_of(rank)?;
    if let Err(reason) = renew_fanned_file(table, tx, rank, (spec, bindings))? {
        return Ok(Err(reason));
    }
    let Some((graph, step)) =
        batch.workflow().zip(batch.step_at(rank)).filter(|(_, step)| !step.sources.is_empty())
    else {
        return Ok(Ok(()));
    };
    // A retry may have replaced one of these inputs with an input of the job's own.
    let own: HashSet<String> = spec.files.inputs.iter().map(|input| join(&[&input.name])).collect();
    let (mut inputs, mut of_one_job) = (Vec::new(), Vec::new());
    for (flow, (source, is_each)) in step.node.inputs.iter().zip(&step.sources) {
        let Some((leaf, Step { node, vertex, .. })) = graph.leaf(*source) else { continue };
        let name = bindings.fill(&flow.name);
        if own.contains(&join(&[&name])) {
            continue;
        }
        // A step that can stand for either a sweep or a single job uses the sweep's folder layout for both.
        let is_as_sweep = graph.steps.get(*source as usize).is_some_and(|source| source.node.sweeps);
        let name = match OutputSelector::new(&flow.path, bindings) {
            Ok(pick) if is_as_sweep && !node.sweeps => join(&[&name, "1", pick.base()]),
            _ => name,
        };
        match graph.gathered.get(&(leaf, flow.path.clone())) {
            _ if *is_each => of_one_job.push((vertex.counterpart(&step.vertex, rank), name, flow.clone())),
            _ if !node.sweeps => {
                of_one_job.extend(vertex.jobs.clone().take(1).map(|rank| (rank, name.clone(), flow.clone())))
            }
            Some(Ok(_)) if join(&[&name]).is_empty() => {
                return Ok(Err(format!(
                    "the outputs of the sweep {} need a folder; give them a name",
                    node.name
                )));
            }
            Some(Ok(source)) => inputs.push(Input::new(name, source)),
            Some(Err(reason)) => return Ok(Err(reason.clone())),
            None => return Ok(Err(format!("step {} is being run again", node.name))),
        }
    }
    let (mut weight, mut packed) = (spec.weight(), Vec::new());
    for (parent, name, flow) in of_one_job {
        let job = table.view(tx, parent)?.info;
        let (is_due, id) = (job.succeeded() && !flow.optional, job.id.clone());
        let pick = match OutputSelector::new(&flow.path, bindings) {
            Ok(pick) => pick,
            Err(error) => return Ok(Err(error.0)),
        };
        let archives: Vec<String> = archives(&job).map(String::from).collect();
        let picked = pick.from(job);
        let missing = (picked.is_empty() && is_due)
            .then(|| format!("job {id} of step {} has no output {}", flow.step, bindings.fill(&flow.path)));
        if let Some(reason) = missing.clone().filter(|_| archives.is_empty()) {
            return Ok(Err(reason));
        }
        // Only the taker can look into an archive. That is not needed if the path names one file that the result lists.
        for hash in archives.into_iter().filter(|_| !picked.contains_key("")) {
            let selection = Selection::new(&pick, name.clone(), missing.clone());
            let selection = serde_json::to_string(&selection).map_err(damaged)?;
            let label = format!("{} from job {id}", packed.len() + 1);
            packed.push(Input::new(label, Source::Packed { hash, selection }.to_string()));
        }
        for (below, content) in picked {
            let input = Input::new(pick.destination(&name, &below), content.source().to_string());
            weight += input.name.len() + input.source.len();
            inputs.push(input);
        }
        if weight > 2 * limits::PAGE_BYTES {
            return Ok(Err("its inputs from other steps are too many; pack them into an archive".into()));
        }
    }
    let mut sources = HashMap::new();
    let clash = inputs
        .iter()
        .find(|input| sources.insert(&input.name, &input.source).is_some_and(|other| *other != input.source));
    if let Some(Input { name, .. }) = clash {
        return Ok(Err(format!(
            "two different outputs would both be its input {name}; give each step's a folder with =NAME"
        )));
    }
    spec.files.inputs.splice(..0, inputs.into_iter().chain(packed));
    spec.drop_replaced_inputs();
    Ok(Ok(()))
}

/// In a step that has fanned out over files, each job's description names its file by hash. If the job that made the file has
/// run again since, this puts in the new one.
fn renew_fanned_file(
    table: &JobTable,
    tx: &Tx<'_>,
    rank: Rank,
    (spec, bindings): (&mut JobSpec, &Bindings),
) -> Result<Result<(), String>> {
    let batch = table.batch_of(rank)?;
    let source = || {
        let graph = batch.keeping().filter(|_| !batch.details.reopenings.is_empty())?;
        let is_over_files = |step: &&Step| step.node.fan.as_ref().is_some_and(|fan| fan.over == Over::Files);
        let (source, value) =
            (graph.fanned_from(graph.step_at(rank).filter(is_over_files)?)?, bindings.get("")?);
        let name = value.trim_start_matches("./");
        let (position, file) = if source.node.sweeps { name.split_once('/')? } else { ("1", name) };
        let parent = source.vertex.jobs.start().checked_add(position.parse::<u64>().ok()?.checked_sub(1)?)?;
        let old = bindings.get("#output")?;
        let input = spec.files.inputs.iter().position(|input| input.name == value && input.source == old)?;
        (source.vertex.jobs.contains(&parent) && batch.details.reopened.contains(parent))
            .then_some((parent, file, input))
    };
    let Some((parent, file, input)) = source() else { return Ok(Ok(())) };
    let job = table.view(tx, parent)?.info;
    let (id, has_archives) = (job.id.clone(), archives(&job).next().is_some());
    match OutputSelector::Path(file.into()).from(job).remove("") {
        Some(content) => spec.files.inputs[input].source = content.source().to_string(),
        // A new result with another archive would have been refused.
        None if has_archives => {}
        None => return Ok(Err(format!("job {id} was run again, and no longer has the output {file}"))),
    }
    Ok(Ok(()))
}
