//! The services in a site file.

use super::{Site, units};
use crate::Error;
use serde::Deserialize;
use serde_json::Value;
use space_model::service::{CallNeeds, Field, Service, Type, split_version};
use space_model::spec::{Amount, JobSpec};
use space_model::{Invalid, invalid};
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use toml::Spanned;

/// The keys keep their places, since forms show the fields in the file's order.
type Fields = BTreeMap<Spanned<String>, Value>;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ServiceTable {
    /// The program and its arguments, as a list. A word with a dot or a slash that names a file beside the site file
    /// stands for that file.
    pub command: Vec<String>,
    /// Change it whenever the answers change, or `--reuse` gives the old ones. To offer two versions, name the tables
    /// `[services."NAME@VERSION"]`.
    pub version: Option<String>,
    /// What the service does.
    pub help: Option<String>,
    /// A table of names and types. A type is `int`, `float`, `bool`, `string`, `file`, a list such as `["float"]`, or a
    /// table with `type`, `default`, `choices`, `min`, `max` and `help`.
    pub inputs: Fields,
    /// The same for the answer.
    pub outputs: Fields,
    /// One process serves many calls. Default: `false`.
    pub resident: bool,
    /// Different users' calls may go to one resident process. Default: `false`.
    pub shared: bool,
    /// A resident process is ended once it has had no call for this long. Default: `worker_idle`.
    #[serde(deserialize_with = "units::duration")]
    pub idle: Option<Duration>,
    /// The cores that one call needs. Default: 1.
    pub cpus: Option<Amount>,
    /// The memory that is booked for one call.
    #[serde(deserialize_with = "units::size")]
    pub memory: Option<u64>,
    /// The GPUs that one call needs.
    pub gpus: Option<Amount>,
    /// A call fails after this long, unless it has a `--time` of its own. That includes the start of a resident process.
    /// Default: `10m` if it is resident, and else no limit.
    #[serde(deserialize_with = "units::duration")]
    pub time: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Details {
    #[serde(rename = "type")]
    kind: Value,
    default: Option<Value>,
    choices: Vec<Value>,
    min: Option<f64>,
    max: Option<f64>,
    help: Option<String>,
}

fn field(name: &str, declared: &Value) -> Result<Field, Invalid> {
    let Details { kind, default, choices, min, max, help } = match declared {
        Value::Object(_) => Details::deserialize(declared).map_err(|error| Invalid(error.to_string()))?,
        kind => Details { kind: kind.clone(), ..Details::default() },
    };
    let (item, list) = match kind.as_array().map(Vec::as_slice) {
        Some([item]) => (item, true),
        _ => (&kind, false),
    };
    let Ok(kind) = Type::deserialize(item) else {
        invalid!("its type must be int, float, bool, string, file, or a list such as [\"float\"]")
    };
    let field = Field { name: name.into(), kind, list, default, choices, min, max, help };
    // So that `default = 1` gives a float, and two sites that write it differently have one signature.
    let checked = field.default.clone().map(|default| field.check(default)).transpose();
    Ok(Field { default: checked.map_err(|error| error.within("default"))?, ..field })
}

fn fields(declared: &Fields) -> Result<Vec<Field>, Invalid> {
    let mut declared: Vec<_> = declared.iter().collect();
    declared.sort_by_key(|(name, _)| name.span().start);
    let read = |(name, value): (&Spanned<String>, _)| {
        field(name.get_ref(), value).map_err(|error| error.within(name.get_ref()))
    };
    declared.into_iter().map(read).collect()
}

impl ServiceTable {
    fn declared(&self, title: &str, site: &Site) -> Result<Service, Invalid> {
        let (name, version) = split_version(title);
        if self.command.is_empty() {
            invalid!("it needs a command, as in command = [\"./{name}.py\"]");
        } else if version.is_some() && self.version.is_some() {
            invalid!("its name has a version already; leave out the key version");
        }
        let time_seconds = self.time.map(|time| time.as_secs_f64());
        let service = Service {
            name: name.into(),
            version: version.map(String::from).or(self.version.clone()),
            signature: String::new(),
            help: self.help.clone(),
            inputs: fields(&self.inputs).map_err(|error| error.within("inputs"))?,
            outputs: fields(&self.outputs).map_err(|error| error.within("outputs"))?,
            resident: self.resident,
            shared: self.shared,
            idle_seconds: self.idle.unwrap_or(site.worker_idle()).as_secs_f64(),
            needs: CallNeeds { cpus: self.cpus, memory: self.memory, gpus: self.gpus, time_seconds },
        };
        service.signed()
    }
}

impl Site {
    pub(crate) fn worker_idle(&self) -> Duration {
        self.worker_idle.unwrap_or(Duration::from_secs(60))
    }

    /// Checks the tables under `[services]`, and returns what they declare, in their order.
    pub(super) fn read_services(&self) -> Result<Vec<Service>, Error> {
        let mut all: Vec<Service> = Vec::new();
        for (title, table) in &self.services {
            let within = |error| Error::Site(format!("the service {title}: {error}"));
            let service = table.declared(title, self).map_err(within)?;
            if all.iter().any(|other| other.title() == service.title()) {
                return Err(Error::Site(format!("the service {} is declared twice", service.title())));
            }
            all.push(service);
        }
        Ok(all)
    }

    /// Makes the commands' paths absolute, since each process of a service runs in a folder of its own.
    pub(super) fn locate_services(&mut self, site_file: &Path) -> Result<(), Error> {
        let folder = std::path::absolute(site_file)?.with_file_name("");
        for (title, table) in &mut self.services {
            for word in table.command.iter_mut().filter(|word| word.contains(['.', '/'])) {
                let path: std::path::PathBuf = folder.join(&word).components().collect();
                match path.to_str().filter(|_| path.exists()) {
                    Some(path) => *word = path.into(),
                    None if word.starts_with("./") => {
                        return Err(Error::Site(format!(
                            "the service {title}: there is no {word} beside the site file"
                        )));
                    }
                    None => {}
                }
            }
        }
        Ok(())
    }

    /// The service that a job calls, and its command.
    pub(crate) fn service_for(&self, spec: &JobSpec) -> Option<(&Service, &[String])> {
        let mut all =
            self.declared_services.iter().zip(self.services.values().map(|table| &table.command[..]));
        all.find(|(service, _)| service.is_called_by(spec))
    }
}
