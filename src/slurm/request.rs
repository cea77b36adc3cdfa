//! What `sbatch` has asked for, as it is stored in the job's description.
//!
//! The [`Request`] is the job's one argument, which all viewers see. The [`Payload`] is in its variables, which only its owner sees.

use super::connection::Origin;
use super::values::Array;
use crate::failure::{ErrorContext, Result};
use serde::{Deserialize, Serialize};
use space_model::job::file_name::encode;
use std::io;

const PAYLOAD: &str = "SPACE_SLURM_PAYLOAD_";
/// Linux limits each variable to 128 KiB.
const VARIABLE_BYTES: usize = 100 << 10;

/// The runner of a job that is to be requeued writes this line and exits with this code.
pub const REQUEUED: (&str, i32) = ("requeued by scontrol", 75);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum MemoryPer {
    Node(u64),
    Cpu(u64),
    Gpu(u64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Warning {
    pub signal: i32,
    /// How long before the time limit it is sent.
    pub seconds: u64,
    /// It goes to the script's own process, and not to the steps.
    pub is_for_script: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub name: String,
    pub user: String,
    pub user_id: u32,
    pub partition: String,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub comment: Option<String>,
    pub constraint: Option<String>,
    pub dependency: Option<String>,
    pub array: Option<String>,
    /// The script's path, if it was read from a file, and its arguments.
    pub script: Option<String>,
    pub arguments: Vec<String>,
    pub folder: String,
    pub submit_folder: String,
    pub submit_host: String,
    pub tasks: Option<u64>,
    pub cpus_per_task: Option<u64>,
    pub cpus: u64,
    /// In mebibytes.
    pub memory: Option<MemoryPer>,
    pub gpus: u64,
    pub gpus_per_task: Option<u64>,
    pub minutes: Option<u64>,
    pub input: Option<String>,
    pub output: String,
    pub error: Option<String>,
    pub appends: bool,
    pub requeues: bool,
    pub warning: Option<Warning>,
    /// The `SLURM_*` variables that repeat an option.
    pub echoes: Vec<(String, String)>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Payload {
    pub script: String,
    pub variables: Vec<(String, String)>,
    /// The variables are the whole environment. Otherwise they are added to the taker's.
    pub is_whole: bool,
    pub umask: u32,
    /// The submitter's soft limits on the stack, open files and core dumps. None means unlimited.
    pub limits: Vec<Option<u64>>,
    pub origin: Origin,
}

/// Escapes the braces in strings, since the server would take `{}` for the task id of an array.
struct WithoutPlaceholders;

impl serde_json::ser::Formatter for WithoutPlaceholders {
    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, writer: &mut W, text: &str) -> io::Result<()> {
        writer.write_all(text.replace('{', r"\u007b").as_bytes())
    }
}

fn to_json(value: &impl Serialize) -> Result<String> {
    let mut serializer = serde_json::Serializer::with_formatter(Vec::new(), WithoutPlaceholders);
    value.serialize(&mut serializer).within("the job cannot be described")?;
    Ok(String::from_utf8_lossy(&serializer.into_inner()).into())
}

impl Request {
    pub fn to_argument(&self) -> Result<String> {
        let mut fields = serde_json::to_value(self).within("the job cannot be described")?;
        fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        to_json(&fields)
    }

    pub fn from_arguments(arguments: &[String]) -> Option<Self> {
        serde_json::from_str(arguments.first()?).ok()
    }

    pub fn array(&self) -> Option<Array> {
        Array::read(self.array.as_ref()?)
    }

    pub fn megabytes(&self) -> Option<u64> {
        Some(match self.memory? {
            MemoryPer::Node(size) => size,
            MemoryPer::Cpu(size) => size.saturating_mul(self.cpus),
            MemoryPer::Gpu(size) => size.saturating_mul(self.gpus),
        })
    }
}

impl Payload {
    pub fn to_variables(&self) -> Result<Vec<(String, String)>> {
        let (text, mut variables) = (to_json(self)?, Vec::new());
        let mut rest = &*text;
        while !rest.is_empty() {
            let part;
            (part, rest) = rest.split_at(rest.floor_char_boundary(VARIABLE_BYTES));
            variables.push((format!("{PAYLOAD}{}", variables.len()), part.into()));
        }
        Ok(variables)
    }

    pub fn from_variables() -> Result<Self> {
        let parts = (0..).map_while(|number| std::env::var_os(format!("{PAYLOAD}{number}")));
        serde_json::from_str(&parts.map(|part| encode(&part)).collect::<String>())
            .within("the job's script cannot be read")
    }

    pub fn is_part(variable: &str) -> bool {
        variable.starts_with(PAYLOAD)
    }
}

/// The values for a pattern such as `slurm-%j.out`.
pub struct FileNames<'a> {
    pub request: &'a Request,
    pub job_id: u64,
    /// The array's id and the task's.
    pub array: Option<(u64, u32)>,
    pub node: &'a str,
    /// For a step, its number and its task.
    pub step: Option<(u64, u64)>,
}

impl FileNames<'_> {
    /// What Slurm writes for the task id of a job that is not part of an array.
    const NO_TASK: u64 = u32::MAX as u64 - 1;

    pub fn fill(&self, pattern: &str) -> String {
        if pattern.contains('\\') {
            return pattern.replace('\\', "");
        }
        let (mut name, mut rest) = (String::new(), pattern);
        while let Some((before, after)) = rest.split_once('%') {
            let letters = after.trim_start_matches(|c: char| c.is_ascii_digit());
            let width = after[..after.len() - letters.len()].parse().map_or(0, |width: usize| width.min(10));
            let (number, letter) = (|number: u64| format!("{number:0width$}"), letters.chars().next());
            let value = match (letter, self.step) {
                (Some('%'), _) => "%".into(),
                (Some('A'), _) => number(self.array.map_or(self.job_id, |(id, _)| id)),
                (Some('a'), _) => number(self.array.map_or(Self::NO_TASK, |(_, task)| task.into())),
                (Some('J'), Some((step, _))) => format!("{}.{step}", number(self.job_id)),
                (Some('j' | 'J'), _) => number(self.job_id),
                (Some('N'), _) => self.node.into(),
                (Some('n'), _) => number(0),
                (Some('s'), step) => step.map_or("batch".into(), |(step, _)| number(step)),
                (Some('t'), step) => number(step.map_or(0, |(_, task)| task)),
                (Some('u'), _) => self.request.user.clone(),
                (Some('x'), _) => self.request.name.clone(),
                _ => {
                    name.extend([before, "%"]);
                    rest = after;
                    continue;
                }
            };
            name.extend([before, &value]);
            rest = &letters[1..];
        }
        name + rest
    }
}
