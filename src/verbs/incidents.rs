//! Implements `space incidents`, which says what has gone wrong and what was done about it.

use super::Context;
use crate::failure::Result;
use crate::terminal::{note, printable};
use clap::Args;
use space_model::text::counted;
use space_model::wire::{Incident, IncidentCause};

#[derive(Args)]
pub struct Incidents {
    /// Only those for which takers are still set aside, or jobs held back
    #[arg(long)]
    open: bool,
}

fn describe(incident: &Incident) -> Vec<String> {
    let Incident { subject, count, .. } = incident;
    let (what, noun) = match incident.cause {
        IncidentCause::Node => (format!("bad node {subject}"), "failure"),
        IncidentCause::Site => (format!("bad site {subject}"), "failure"),
        IncidentCause::Input => (format!("bad input: {subject}"), "failure"),
        IncidentCause::Program => (format!("bad program {subject}"), "failure"),
        IncidentCause::Outage => (format!("outage of something shared, seen on {subject}"), "failure"),
        IncidentCause::Disk => (format!("full disk at {subject}"), "job"),
        IncidentCause::Remedy => (format!("remedy {subject}"), "time"),
        IncidentCause::Other => (subject.clone(), "time"),
    };
    let batches: Vec<_> = incident.batches.iter().map(u64::to_string).collect();
    let mut extent = format!("{} on {}", counted(*count, noun), incident.takers.join(", "));
    extent.extend(
        (!batches.is_empty()).then(|| format!(", in batch {} of {}", batches.join(", "), incident.user)),
    );
    extent.extend(incident.job.iter().map(|job| format!(", first job {job}")));
    let details = [
        Some(extent),
        incident.error.as_ref().map(|error| format!("error: {error}")),
        incident.condition.as_ref().map(|condition| format!("condition: {condition}")),
        Some(incident.action.clone()),
    ];
    let head = format!(
        "{}  {what}{}",
        incident.began.strftime("%F %TZ"),
        if incident.open { " (open)" } else { "" }
    );
    std::iter::once(head).chain(details.into_iter().flatten().map(|detail| format!("  {detail}"))).collect()
}

impl Incidents {
    pub async fn run(self, context: &mut Context) -> Result {
        let mut incidents = context.connect.client()?.incidents().await?;
        incidents.retain(|incident| incident.open || !self.open);
        if incidents.is_empty() && !context.json {
            note(if self.open {
                "no incident is open"
            } else {
                "there has been no incident in the last seven days"
            });
        }
        incidents.iter().try_for_each(|incident| match context.json {
            true => context.out.json(incident),
            false => describe(incident).iter().try_for_each(|line| context.out.line(printable(line))),
        })
    }
}
