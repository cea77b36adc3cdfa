//! Implements `space services`, which lists what sites offer.

use super::Context;
use crate::failure::Result;
use crate::terminal::{Table, printable};
use clap::Args;
use space_client::{Field, OfferedService};
use space_model::service::{ServiceList, split_version};
use space_model::units::{format_duration, format_size, seconds};
use std::collections::BTreeSet;

#[derive(Args)]
pub struct Services {
    /// Show only this one, with its help
    #[arg(value_name = "NAME[@VERSION]")]
    name: Option<String>,
}

fn joined(sites: &BTreeSet<String>) -> String {
    Vec::from_iter(sites.iter().map(String::as_str)).join(", ")
}

fn signature(fields: &[Field]) -> String {
    let typed = |field: &Field| {
        let default = field.default.as_ref().map(|default| format!(" = {default}")).unwrap_or_default();
        format!("{}: {}{default}", field.name, field.type_name())
    };
    Vec::from_iter(fields.iter().map(typed)).join(", ")
}

fn described(OfferedService { service, sites, conflicts }: &OfferedService) -> Vec<String> {
    let needs = &service.needs;
    let facts = [
        Some(format!("at {}", joined(sites))),
        service
            .resident
            .then(|| if service.shared { "resident, shared among users" } else { "resident" }.into()),
        needs.cpus.map(|cpus| format!("cpus {cpus}")),
        needs.memory.map(|bytes| format!("memory {}", format_size(bytes))),
        needs.gpus.map(|gpus| format!("gpus {gpus}")),
        needs.time_seconds.map(|time| format!("time {}", format_duration(seconds(time)))),
        (!conflicts.is_empty()).then(|| format!("another signature at {}", joined(conflicts))),
    ];
    let mut lines =
        vec![format!("{}: {}", service.title(), Vec::from_iter(facts.into_iter().flatten()).join("; "))];
    lines.extend(service.help.iter().flat_map(|help| help.lines()).map(|line| format!("  {line}")));
    for (heading, fields) in [("inputs", &service.inputs), ("outputs", &service.outputs)] {
        lines.extend((!fields.is_empty()).then(|| format!("  {heading}")));
        for field in fields {
            let constraint = field.constraint().map(|words| format!(", {words}")).unwrap_or_default();
            let help = field.help.as_ref().map(|help| format!("  {help}")).unwrap_or_default();
            lines.push(format!("    {}{constraint}{help}", signature(std::slice::from_ref(field))));
        }
    }
    lines
}

impl Services {
    pub async fn run(self, context: &mut Context) -> Result {
        let is_wanted = |list: &ServiceList| match &self.name {
            Some(title) => list.find(title, &[]).is_ok(),
            None => !list.services.is_empty(),
        };
        let list = context.connect.client()?.service_list_once(is_wanted).await?;
        let mut services = list.services.clone();
        if let Some(title) = &self.name {
            let (name, version) = split_version(title);
            services.retain(|offered| {
                offered.service.name == name
                    && version.is_none_or(|_| offered.service.version.as_deref() == version)
            });
            if services.is_empty() {
                list.find(title, &[])?;
            } else if !context.json {
                return services
                    .iter()
                    .flat_map(described)
                    .try_for_each(|line| context.out.line(printable(&line)));
            }
        }
        let row = |OfferedService { service, sites, conflicts }: &OfferedService| {
            let conflict = if conflicts.is_empty() {
                String::new()
            } else {
                format!(" (another signature at {})", joined(conflicts))
            };
            [
                service.title(),
                signature(&service.inputs),
                signature(&service.outputs),
                joined(sites) + &conflict,
            ]
        };
        context.out.list(
            context.json,
            &services,
            &mut Table::new(["SERVICE", "INPUTS", "OUTPUTS", "SITES"]),
            row,
        )
    }
}
