//! Metrics for Prometheus. They go to a file, since a taker opens no port.

use crate::error::Context;
use crate::os::disk::off_thread;
use crate::state::TakerStatus;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::sync::watch;

const PERIOD: Duration = Duration::from_secs(5);

type Gauge = (&'static str, &'static str, fn(&TakerStatus) -> u64);

const GAUGES: [Gauge; 8] = [
    ("connected", "Whether its last exchange with the server worked.", |status| status.is_connected.into()),
    ("set_aside", "Whether a fault of its own keeps it from taking jobs.", |status| status.has_fault.into()),
    ("draining", "Whether it takes no more jobs, and will leave.", |status| status.is_draining.into()),
    ("jobs", "Jobs that it runs, or has in its batch system.", |status| {
        (status.jobs - status.undelivered) as u64
    }),
    ("undelivered_results", "Results that the server has yet to acknowledge.", |status| {
        status.undelivered as u64
    }),
    ("cpus", "Cores that it offers.", |status| status.offered_cpus),
    ("busy_cpus", "Cores that its jobs have.", |status| status.cpus),
    ("written_timestamp_seconds", "When this was written.", |_| {
        jiff::Timestamp::now().as_second().max(0) as u64
    }),
];

/// The metrics of one taker, which has a loop for each of its spaces.
pub struct Metrics {
    pub file: PathBuf,
    pub taker: String,
    pub spaces: Vec<(String, watch::Receiver<TakerStatus>)>,
}

fn replace(file: &Path, text: &str) -> std::io::Result<()> {
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    new.write_all(text.as_bytes())?;
    // The collector runs under another account, and must be able to read the file.
    new.as_file().set_permissions(PermissionsExt::from_mode(0o644))?;
    new.persist(file).map(drop).map_err(|error| error.error)
}

impl Metrics {
    fn text(&self) -> prometheus::Result<String> {
        let registry = Registry::new();
        let options = |name: &str, help| {
            Opts::new(format!("jobspace_taker_{name}"), help).const_label("taker", &self.taker)
        };
        for (name, help, value) in GAUGES {
            let gauges = IntGaugeVec::new(options(name, help), &["space"])?;
            for (space, status) in &self.spaces {
                gauges.get_metric_with_label_values(&[space])?.set(value(&status.borrow()) as i64);
            }
            registry.register(Box::new(gauges))?;
        }
        let attempts = IntCounterVec::new(
            options("attempts_total", "Attempts that have ended here."),
            &["space", "end"],
        )?;
        for (space, status) in &self.spaces {
            let TakerStatus { succeeded, failed, .. } = *status.borrow();
            for (end, count) in [("succeeded", succeeded), ("failed", failed)] {
                attempts.get_metric_with_label_values(&[space, end])?.inc_by(count);
            }
        }
        registry.register(Box::new(attempts))?;
        TextEncoder.encode_to_string(&registry.gather())
    }

    pub async fn write(&self) -> io::Result<()> {
        let (file, text) = (self.file.clone(), self.text().map_err(io::Error::other)?);
        off_thread(move || replace(&file, &text)).await.context(|error| {
            format!("the metrics cannot be written to {}: {}", self.file.display(), error.kind())
        })
    }

    /// Rewrites the file periodically, and never returns. The file stays after the taker exits, and its timestamp shows that.
    pub async fn keep(&self) {
        let mut last = Ok(());
        loop {
            tokio::time::sleep(PERIOD).await;
            let written = self.write().await.map_err(|error| error.to_string());
            written
                .as_ref()
                .err()
                .filter(|_| written != last)
                .into_iter()
                .for_each(|error| tracing::warn!("{error}"));
            last = written;
        }
    }
}
