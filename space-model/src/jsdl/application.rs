//! Reads JSDL's `<Application>` element, in its POSIX, HPC profile and SPMD forms.

use super::{Reader, number, standard_name, text};
use crate::spec::Limit;
use crate::xml::Element;
use crate::{Invalid, invalid};

/// The limit elements, in the order that the schema demands.
pub const LIMITS: [(&str, Limit); 11] = [
    ("FileSizeLimit", Limit::FileSize),
    ("CoreDumpLimit", Limit::CoreDump),
    ("DataSegmentLimit", Limit::DataSegment),
    ("LockedMemoryLimit", Limit::LockedMemory),
    ("MemoryLimit", Limit::Memory),
    ("OpenDescriptorsLimit", Limit::OpenFiles),
    ("StackSizeLimit", Limit::Stack),
    ("CPUTimeLimit", Limit::CpuSeconds),
    ("ProcessCountLimit", Limit::Processes),
    ("VirtualMemoryLimit", Limit::VirtualMemory),
    ("ThreadCountLimit", Limit::Threads),
];

/// The standard children of `<Application>`.
pub const PARTS: [&str; 6] = [
    "ApplicationName",
    "ApplicationVersion",
    "Description",
    "POSIXApplication",
    "HPCProfileApplication",
    "SPMDApplication",
];

impl Reader<'_> {
    pub(super) fn application(&mut self, application: &Element) -> Result<(), Invalid> {
        for child in &application.children {
            match standard_name(child) {
                "ApplicationName" => self.spec.command.application = text(child),
                "ApplicationVersion" => self.spec.command.application_version = text(child),
                "Description" => {}
                kind @ ("POSIXApplication" | "HPCProfileApplication" | "SPMDApplication") => {
                    if kind == "SPMDApplication" {
                        self.spec.requires.parallel.get_or_insert_default();
                    }
                    child.children.iter().try_for_each(|part| self.program_part(part))?;
                }
                // Some systems put total resources, such as TotalCPUCount, inside Application.
                _ => self.resource(child)?,
            }
        }
        Ok(())
    }

    fn program_part(&mut self, part: &Element) -> Result<(), Invalid> {
        let name = standard_name(part);
        match name {
            "Argument" => {
                let argument = self.place(part.attribute("filesystemName"), value(part))?;
                self.spec.command.arguments.push(argument);
            }
            "Environment" => {
                let Some(variable) = part.attribute("name") else {
                    invalid!("<Environment> needs the attribute name");
                };
                let value = self.place(part.attribute("filesystemName"), value(part))?;
                self.spec.command.env.insert(variable.trim().into(), value);
            }
            "Executable" | "Input" | "Output" | "Error" | "WorkingDirectory" => self.path(part)?,
            "" => self.other(part)?,
            _ if part.text().is_empty() && part.children.is_empty() => {}
            "WallTimeLimit" => self.spec.requires.time_seconds = Some(number(part)?),
            "PipeSizeLimit" => self.warn("<PipeSizeLimit> cannot be enforced on Linux and is ignored".into()),
            "UserName" | "GroupName" => {
                self.warn(format!("<{name}> is ignored: the site decides which account runs a job"))
            }
            "SPMDVariation" => {
                self.spec.requires.parallel.get_or_insert_default().variation = part.text().into()
            }
            "NumberOfProcesses" => {
                self.spec.requires.parallel.get_or_insert_default().processes = Some(number(part)? as u32)
            }
            "ProcessesPerHost" => {
                self.spec.requires.parallel.get_or_insert_default().processes_per_node =
                    Some(number(part)? as u32)
            }
            "ThreadsPerProcess" => {
                self.spec.requires.parallel.get_or_insert_default().threads = Some(number(part)? as u32)
            }
            _ => match LIMITS.iter().find(|(known, _)| *known == name) {
                Some((_, limit)) => drop(self.spec.requires.limits.insert(*limit, number(part)? as u64)),
                None => self.other(part)?,
            },
        }
        Ok(())
    }

    fn path(&mut self, part: &Element) -> Result<(), Invalid> {
        let file_system = part.attribute("filesystemName");
        if part.text().is_empty() && (file_system.is_none() || part.local() != "WorkingDirectory") {
            return Ok(());
        }
        if part.local() == "Executable"
            && part.text().contains(' ')
            && part.text().contains([';', '|', '`', '&', '>'])
        {
            self.warn("<Executable> looks like shell code, but it is started as one program; use /bin/sh with the arguments -c and the code".into());
        }
        let path = self.place(file_system, part.text())?;
        let field = match part.local() {
            "Executable" => &mut self.spec.command.executable,
            "Input" => &mut self.spec.command.stdin,
            "Output" => &mut self.spec.command.stdout,
            "Error" => &mut self.spec.command.stderr,
            _ => &mut self.spec.command.cwd,
        };
        if field.replace(path).is_some() {
            invalid!("<{}> is given twice; keep one", part.local());
        }
        Ok(())
    }
}

/// An element's text with its outer spaces. The text is trimmed only if it is on a line of its own, as indented XML has it.
fn value(element: &Element) -> &str {
    let padded = element.content.trim_start_matches([' ', '\t']).starts_with('\n')
        || element.content.trim_end_matches([' ', '\t']).ends_with('\n');
    if padded && element.attribute("space") != Some("preserve") { element.text() } else { &element.content }
}
