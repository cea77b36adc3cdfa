//! Services: programs that sites offer under a name, with typed inputs and outputs.
//!
//! A call is a job whose application is the service's name, and whose arguments are `NAME=VALUE` as text. So placeholders, reuse
//! and workflows treat it like any other job. The client or the server checks it before it is queued, and the taker again.

mod calls;
mod catalogue;
mod field;
#[cfg(test)]
mod tests;

pub use calls::{Arguments, FileArgument, arguments_of};
pub use catalogue::{OfferedService, ServiceList, split_version};
pub use field::{Field, Type};

use crate::id::check_plain_name;
use crate::spec::{Amount, JobSpec, is_default};
use crate::text::excerpt;
use crate::wire::message;
use crate::{Invalid, invalid};
use serde_json::Value;
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};

message! {
    /// A service as its site declares it, without its command.
    pub struct Service {
        pub name: String,
        pub version: Option<String>,
        /// A hash of the name, the version, and the inputs and outputs without their help.
        pub signature: String,
        pub help: Option<String>,
        pub inputs: Vec<Field>,
        pub outputs: Vec<Field>,
        /// One process serves many calls.
        pub resident: bool,
        /// Different users' calls may go to one resident process.
        #[serde(skip_serializing_if = "is_default")]
        pub shared: bool,
        /// A resident process ends once it has had no call for this long.
        pub idle_seconds: f64,
        pub needs: CallNeeds,
    }

    /// What one call of a service needs.
    pub struct CallNeeds {
        #[serde(skip_serializing_if = "is_default")]
        pub cpus: Option<Amount>,
        /// Bytes.
        #[serde(skip_serializing_if = "is_default")]
        pub memory: Option<u64>,
        #[serde(skip_serializing_if = "is_default")]
        pub gpus: Option<Amount>,
        #[serde(skip_serializing_if = "is_default")]
        pub time_seconds: Option<f64>,
    }
}

/// The key of an answer that reports a failure.
pub const ERROR: &str = "error";

/// Checks that `given` has exactly these fields, and adds the defaults. `noun` says what a field is, for messages.
fn complete(
    (fields, noun): (&[Field], &str),
    mut given: Arguments,
    read: impl Fn(&Field, Value) -> Result<Value, Invalid>,
) -> Result<Arguments, Invalid> {
    for (name, value) in &mut given {
        let field = find(fields, noun, name)?;
        *value =
            read(field, value.take()).map_err(|error| error.within(format_args!("the {noun} {name}")))?;
    }
    for field in fields {
        if !given.contains_key(&field.name) {
            let Some(default) = &field.default else {
                invalid!("the {noun} {} is missing; it is {}", field.name, field.expected())
            };
            given.insert(field.name.clone(), default.clone());
        }
    }
    Ok(given)
}

fn find<'a>(fields: &'a [Field], noun: &str, name: &str) -> Result<&'a Field, Invalid> {
    fields.iter().find(|field| field.name == name).ok_or_else(|| {
        let names: Vec<_> = fields.iter().map(|field| &*field.name).collect();
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        Invalid(format!("there is no {noun} {:?}; the service has {known}", excerpt(name)))
    })
}

/// Checks a program's answer against the outputs, and adds their defaults.
#[doc(hidden)]
pub fn check_answer(outputs: &[Field], answer: Arguments) -> Result<Arguments, Invalid> {
    complete((outputs, "output"), answer, Field::check)
}

/// Splits a call's `NAME=VALUE`.
#[doc(hidden)]
pub fn split_argument(word: &str) -> Result<(&str, &str), Invalid> {
    word.split_once('=')
        .ok_or_else(|| Invalid(format!("{:?} is no argument of a service; write NAME=VALUE", excerpt(word))))
}

impl Service {
    /// Its name, and its version if it has one, as in `blast@2.1`.
    pub fn title(&self) -> String {
        self.version.as_ref().map_or(self.name.clone(), |version| format!("{}@{version}", self.name))
    }

    pub fn input(&self, name: &str) -> Result<&Field, Invalid> {
        find(&self.inputs, "argument", name)
    }

    /// Checks a site's declaration, and sets its signature.
    #[doc(hidden)]
    pub fn signed(self) -> Result<Self, Invalid> {
        self.check()?;
        let typed = |fields: &[Field]| -> BTreeMap<String, Field> {
            fields.iter().map(|field| (field.name.clone(), Field { help: None, ..field.clone() })).collect()
        };
        let parts = serde_json::json!([self.name, self.version, typed(&self.inputs), typed(&self.outputs)]);
        let signature = format!("{:x}", Sha256::digest(parts.to_string()))[..32].into();
        Ok(Self { signature, ..self })
    }

    /// Refuses a declaration that could not be called.
    pub(crate) fn check(&self) -> Result<(), Invalid> {
        check_plain_name("service's name", &self.name)?;
        let is_plain =
            |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._+-".contains(&byte));
        if self
            .version
            .as_deref()
            .is_some_and(|version| !(1..=64).contains(&version.len()) || !is_plain(version))
        {
            invalid!("a version has up to 64 letters, digits and . _ + -");
        } else if self.outputs.iter().any(|field| field.name == ERROR) {
            invalid!("no output can be named {ERROR}, since that key reports a failure");
        } else if self.shared && !self.resident {
            invalid!("only a resident process can be shared; add resident = true");
        }
        for fields in [&self.inputs, &self.outputs] {
            let mut names = BTreeSet::new();
            for field in fields {
                field.check_declaration().map_err(|error| error.within(excerpt(&field.name)))?;
                if !names.insert(field.name.to_lowercase()) {
                    invalid!("two names differ from {} only in letter case; rename one", field.name);
                }
            }
        }
        let mut call = JobSpec::application(&self.name);
        self.assign(&mut call);
        call.check()
    }

    /// Makes a job a call of this service, which asks for at least what the service needs.
    #[doc(hidden)]
    pub fn assign(&self, spec: &mut JobSpec) {
        let (command, requires, needs) = (&mut spec.command, &mut spec.requires, &self.needs);
        (command.application, command.application_version) = (Some(self.name.clone()), self.version.clone());
        command.service = Some(self.signature.clone());
        (requires.cpus, requires.gpus) = (requires.cpus.max(needs.cpus), requires.gpus.max(needs.gpus));
        requires.memory = requires.memory.max(needs.memory.filter(|_| !requires.auto_memory));
        requires.time_seconds = requires.time_seconds.or(needs.time_seconds);
    }

    /// The typed arguments of one call, with the defaults, from its `NAME=VALUE` texts. A file is its name in the job's folder.
    #[doc(hidden)]
    pub fn read_arguments(&self, words: &[String]) -> Result<Arguments, Invalid> {
        self.read_some(words, |_| true)
    }

    /// Like [`Self::read_arguments`], but only the texts that are `is_final` are checked.
    fn read_some(&self, words: &[String], is_final: impl Fn(&str) -> bool) -> Result<Arguments, Invalid> {
        let mut given = Arguments::new();
        for word in words {
            let (name, text) = split_argument(word)?;
            if given.insert(name.into(), text.into()).is_some() {
                invalid!("the argument {} is given twice", excerpt(name));
            }
        }
        complete((&self.inputs, "argument"), given, |field, text| match text.as_str() {
            Some(text) if is_final(text) => field.parse(text),
            _ => Ok(text),
        })
    }

    /// Reads the output of a call that has succeeded. A file becomes `job:ID/NAME`, which another call can take.
    #[doc(hidden)]
    pub fn read_answer(&self, job: &str, output: &[u8]) -> Result<Arguments, Invalid> {
        let answer = serde_json::from_slice(output).map_err(|_| Invalid("its output is no answer".into()))?;
        let mut answer = check_answer(&self.outputs, answer)?;
        for field in &self.outputs {
            for file in answer.get_mut(&field.name).into_iter().flat_map(|value| field.files(value)) {
                *file = format!("job:{job}/{}", file.as_str().unwrap_or_default()).into();
            }
        }
        Ok(answer)
    }

    /// Whether a call with this name, version and signature can go to it. An empty signature fits any.
    pub(crate) fn serves(&self, (name, version, signature): (&str, Option<&str>, &str)) -> bool {
        self.name == name
            && version.is_none_or(|version| self.version.as_deref() == Some(version))
            && (signature.is_empty() || signature == self.signature)
    }

    /// Whether this job is a call that can go to it.
    #[doc(hidden)]
    pub fn is_called_by(&self, spec: &JobSpec) -> bool {
        spec.called_service().is_some_and(|called| self.serves(called))
    }
}

impl JobSpec {
    /// For a call of a service, its name, version and signature.
    pub(crate) fn called_service(&self) -> Option<(&str, Option<&str>, &str)> {
        let command = &self.command;
        let signature = command.service.as_deref()?;
        Some((command.application.as_deref()?, command.application_version.as_deref(), signature))
    }

    /// A call can change nothing about how the site's program runs.
    pub(crate) fn check_service_call(&self) -> Result<(), Invalid> {
        let command = &self.command;
        if command.service.is_none() {
            return Ok(());
        } else if command.application.is_none() {
            invalid!("a call needs its service's name as the application");
        }
        let settings = [
            (
                "program",
                command.executable.is_some() || !command.executables.is_empty() || command.call.is_some(),
            ),
            ("variables", !command.env.is_empty()),
            ("setup", !command.setup.is_empty() || !command.activate.is_empty()),
            ("image or environment", self.software().is_some()),
            ("working directory", command.cwd.is_some() || !self.files.file_systems.is_empty()),
            (
                "standard streams",
                command.stdin.is_some() || command.stdout.is_some() || command.stderr.is_some(),
            ),
            ("outputs", !self.files.outputs.is_empty() || !self.recovery.checkpoint.is_empty()),
            ("nodes or processes", self.requires.nodes > Some(1) || self.requires.parallel.is_some()),
        ];
        if let Some((setting, _)) = settings.into_iter().find(|(_, is_set)| *is_set) {
            invalid!("a call cannot choose its service's {setting}; give it only arguments, as NAME=VALUE");
        }
        let is_in_work = |name: &str| name.split('/').any(|part| part == WORK_FOLDER);
        if self.files.inputs.iter().any(|input| is_in_work(&input.name)) {
            invalid!("no input of a call can be named {WORK_FOLDER}; rename it");
        }
        Ok(())
    }
}

/// Under a site's wrapper, a service's working directory has this name in the call's folder.
#[doc(hidden)]
pub const WORK_FOLDER: &str = ".service";
