//! Implements `space graph`, which prints a workflow in Graphviz's DOT language.

use super::Context;
use crate::failure::{ErrorContext, Result, usage};
use crate::terminal::{PROCESS, printable};
use clap::Args;
use space_client::submission::read_workflow;
use space_client::{Edge, StepList, StepStatus, When};
use space_model::text::counted;
use std::path::Path;

#[derive(Args)]
pub struct Graph {
    /// A batch (12), "last", or a workflow's file, which needs no server
    #[arg(value_name = "ID|FILE")]
    what: String,
}

/// Quotes and escapes a text as a DOT string.
fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(text).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;"))
}

fn node(step: &StepStatus, is_submitted: bool) -> String {
    let size = match step.jobs {
        _ if !step.first_of.is_empty() => None,
        _ if step.fans_out => Some("fans out".into()),
        1 => None,
        jobs if is_submitted => Some(format!("{} of {} succeeded", step.succeeded, counted(jobs, "job"))),
        jobs => Some(counted(jobs, "job")),
    };
    let fill = match step {
        _ if !is_submitted => "white",
        StepStatus { failed: 1.., .. } => "lightpink",
        StepStatus { submitted: 1.., .. } | StepStatus { new: 1.., .. } => "lightskyblue",
        StepStatus { waiting: 1.., .. } | StepStatus { jobs: 0, .. } => "white",
        _ if step.succeeded == step.jobs => "palegreen",
        _ => "lightgrey",
    };
    let name = quoted(&step.name);
    let label =
        size.map(|size| format!(", label={}\\n{size}\"", &name[..name.len() - 1])).unwrap_or_default();
    let shape = if step.first_of.is_empty() { "" } else { ", shape=diamond" };
    format!("  {name} [fillcolor={fill}{shape}{label}];")
}

fn arrow(edge: &Edge, to: &str, is_each: bool) -> String {
    let when = (edge.when != When::Success).then(|| edge.when.to_string());
    let style = if when.is_some() { ", style=dashed" } else { "" };
    let words: Vec<String> = is_each.then(|| "each".into()).into_iter().chain(when).collect();
    let label = if words.is_empty() {
        String::new()
    } else {
        format!(" [label={}{style}]", quoted(&words.join(", ")))
    };
    format!("  {} -> {}{label};", quoted(&edge.from), quoted(to))
}

fn lines(list: &StepList, is_submitted: bool) -> impl Iterator<Item = String> {
    let steps = list.steps.iter().flat_map(move |step| {
        let is_first = step.after.is_empty() && step.after_each.is_empty() && step.first_of.is_empty();
        let outer = |edges: &'_ [Edge]| if is_first { edges.to_vec() } else { Vec::new() };
        let whole = [outer(&list.after), step.after.clone(), step.first_of.clone()].concat().into_iter();
        let each = [outer(&list.after_each), step.after_each.clone()].concat().into_iter();
        let arrows = whole.map(|edge| arrow(&edge, &step.name, false));
        std::iter::once(node(step, is_submitted))
            .chain(arrows)
            .chain(each.map(|edge| arrow(&edge, &step.name, true)))
    });
    let head = ["digraph workflow {", "  node [shape=box, style=\"rounded,filled\", fillcolor=white];"];
    head.map(String::from).into_iter().chain(steps).chain(["}".into()])
}

impl Graph {
    pub async fn run(self, context: &mut Context) -> Result {
        let file = Path::new(&self.what);
        let id = self.what.parse().ok().filter(|id| match id {
            space_client::Id::Named(name) => {
                !file.exists() && !name.contains('/') && file.extension().is_none()
            }
            _ => true,
        });
        let list = match &id {
            Some(id) => context.connect.client()?.steps(space_client::Id::clone(id)).await?,
            None if file != "-" && !file.exists() => usage!("{} is neither a batch nor a file", self.what),
            None => {
                let step = |stage: space_model::workflow::CompiledStep| {
                    let (name, jobs, fans_out) =
                        (stage.node.name.clone(), stage.node.jobs, stage.node.fan.is_some());
                    StepStatus { name, jobs, fans_out, ..StepStatus::default() }.with_edges_of(&stage.node)
                };
                let stages = read_workflow(file, &PROCESS).await?.compile().within(&self.what)?;
                StepList { steps: stages.into_iter().map(step).collect(), ..StepList::default() }
            }
        };
        if context.json {
            return list.steps.iter().try_for_each(|step| context.out.json(step));
        }
        lines(&list, id.is_some()).try_for_each(|line| context.out.line(line))
    }
}
