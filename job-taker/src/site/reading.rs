//! Reads a site file, and says what is wrong with it.

use super::{BackendKind, Forecast, Pilots, Site};
use crate::Error;
use space_model::spec::Offer;
use space_model::template::Template;
use space_model::units::format_duration;
use std::path::Path;

/// Replaces serde's list of expected keys, in an error about an unknown key, with the closest match.
fn with_suggestion(message: String) -> String {
    let unknown = message.find("unknown field `").or(message.find("unknown variant `"));
    let Some((start, (said, list))) =
        unknown.and_then(|start| Some((start, message[start..].split_once("`, ")?)))
    else {
        return message;
    };
    let written = said.rsplit('`').next().unwrap_or_default().to_lowercase().replace('-', "_");
    let known = list.split('`').skip(1).step_by(2).map(|key| (strsim::jaro_winkler(&written, key), key));
    match known.filter(|(likeness, _)| *likeness > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, nearest)) => format!("{}{said}`; did you mean `{nearest}`?", &message[..start]),
        None => message,
    }
}

impl Site {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let within = |error: &dyn std::fmt::Display| Error::Site(format!("{}: {error}", path.display()));
        let bytes = std::fs::File::open(path)
            .and_then(space_model::text::read_settings)
            .map_err(|error| within(&error))?;
        let text = space_model::text::decode(&bytes, None).map_err(|error| within(&error))?;
        let mut site = Self::parse(&text).map_err(|error| within(&error))?;
        site.locate_services(path).map_err(|error| within(&error))?;
        site.locate_health_commands(path).map_err(|error| within(&error))?;
        site.protect(path);
        Ok(site)
    }

    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let site: Self =
            toml::from_str(text).map_err(|error| Error::Site(with_suggestion(error.to_string())))?;
        site.check()?;
        Ok(Self { text: text.into(), declared_services: site.read_services()?, ..site })
    }

    fn check(&self) -> Result<(), Error> {
        let template = self.template.as_ref().map(|text| Template::read(text.as_bytes())).transpose();
        let template = template.map_err(|error| Error::Site(format!("the template: {error}")))?;
        let mut offer = Offer::default();
        (offer.speed, offer.price, offer.bandwidth) = (self.speed, self.price, self.bandwidth);
        offer.cpu_type = self.cpu_type.clone().unwrap_or_default();
        self.list_resources(&mut offer);
        offer.check().and_then(|()| self.check_health()).map_err(Error::site)?;
        let commands =
            self.commands.iter().flat_map(|commands| [&commands.submit, &commands.list, &commands.cancel]);
        let faults = [
            (
                self.applications_only && self.applications.is_empty() && self.services.is_empty(),
                "with applications_only, no job can run until [applications] or [services] lists one",
            ),
            (
                self.uses_batch_system() && self.mode.is_none(),
                "a batch system needs mode = \"pilot\" for many small jobs, or mode = \"direct\" for a batch job each",
            ),
            (
                !self.uses_batch_system() && self.mode.is_some(),
                "mode needs a batch system, as in backend = \"slurm\"",
            ),
            (
                (self.backend == BackendKind::Commands) != self.commands.is_some(),
                "backend = \"commands\" and the table [commands] belong together",
            ),
            (
                commands.into_iter().any(Vec::is_empty),
                "submit, list and cancel in [commands] each need a program",
            ),
            (
                match &self.batch.forecast {
                    Forecast::Own(is_wanted) => *is_wanted && self.backend != BackendKind::Slurm,
                    Forecast::Command(command) => command.is_empty(),
                },
                "forecast in [batch] needs a command that prints a job's wait; only for Slurm can it be true",
            ),
            (self.max_load.is_some_and(|load| load.is_nan() || load < 0.0), "max_load cannot be negative"),
            (
                template.is_some_and(|template| !template.may_have_root("Job")),
                "the template matches no job; its root must be <Job>",
            ),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|(is_so, _)| *is_so) {
            return Err(Error::site(fault));
        } else if self.pilots.time < Pilots::SHORTEST {
            return Err(Error::Site(format!(
                "a pilot needs a time of at least {}",
                format_duration(Pilots::SHORTEST)
            )));
        }
        match self.applications.iter().find(|(_, application)| application.command().is_empty()) {
            Some((name, _)) => Err(Error::Site(format!("the application {name} needs a program"))),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_gets_its_place_and_its_fix() {
        for (text, words) in [
            ("cpu = 4", "did you mean `cpus`?"),
            ("\n[pilots]\nCount = 4", "line 3"),
            ("batch.max-queued = 4", "did you mean `max_queued`?"),
            ("backend = 'Slrum'", "did you mean `slurm`?"),
            ("zzz = 1", "expected one of"),
            ("backend = 'slurm'", "mode = "),
            ("batch.poll = '0s'", "longer than zero"),
            ("price = -1", "a price lies between"),
            ("speed = nan", "a speed lies between"),
            ("batch.forecast = true", "only for Slurm"),
            ("pilots.max_count = 0", "nonzero"),
            ("sensors.Scratch.command = ['x']", "small letters"),
            ("sensors.load.command = ['x']", "built in"),
            ("sensors.x.every = '1m'", "needs a command"),
            ("report_sensors = ['lod']", "no sensor lod"),
            ("[[remedies]]\nwhen = 'scratch > 9'\nrun = ['x']", "no sensor scratch"),
            ("[[remedies]]\nwhen = 'load > 9'", "do nothing"),
            ("[[remedies]]\nthen = 'set-aside'", "needs one"),
            ("template = '<Task/>'", "<Job>"),
            ("hours = ['Monday 9-5']", "Mon-Fri 18:00-08:00"),
        ] {
            let error = Site::parse(text).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
