//! The site file's sensors and remedies.

use super::{Site, units};
use crate::Error;
use serde::Deserialize;
use space_model::expression::Expression;
use space_model::spec::{BUILT_IN_SENSORS, check_sensor_name};
use space_model::{Invalid, invalid, limits};
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Sensor {
    /// The command, as a list, that prints one number. If it fails or prints anything else, the reading is unknown.
    pub command: Vec<String>,
    /// The time between two readings, at least a second. Default: `1m`.
    #[serde(deserialize_with = "units::period")]
    pub every: Duration,
    /// After this long the command is killed, and the reading is unknown. Default: `30s`.
    #[serde(deserialize_with = "units::period")]
    pub time: Duration,
}

impl Default for Sensor {
    fn default() -> Self {
        Self { command: Vec::new(), every: Duration::from_secs(60), time: Duration::from_secs(30) }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Then {
    #[default]
    Continue,
    SetAside,
    Drain,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Remedy {
    /// What incidents and `space takers remedy` call it. Default: `remedy-N`, by its place in the file.
    pub name: Option<String>,
    /// An expression on sensors, such as `scratch_used > 90`. Without one, it runs only on request.
    pub when: Option<String>,
    /// The command, as a list. Default: none.
    pub run: Vec<String>,
    /// `continue`; `set-aside`, which takes no jobs while the condition holds; or `drain`. Default: `continue`.
    pub then: Then,
    /// The most runs within an hour. Default: 3.
    pub repeats: NonZeroU32,
    /// After this long the command is killed. Default: `10m`.
    #[serde(deserialize_with = "units::period")]
    pub time: Duration,
}

impl Default for Remedy {
    fn default() -> Self {
        let (repeats, time) = (NonZeroU32::MIN.saturating_add(2), Duration::from_secs(600));
        Self { name: None, when: None, run: Vec::new(), then: Then::Continue, repeats, time }
    }
}

impl Site {
    pub(crate) fn named_remedies(&self) -> impl Iterator<Item = (String, &Remedy)> {
        let name = |number: usize, remedy: &Remedy| {
            remedy.name.clone().unwrap_or_else(|| format!("remedy-{number}"))
        };
        (1..).zip(&self.remedies).map(move |(number, remedy)| (name(number, remedy), remedy))
    }

    /// A head node's processors and memory say nothing of where its jobs run.
    pub(crate) fn reports(&self, sensor: &str) -> bool {
        let is_of_head_node = self.uses_batch_system() && matches!(sensor, "load" | "free_memory");
        self.report_sensors
            .as_ref()
            .map_or(!is_of_head_node, |chosen| chosen.iter().any(|name| name == sensor))
    }

    fn check_known(&self, name: &str) -> Result<(), Invalid> {
        if !BUILT_IN_SENSORS.contains(&name) && !self.sensors.contains_key(name) {
            let known: Vec<_> =
                BUILT_IN_SENSORS.into_iter().chain(self.sensors.keys().map(String::as_str)).collect();
            invalid!("there is no sensor {name}; there are {}", known.join(", "));
        }
        Ok(())
    }

    fn check_remedy(&self, name: &str, remedy: &Remedy) -> Result<(), Invalid> {
        space_model::id::check_name("name", name)?;
        if self.named_remedies().filter(|(other, _)| other == name).count() > 1 {
            invalid!("another has the same name; rename one");
        } else if remedy.run.is_empty() && remedy.then == Then::Continue {
            invalid!("it would do nothing; give it run = [\"COMMAND\"], or then = \"set-aside\"");
        } else if remedy.when.is_none() && remedy.then == Then::SetAside {
            invalid!(
                "set-aside lasts while its condition holds, so it needs one, as in when = \"free_disk < 1G\""
            );
        }
        let condition = remedy.when.as_deref().map(Expression::parse).transpose()?;
        condition.iter().flat_map(Expression::names).try_for_each(|name| self.check_known(name))
    }

    pub(super) fn check_health(&self) -> Result<(), Invalid> {
        if self.sensors.len() + BUILT_IN_SENSORS.len() > limits::SENSORS
            || self.remedies.len() > limits::REMEDIES
        {
            invalid!(
                "a site has at most {} sensors, with the built-in ones, and {} remedies",
                limits::SENSORS,
                limits::REMEDIES
            );
        }
        for (name, sensor) in &self.sensors {
            check_sensor_name(name)?;
            if BUILT_IN_SENSORS.contains(&name.as_str()) {
                invalid!("the sensor {name} is built in; give yours another name");
            } else if sensor.command.is_empty() || sensor.every < Duration::from_secs(1) {
                invalid!("the sensor {name} needs a command, and at least a second between readings");
            }
        }
        self.report_sensors
            .iter()
            .flatten()
            .try_for_each(|name| self.check_known(name).map_err(|error| error.within("report_sensors")))?;
        self.named_remedies().try_for_each(|(name, remedy)| {
            self.check_remedy(&name, remedy).map_err(|error| error.within(format_args!("the remedy {name}")))
        })
    }

    /// Has the commands run beside the site file. That goes into its text too, which is all that pilots get.
    pub(super) fn locate_health_commands(&mut self, site_file: &Path) -> Result<(), Error> {
        if self.sensors.is_empty() && self.remedies.is_empty() || self.command_folder.is_some() {
            return Ok(());
        }
        let folder = std::path::absolute(site_file)?.with_file_name("");
        let commands = self
            .sensors
            .values()
            .map(|sensor| &sensor.command)
            .chain(self.remedies.iter().map(|remedy| &remedy.run));
        let mut programs = commands.filter_map(|command| command.first());
        if let Some(program) =
            programs.find(|program| program.starts_with("./") && !folder.join(program).exists())
        {
            return Err(Error::Site(format!("there is no {program} beside the site file")));
        }
        self.text =
            format!("command_folder = {}\n{}", toml::Value::from(&*folder.to_string_lossy()), self.text);
        self.command_folder = Some(folder);
        Ok(())
    }
}
