//! Reads each sensor at its own pace. One that fails or hangs is unknown, and holds up no other.

use super::Shared;
use crate::os::{disk, host, tool};
use crate::site::Sensor;
use space_model::text::excerpt;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

/// The time between readings of the built-in sensors, and how long one may take.
pub const PERIOD: Duration = Duration::from_secs(10);
/// Measuring the disk's speed loads it, so that is done seldom, and not at the start of a short run.
const SPEED_PERIOD: Duration = Duration::from_secs(600);
const SPEED_DELAY: Duration = Duration::from_secs(3);

type Probe = Arc<dyn Fn() -> Option<f64> + Send + Sync>;

enum Source {
    Command(Sensor),
    /// It runs on a thread of its own. One that hangs is waited for again, so that threads do not pile up.
    BuiltIn(Probe, Option<oneshot::Receiver<Option<f64>>>),
}

pub async fn ask(shared: &Shared, sensor: &Sensor) -> Result<f64, String> {
    let printed = tool::run_unattended(shared.command(&sensor.command), sensor.time)
        .await
        .map_err(|error| error.to_string())?;
    let number = printed.trim().trim_end_matches('%').parse().ok().filter(|number: &f64| number.is_finite());
    number.ok_or_else(|| format!("it printed {:?}, and not one number", excerpt(&printed)))
}

impl Source {
    async fn read(&mut self, shared: &Shared) -> Result<f64, String> {
        let (probe, running) = match self {
            Self::Command(sensor) => return ask(shared, sensor).await,
            Self::BuiltIn(probe, running) => (probe.clone(), running),
        };
        let answer = running.get_or_insert_with(|| {
            let (send, answer) = oneshot::channel();
            std::thread::Builder::new().spawn(move || send.send(probe())).ok();
            answer
        });
        let reading = tokio::time::timeout(PERIOD, answer).await.map_err(|_| "it hangs")?;
        *running = None;
        reading.ok().flatten().ok_or_else(|| "it cannot be read".into())
    }
}

async fn keep_reading(
    shared: Arc<Shared>,
    name: String,
    mut source: Source,
    (delay, every): (Duration, Duration),
) {
    let (mut rounds, mut failure) = (shared.round.subscribe(), None);
    if !delay.is_zero() && *rounds.borrow() == 0 {
        tokio::time::timeout(delay, rounds.changed()).await.ok();
    }
    loop {
        let round = *rounds.borrow_and_update();
        let reading = source.read(&shared).await;
        if let Some(error) = reading.as_ref().err().filter(|error| Some(*error) != failure.as_ref()) {
            tracing::warn!("the sensor {name} is unknown: {error}");
        }
        failure = reading.clone().err();
        shared.condition.send_modify(|condition| _ = condition.readings.insert(name.clone(), reading.ok()));
        shared.read_for.send_modify(|read_for| _ = read_for.insert(name.clone(), round));
        tokio::time::timeout(every, rounds.changed()).await.ok();
    }
}

pub fn start(shared: &Arc<Shared>) -> Vec<AbortOnDropHandle<()>> {
    let site = &shared.site;
    let (work, written, gpus) = (site.work(), site.work(), site.devices.clone().unwrap_or_default());
    let (usual, has_gpus) = ((Duration::ZERO, PERIOD), !gpus.ids.is_empty());
    let built_in: [(&str, Probe, _); 5] = [
        ("load", Arc::new(host::load), usual),
        ("free_memory", Arc::new(|| Some(host::free_memory()? as f64)), usual),
        ("free_disk", Arc::new(move || Some(host::free_disk(&work)? as f64)), usual),
        ("disk_speed", Arc::new(move || disk::write_speed(&written).ok()), (SPEED_DELAY, SPEED_PERIOD)),
        ("gpu_use", Arc::new(move || gpus.percent_busy()), usual),
    ];
    let is_used = |name: &str| {
        site.reports(name)
            || site
                .remedies
                .iter()
                .flat_map(|remedy| &remedy.when)
                .any(|when| when.to_lowercase().contains(name))
    };
    let built_in =
        built_in.into_iter().filter(|(name, ..)| is_used(name) && (has_gpus || *name != "gpu_use"));
    let built_in = built_in.map(|(name, probe, pace)| (name.to_owned(), Source::BuiltIn(probe, None), pace));
    let own = site.sensors.iter().map(|(name, sensor)| {
        (name.clone(), Source::Command(sensor.clone()), (Duration::ZERO, sensor.every))
    });
    let start = |(name, source, pace): (String, _, _)| {
        shared.condition.send_modify(|condition| _ = condition.readings.insert(name.clone(), None));
        AbortOnDropHandle::new(tokio::spawn(keep_reading(shared.clone(), name, source, pace)))
    };
    built_in.chain(own).map(start).collect()
}
