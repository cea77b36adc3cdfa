//! Turns a whole batch, as job descriptions or as JSDL or workflow XML, into the part that submits it.

use space_core::error::Result;
use space_model::page::PagePacker;
use space_model::spec::JobSpec;
use space_model::wire::Part;
use space_model::workflow::{Edge, Node, Workflow};
use space_model::xml::{Document, Element};
use space_model::{Invalid, jsdl, limits};

/// A whole batch. A few bytes can describe a sweep that is slow to read, so its methods belong on a blocking thread.
#[derive(Default)]
pub struct Submission {
    /// The batch's own settings, without pages.
    pub part: Part,
    pub specs: Vec<JobSpec>,
    pub steps: Vec<Node>,
    pub warnings: Vec<String>,
}

fn number<T: std::str::FromStr>(element: &Element, name: &str) -> Result<Option<T>, Invalid> {
    let read = |text: &str| {
        text.trim()
            .parse()
            .map_err(|_| Invalid(format!("the {name} \"{text}\" is not a fitting whole number")))
    };
    element.attribute(name).map(read).transpose()
}

impl Submission {
    /// Parses IDs that are separated by commas or spaces.
    pub fn edges(text: Option<&str>) -> Result<Vec<Edge>, Invalid> {
        text.unwrap_or_default().split([',', ' ']).filter(|edge| !edge.is_empty()).map(str::parse).collect()
    }

    /// Reads a JSDL document, several inside `<Batch>`, or a workflow.
    pub fn from_xml(bytes: &[u8]) -> Result<Self> {
        let document = Document::read_large(bytes)?;
        let (root, mut submission) = (document.root(), Self::default());
        let is_batch = root.local() == "Batch";
        if is_batch || root.local() == "Workflow" {
            submission.part.after = Self::edges(root.attribute("after"))?;
            // A workflow cannot follow a batch job by job, and its reader refuses the attribute.
            submission.part.after_each = Self::edges(root.attribute("after_each").filter(|_| is_batch))?;
            submission.part.priority = number(root, "priority")?.unwrap_or(0);
            submission.part.max_fails = number(root, "max_fails")?;
            submission.part.max_running = number(root, "max_running")?;
            submission.part.webhook = root.attribute("webhook").map(String::from);
            (submission.part.key, submission.part.name) =
                (root.attribute("key").map(String::from), root.attribute("name").map(String::from));
        }
        if Workflow::is_one(root) {
            let (workflow, warnings) = Workflow::read(&document)?;
            for stage in workflow.compile_within(2 * limits::BODY_BYTES)? {
                submission.specs.extend(stage.jobs);
                submission.steps.push(stage.node);
            }
            return Ok(Self { warnings, ..submission });
        }
        let mut jobs = jsdl::Jobs::default();
        for (number, definition) in
            (1..).zip(if is_batch { &root.children[..] } else { std::slice::from_ref(root) })
        {
            jobs.add(definition)
                .map_err(|error| if is_batch { error.within(format_args!("job {number}")) } else { error })?;
        }
        jobs.warnings.sort();
        jobs.warnings.dedup();
        Ok(Self { specs: jobs.specs, warnings: jobs.warnings, ..submission })
    }

    /// All descriptions, each with whether its step fans out.
    pub(super) fn all_specs(&mut self) -> impl Iterator<Item = (&mut JobSpec, bool)> {
        let fans = self.steps.iter_mut().filter_map(|step| step.fan.as_mut()).map(|fan| (&mut fan.job, true));
        self.specs.iter_mut().map(|spec| (spec, false)).chain(fans)
    }

    /// Packs the jobs into pages. Returns the batch's only part, and the warnings.
    pub fn into_part(self) -> Result<(Part, Vec<String>)> {
        let mut packer = PagePacker::default();
        self.specs.into_iter().try_for_each(|spec| packer.push(spec))?;
        self.steps.into_iter().for_each(|step| packer.push_step(step));
        Ok((Part { pages: packer.finish(), last: true, ..self.part }, self.warnings))
    }
}
