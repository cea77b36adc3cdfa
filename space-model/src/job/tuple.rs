//! Converts between jobs and `<Job>` tuples, so that the plain tuple operations can read, write and complete jobs.

use super::{Cause, JobInfo, JobResult, Outcome, Status};
use crate::id::{Id, check_name};
use crate::spec::JobSpec;
use crate::xml::{Document, Element};
use crate::{Invalid, invalid, jsdl, limits, text::excerpt};
use serde::{Deserialize, Serialize};

pub const NAMESPACE: &str = "http://www.unicore.eu/unicore6/spaces/job";
pub const JOB: &str = "Job";

/// Attributes in this namespace only tell editors where a schema is, so they are allowed on a job.
const SCHEMA_INSTANCE: &str = "http://www.w3.org/2001/XMLSchema-instance";
const SERVER_FIELDS: [&str; 8] =
    ["ServerJobID", "ServerID", "Address", "Batch", "Outcome", "ExitCode", "Reason", "Attempts"];

pub fn is_job(root: &Element) -> bool {
    root.is(NAMESPACE, JOB)
}

/// Whether a tuple is not a job but looks like one, so that a template for jobs without a namespace would match it.
pub fn resembles_job(root: &Element) -> bool {
    root.local() == JOB && !is_job(root) && ["JSDL", "JobID"].iter().any(|field| root.child(field).is_some())
}

/// The parts of a client's job tuple that are stored and returned verbatim.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Written {
    /// The writer's own JobID.
    pub id: Option<String>,
    /// The original JobDefinition. It is empty once the job has been changed.
    pub jsdl: String,
    /// The writer's own elements, from other namespaces.
    pub extras: Vec<String>,
}

/// A job tuple that a client wrote.
#[derive(Debug, Clone)]
pub struct WrittenJob {
    pub spec: JobSpec,
    pub written: Written,
    pub warnings: Vec<String>,
}

fn field<'a>(root: &'a Element, local: &str) -> Option<&'a str> {
    root.children
        .iter()
        .filter(|child| child.is(NAMESPACE, local))
        .map(Element::text)
        .find(|text| !text.is_empty())
}

impl WrittenJob {
    /// Reads a new job, and refuses what only the server or a taker may set.
    pub fn read(document: &Document, writer: &str) -> Result<Self, Invalid> {
        let root = document.root();
        let (mut written, mut definition) = (Written::default(), None);
        // Each part is stored as a document of its own, with the namespaces that it inherited.
        let mut bytes = 0;
        let mut cut = |path: &[&Element]| {
            let text = document.cut(path);
            bytes += text.len();
            if bytes > limits::DOCUMENT_BYTES {
                invalid!(
                    "with the namespaces that its parts inherit, the job passes the limit of {} bytes",
                    limits::DOCUMENT_BYTES
                );
            }
            Document::parse(&text)
                .map(|part| (text, part))
                .map_err(|error| error.within("a part of the job, with the namespaces that it inherits"))
        };
        for child in &root.children {
            match (child.local(), child.text()) {
                _ if child.name.namespace != NAMESPACE => written.extras.push(cut(&[root, child])?.0),
                ("JSDL", _) => match &child.children[..] {
                    [element] if definition.is_none() => definition = Some(cut(&[root, child, element])?),
                    _ => invalid!("a job needs one <JSDL> with one JobDefinition in it"),
                },
                ("JobID" | "Status" | "Owner", "") | ("Status", "NEW") => {}
                ("JobID", _) if written.id.is_some() => invalid!("a job has one <JobID>"),
                ("JobID", id) => match id.parse() {
                    Ok(Id::Named(id)) => written.id = Some(id),
                    _ => invalid!(
                        "the JobID {:?} is shaped like one of the server's IDs, or is no valid name; put a letter in it, or leave it out",
                        excerpt(id)
                    ),
                },
                ("Status", status) => invalid!(
                    "a job is written with Status NEW, not {}; a taker finishes one by completing its lease",
                    excerpt(status)
                ),
                ("Owner", owner) if owner == writer => {}
                ("Owner", _) => invalid!("only the server sets <Owner>; leave it out"),
                (local, "") if SERVER_FIELDS.contains(&local) => {}
                (local, _) if SERVER_FIELDS.contains(&local) => {
                    invalid!("only the server sets <{local}>; leave it out")
                }
                (local, _) => invalid!(
                    "<{}> is not a part of a job; put your own elements in another namespace",
                    excerpt(local)
                ),
            }
        }
        let Some((text, definition)) = definition else {
            invalid!("a job needs a <JSDL> with its JobDefinition")
        };
        written.jsdl = text;
        if root.attributes.iter().any(|a| a.name.namespace != SCHEMA_INSTANCE) || !root.text().is_empty() {
            invalid!(
                "<Job> has neither attributes nor text; put your own data in an element from another namespace"
            );
        }
        // A template name without a namespace matches any namespace, so a foreign <Status> would match like the real one.
        let mut foreign =
            root.children.iter().filter(|child| child.name.namespace != NAMESPACE).map(Element::local);
        if let Some(local) = foreign.find(|local| {
            SERVER_FIELDS.contains(local) || ["JobID", "Status", "Owner", "JSDL"].contains(local)
        }) {
            invalid!("<{local}> is a job's own field; use it in the job's namespace, or rename it");
        }
        let mut read = jsdl::read(definition.root())?;
        match (read.specs.pop(), read.specs.is_empty()) {
            (Some(spec), true) if spec.sweep.is_empty() => {
                spec.check()?;
                Ok(Self { spec, written, warnings: read.warnings })
            }
            _ => invalid!("a job tuple is one job; submit a sweep as a batch"),
        }
    }
}

/// The contents of a job tuple with Status DONE, which a client sends to complete a lease.
#[derive(Debug, Clone, Default)]
pub struct Completion {
    pub job: Option<String>,
    pub taker: Option<String>,
    pub result: JobResult,
}

impl Completion {
    /// A tuple with neither an outcome nor an exit code counts as a success.
    pub fn read(root: &Element) -> Result<Self, Invalid> {
        let text = |local| field(root, local).map(String::from);
        let exit_code = field(root, "ExitCode").map(|code| {
            code.parse()
                .map_err(|_| Invalid(format!("the ExitCode \"{}\" is not a whole number", excerpt(code))))
        });
        let mut result = JobResult {
            exit_code: exit_code.transpose()?,
            reason: text("Reason"),
            site_job_id: text("ServerJobID"),
            ..JobResult::default()
        };
        result.judge();
        match field(root, "Outcome").map(str::parse).transpose()? {
            Some(Outcome::Succeeded) if result.cause.is_some() => {
                invalid!("a job with an ExitCode other than 0 cannot have SUCCEEDED")
            }
            Some(Outcome::Succeeded) | None => drop(result.exit_code.get_or_insert(0)),
            Some(Outcome::Failed) => result.fail(Cause::Exit, "the taker reported a failure"),
            Some(other) => invalid!("a taker reports SUCCEEDED or FAILED, not {other}"),
        }
        let taker = text("ServerID");
        taker.as_deref().map(|name| check_name("ServerID", name)).transpose()?;
        Ok(Self { job: text("JobID"), taker, result })
    }

    pub fn is_one(root: &Element) -> bool {
        is_job(root) && field(root, "Status") == Some(Status::Done.as_str())
    }
}

impl JobInfo {
    /// Renders the job as a tuple. `space_url` is the space's address, and `written` has the parts to return verbatim.
    #[doc(hidden)]
    pub fn to_tuple(
        &self,
        spec: &JobSpec,
        written: Option<&Written>,
        space_url: &str,
    ) -> Result<Element, Invalid> {
        let text = |local, text: &str| Element::new(NAMESPACE, local).with_text(text);
        let as_written = written.map(|written| &written.jsdl).filter(|jsdl| !jsdl.is_empty());
        let definition = as_written.map_or_else(|| Ok(jsdl::write(spec)), |jsdl| Element::verbatim(jsdl))?;
        let extras = written.iter().flat_map(|written| &written.extras).map(|extra| Element::verbatim(extra));
        let site_job_id = self
            .history
            .iter()
            .rfind(|attempt| Some(&attempt.taker) == self.taker.as_ref())
            .and_then(|attempt| attempt.site_job_id.as_deref());
        let fields = [
            Some(text("JobID", &self.id)),
            site_job_id.map(|id| text("ServerJobID", id)),
            self.taker.as_ref().map(|taker| text("ServerID", taker)),
            Some(text("Status", self.status.as_str())),
            Some(text("Address", &format!("{space_url}/jobs/{}.{}", self.batch, self.index))),
            Some(Element::new(NAMESPACE, "JSDL").with_child(definition)),
            Some(text("Batch", &self.batch.to_string())),
            Some(text("Owner", &self.owner)),
            self.outcome.map(|outcome| text("Outcome", outcome.as_str())),
            self.exit_code.map(|code| text("ExitCode", &code.to_string())),
            self.reason.as_ref().map(|reason| text("Reason", reason)),
            Some(text("Attempts", &self.attempts.to_string())),
        ];
        Ok(Element::new(NAMESPACE, JOB)
            .with_children(fields.into_iter().flatten())
            .with_children(extras.collect::<Result<Vec<_>, _>>()?))
    }
}
