//! Reads a `<Workflow>` document.

use super::{Edge, Fan, Flow, Over, Repeat, Step, When, Workflow};
use crate::units::parse_duration;
use crate::xml::Element;
use crate::{Invalid, invalid, jsdl, text::excerpt};

/// Returns the values of these attributes. The first is required, and any attribute that is not listed is an error.
fn attributes<'a, const N: usize>(element: &'a Element, names: [&str; N]) -> Result<[&'a str; N], Invalid> {
    let mut own = element.attributes.iter().filter(|attribute| attribute.name.namespace.is_empty());
    if element.attribute(names[0]).is_none() || own.any(|attribute| !names.contains(&&*attribute.name.local))
    {
        invalid!(
            "<{}> needs the attribute {}, and takes only {}",
            element.local(),
            names[0],
            names.join(", ")
        );
    }
    Ok(names.map(|name| element.attribute(name).unwrap_or_default().trim()))
}

fn when(text: &str) -> Result<Option<When>, Invalid> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

fn edge(element: &Element) -> Result<Edge, Invalid> {
    let [step, on] = attributes(element, ["step", "on"])?;
    Ok(Edge::new(step, when(on)?.unwrap_or_default()))
}

fn add(step: &mut Step, child: &Element, jobs: &mut jsdl::Jobs) -> Result<(), Invalid> {
    match child.local() {
        "After" => step.after.push(edge(child)?),
        "AfterEach" => step.after_each.push(edge(child)?),
        "FirstOf" => step.first_of.push(edge(child)?),
        local @ ("Input" | "PreviousInput") => {
            let [from, path, name] = attributes(child, ["step", "path", "name"])?;
            step.inputs.push(Flow { previous: local != "Input", ..Flow::new(from, path, name) });
        }
        "EachLine" if step.fan.is_none() => {
            let [from, path, encoding, null] = attributes(child, ["step", "path", "encoding", "null"])?;
            let null = match null {
                "true" | "1" => true,
                "false" | "0" | "" => false,
                other => invalid!("null is true or false, and not \"{}\"", excerpt(other)),
            };
            let encoding = Some(encoding.to_owned()).filter(|name| !name.is_empty());
            step.fan = Some(Fan { encoding, null, ..Fan::new(from, path, Over::Lines) });
        }
        "EachFile" if step.fan.is_none() => {
            let [from, path] = attributes(child, ["step", "path"])?;
            step.fan = Some(Fan::new(from, path, Over::Files));
        }
        "Repeat" if step.repeat.is_none() => {
            let [rounds, until, from] = attributes(child, ["rounds", "until", "from"])?;
            let Ok(rounds) = rounds.parse() else {
                invalid!("\"{}\" is not a number of rounds", excerpt(rounds))
            };
            let from = Some(from.to_owned()).filter(|from| !from.is_empty());
            step.repeat = Some(Repeat { rounds, until: when(until)?, from });
        }
        "JobDefinition" => {
            jobs.add(child)?;
            step.jobs.append(&mut jobs.specs);
        }
        other => invalid!(
            "<{}> is not understood here; a step holds JobDefinition, After, AfterEach, FirstOf, Input and PreviousInput, at most one EachLine or EachFile, and at most one Repeat",
            excerpt(other)
        ),
    }
    Ok(())
}

pub fn read(root: &Element) -> Result<(Workflow, Vec<String>), Invalid> {
    let (mut workflow, mut jobs) = (Workflow::new(), jsdl::Jobs::default());
    let known = Workflow::ATTRIBUTES;
    let mut own =
        root.attributes.iter().map(|attribute| &attribute.name).filter(|name| name.namespace.is_empty());
    if let Some(name) = own.find(|name| !known.contains(&&*name.local)) {
        invalid!("<Workflow> has no attribute {}; it takes {}", excerpt(&name.local), known.join(", "));
    }
    for element in &root.children {
        if element.local() != "Step" {
            invalid!("a <Workflow> holds only <Step>, and not <{}>", excerpt(element.local()));
        }
        let [name, estimate, keep] = attributes(element, ["name", "estimate", "keep"])?;
        let within = |error: Invalid| error.within(format_args!("step {}", excerpt(name)));
        let estimate =
            (!estimate.is_empty()).then(|| parse_duration(estimate)).transpose().map_err(within)?;
        let keep = if keep.is_empty() { Default::default() } else { keep.parse().map_err(within)? };
        let mut step = Step { name: name.into(), estimate, keep, ..Step::default() };
        element.children.iter().try_for_each(|child| add(&mut step, child, &mut jobs)).map_err(within)?;
        workflow.steps.push(step);
    }
    jobs.warnings.sort();
    jobs.warnings.dedup();
    Ok((workflow, jobs.warnings))
}
