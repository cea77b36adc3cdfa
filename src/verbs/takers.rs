//! Implements `space takers`, which lists, drains and stops takers.

use super::Context;
use crate::failure::Result;
use crate::terminal::{Table, note, printable};
use clap::{Args, Subcommand};
use space_client::{Stop, TakerInfo, TakerState};
use space_model::text::counted;
use space_model::units::{format_duration, format_size, seconds};
use space_model::wire::Changed;

#[derive(Args)]
pub struct Takers {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// List the takers, which is also the default
    List,
    /// Make takers and their pilots finish their running jobs, and then exit
    Drain {
        /// The takers, by the names that the list shows
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
    /// Ask a taker to run one of the remedies in its site file; `space incidents` shows the outcome
    Remedy {
        /// The taker
        #[arg(value_name = "NAME")]
        name: String,
        /// The remedy's name
        remedy: String,
    },
    /// Make takers and their pilots hand their jobs back, and exit at once
    Stop {
        /// The takers, by the names that the list shows
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

impl Takers {
    pub async fn run(self, context: &mut Context) -> Result {
        let (names, stop, verb) = match self.action.unwrap_or(Action::List) {
            Action::List => return list(context).await,
            Action::Remedy { name, remedy } => {
                let changed = context.connect.client()?.request_remedy(&name, &remedy).await?;
                if context.json {
                    return context.out.json(&Changed { changed });
                }
                note(format_args!(
                    "asked {} named {name} for {remedy}; `space incidents` shows the outcome",
                    counted(changed, "taker")
                ));
                return Ok(());
            }
            Action::Drain { names } => (names, Stop::Drain, "drain"),
            Action::Stop { names } => (names, Stop::Now, "stop"),
        };
        let (client, mut changed) = (context.connect.client()?, 0);
        for name in names {
            let takers = client.stop_taker(&name, stop).await?;
            changed += takers;
            if !context.json {
                note(format_args!("{} named {name} will {verb}", counted(takers, "taker")));
            }
        }
        if context.json { context.out.json(&Changed { changed }) } else { Ok(()) }
    }
}

/// Sorts the takers into tree order, each after its parent, and returns each with its depth.
fn tree(takers: Vec<TakerInfo>) -> Vec<(usize, TakerInfo)> {
    let names: std::collections::HashSet<_> = takers.iter().map(|taker| taker.name.clone()).collect();
    let mut children = std::collections::BTreeMap::<_, Vec<_>>::new();
    for taker in takers.into_iter().rev() {
        children.entry(taker.parent.clone().filter(|parent| names.contains(parent))).or_default().push(taker);
    }
    let mut rows = Vec::new();
    // The roots come first. Takers report their own parents, so there may be cycles, which are listed afterwards.
    while let Some((_, roots)) = children.pop_first() {
        let mut pending: Vec<_> = roots.into_iter().map(|taker| (0, taker)).collect();
        while let Some((depth, taker)) = pending.pop() {
            pending.extend(
                children
                    .remove(&Some(taker.name.clone()))
                    .into_iter()
                    .flatten()
                    .map(|child| (depth + 1, child)),
            );
            rows.push((depth, taker));
        }
    }
    rows
}

/// What the table has no column for.
fn further_resources(taker: &TakerInfo) -> Option<String> {
    let sizes: Vec<_> =
        taker.gpu_sizes.iter().filter(|size| **size > 0).map(|size| format_size(*size)).collect();
    let named = taker
        .bookings
        .iter()
        .filter(|booking| !matches!(&*booking.name, "cpus" | "memory" | "gpus" | "disk"));
    let named =
        named.map(|booking| format!("{} of {} ({} in use)", booking.amount, booking.name, booking.used));
    let rates = [(taker.link.download_rate, "down"), (taker.link.upload_rate, "up")].into_iter();
    let rates: Vec<_> =
        rates.filter_map(|(rate, way)| Some(format!("{}/s {way}", format_size(rate?)))).collect();
    let all: Vec<_> = (!sizes.is_empty())
        .then(|| format!("GPUs with {}", sizes.join(", ")))
        .into_iter()
        .chain(named)
        .chain((!rates.is_empty()).then(|| format!("a link of {}", rates.join(" and "))))
        .chain((taker.kept_bytes > 0).then(|| format!("{} of kept outputs", format_size(taker.kept_bytes))))
        .collect();
    (!all.is_empty()).then(|| all.join("; "))
}

async fn list(context: &mut Context) -> Result {
    let (depths, takers): (Vec<_>, Vec<_>) =
        tree(context.connect.client()?.takers().await?).into_iter().unzip();
    if takers.is_empty() && !context.json {
        note("no taker is connected that you may use; start one with `job-taker`");
    }
    let depths = std::cell::RefCell::new(depths.into_iter());
    let mut table =
        Table::new(["NAME", "STATE", "USER", "HOST", "CPUS", "MEMORY", "GPUS", "JOBS", "DONE", "TAGS"]);
    context.out.list(context.json, &takers, &mut table, |taker| {
        let state = match taker.state {
            TakerState::Suspected => {
                format!("suspected, silent for {}", format_duration(seconds(taker.silent_seconds.round())))
            }
            TakerState::SetAside => "set aside".into(),
            TakerState::Working => match &taker.mode {
                Some(mode) => format!("{mode} mode"),
                None => if taker.jobs == 0 { "idle" } else { "working" }.into(),
            },
            TakerState::Draining | TakerState::Leaving => "draining".into(),
        };
        let [cpus, gpus, jobs, done] = [taker.resources.cpus, taker.resources.gpus, taker.jobs, taker.done]
            .map(|count| count.to_string());
        [
            format!("{}{}", "  ".repeat(depths.borrow_mut().next().unwrap_or(0).min(8)), taker.name),
            state,
            taker.user.clone(),
            taker.host.clone(),
            cpus,
            format_size(taker.resources.memory),
            gpus,
            jobs,
            done,
            taker.tags.join(","),
        ]
    })?;
    for (taker, reason) in
        takers.iter().filter(|_| !context.json).filter_map(|taker| Some((taker, taker.reason.as_ref()?)))
    {
        let left =
            taker.aside_seconds.map(|left| format!(" for another {}", format_duration(seconds(left.ceil()))));
        let state = if taker.state == TakerState::SetAside { " is set aside" } else { "" };
        context.out.line(printable(&format!(
            "{}{state}{}: {reason}",
            taker.name,
            left.unwrap_or_default()
        )))?;
    }
    for taker in takers.iter().filter(|_| !context.json) {
        if let Some(resources) = further_resources(taker) {
            context.out.line(printable(&format!("{} has {resources}", taker.name)))?;
        }
        taker
            .pending
            .iter()
            .try_for_each(|pending| context.out.line(printable(&format!("{}: {pending}", taker.name))))?;
    }
    Ok(())
}
