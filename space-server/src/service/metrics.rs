//! Gathers the metrics of this server and its spaces, as far as the caller may see them.

use super::admission::Authorized;
use super::permission::can;
use crate::registry::NamedSpace;
use prometheus::core::Collector;
use prometheus::proto::{LabelPair, MetricFamily};
use space_core::caller::Caller;
use space_core::error::{Kind, Result};
use space_core::meters::gauges;
use space_core::state_machine::{CountJobs, GetInfo, JobCounts, ListTakers};
use space_model::job::Status;
use space_model::wire::{EVERY, Role, TakerState};
use std::collections::BTreeMap;
use std::time::Duration;

/// The timeout for each space, so that one that hangs does not block the others' metrics.
const PATIENCE: Duration = Duration::from_secs(3);

/// Each reading is a series of its own in Prometheus.
const TAKERS_WITH_SENSORS: usize = 2000;

const STATES: [(TakerState, &str); 4] = [
    (TakerState::Working, "working"),
    (TakerState::Draining, "draining"),
    (TakerState::SetAside, "set-aside"),
    (TakerState::Suspected, "suspected"),
];

fn gauge(name: &str, help: &str, value: u64) -> Vec<MetricFamily> {
    let gauge = gauges(name, help, &[]);
    gauge.with_label_values::<&str>(&[]).set(value as i64);
    gauge.collect()
}

async fn state(space: &NamedSpace, caller: &Caller) -> Result<Vec<MetricFamily>> {
    let (engine, wait) = (&space.engine, Duration::ZERO);
    let (JobCounts(depths), info, takers) = tokio::try_join!(
        engine.call(caller.clone(), None, wait, CountJobs),
        engine.call(caller.clone(), None, wait, GetInfo),
        engine.call(caller.clone(), None, wait, ListTakers),
    )?;
    let jobs = gauges("jobspace_jobs", "Jobs by Status.", &["status"]);
    for (status, count) in Status::ALL.into_iter().zip(depths) {
        jobs.with_label_values(&[status.as_str()]).set(count as i64);
    }
    let by_state = gauges("jobspace_takers", "Takers that are connected.", &["state"]);
    for (state, word) in STATES {
        by_state
            .with_label_values(&[word])
            .set(takers.takers.iter().filter(|taker| taker.state == state).count() as i64);
    }
    let tuples = gauge("jobspace_tuples", "Tuples that templates see, jobs included.", info.tuples);
    let waiters =
        gauge("jobspace_waiting_requests", "Requests that wait, those of takers included.", info.waiters);
    let options = prometheus::Opts::new(
        "jobspace_sensor",
        "The latest readings of takers' sensors. An unknown one is left out.",
    );
    let sensors = prometheus::GaugeVec::new(options, &["taker", "sensor"])
        .map_err(|error| Kind::Internal.because(error.to_string()))?;
    for taker in
        takers.takers.iter().filter(|taker| taker.state != TakerState::Suspected).take(TAKERS_WITH_SENSORS)
    {
        for (name, reading) in &taker.sensors {
            reading.iter().for_each(|reading| sensors.with_label_values(&[&taker.name, name]).set(*reading));
        }
    }
    Ok([jobs.collect(), by_state.collect(), sensors.collect(), tuples, waiters].concat())
}

async fn of_space(space: &NamedSpace, caller: Caller) -> Vec<MetricFamily> {
    let state = tokio::time::timeout(PATIENCE, state(space, &caller)).await.ok().and_then(Result::ok);
    let mut families = gauge("jobspace_space_up", "Whether the space answers.", state.is_some().into());
    families.extend(state.into_iter().flatten());
    // These metrics cover all owners, so only a caller who sees all gets them.
    families.extend(caller.sees_all.then(|| space.engine.meters().collect()).into_iter().flatten());
    let mut label = LabelPair::default();
    label.set_name("space".into());
    label.set_value(space.name.clone());
    for metric in families.iter_mut().flat_map(|family| family.mut_metric()) {
        let own = metric.take_label();
        metric.set_label(std::iter::once(label.clone()).chain(own).collect());
    }
    families
}

impl Authorized<can::UseToken> {
    /// The metrics in Prometheus's text format. Those of the front end are added for a caller who sees all spaces.
    pub async fn metrics(&self, front_end: &dyn Collector) -> Result<String> {
        let spaces = self.service.registry.all();
        let each = spaces.iter().filter_map(|space| Some(of_space(space, self.reader_of(space)?)));
        let mut all = futures_util::future::join_all(each).await.concat();
        if let Some(Role::Admin | Role::Viewer) = self.identity.roles.in_space(EVERY) {
            all.extend(front_end.collect());
        }
        let mut families = BTreeMap::<String, MetricFamily>::new();
        for mut family in all.into_iter().filter(|family| !family.get_metric().is_empty()) {
            let metrics = family.take_metric();
            families.entry(family.name().into()).or_insert(family).mut_metric().extend(metrics);
        }
        let text = prometheus::TextEncoder.encode_to_string(&Vec::from_iter(families.into_values()));
        text.map_err(|error| Kind::Internal.because(format!("the metrics cannot be written: {error}")))
    }
}
