use super::Context;
use crate::failure::Result;
use crate::terminal::{Table, note};
use space_model::units::{format_duration, format_size, seconds};
use space_model::wire::TakerState;

/// A working taker is heard from far more often than this.
const SILENT_SECONDS: f64 = 2.0;

pub async fn run(context: &mut Context) -> Result {
    let takers = context.connect.client()?.takers().await?;
    if takers.is_empty() && !context.json {
        note("no taker is connected; start one with `job-taker`");
    }
    let mut table = Table::new(["NAME", "STATE", "HOST", "CPUS", "MEMORY", "GPUS", "JOBS", "DONE", "TAGS"]);
    context.out.list(context.json, &takers, &mut table, |taker| {
        let state = match taker.state {
            _ if taker.silent_seconds > SILENT_SECONDS => {
                format!("silent for {}", format_duration(seconds(taker.silent_seconds.round())))
            }
            TakerState::Working => if taker.jobs == 0 { "idle" } else { "working" }.into(),
            TakerState::Draining | TakerState::Leaving => "draining".into(),
        };
        let [cpus, gpus, jobs, done] = [taker.resources.cpus, taker.resources.gpus, taker.jobs, taker.done]
            .map(|count| count.to_string());
        [
            taker.name.clone(),
            state,
            taker.host.clone(),
            cpus,
            format_size(taker.resources.memory),
            gpus,
            jobs,
            done,
            taker.tags.join(","),
        ]
    })
}
