//! The line of --bar, --eta and --progress on standard error.

use super::printer;
use crate::parallel::Options;
use crate::parallel::halt::Tally;
use crate::progress::format_estimate;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

const BAR_WIDTH: u64 = 20;

pub struct Meter {
    is_wanted: bool,
    has_bar: bool,
    /// On a terminal the line is redrawn in place. A log gets a new one, less often.
    is_terminal: bool,
    began: Instant,
    drawn: Option<Instant>,
    is_visible: bool,
}

impl Meter {
    pub const INTERVAL: Duration = Duration::from_millis(100);

    pub fn new(options: &Options) -> Self {
        Self {
            is_wanted: options.bar || options.eta || options.progress,
            has_bar: options.bar,
            is_terminal: std::io::stderr().is_terminal(),
            began: Instant::now(),
            drawn: None,
            is_visible: false,
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    fn line(&self, Tally { done, failed, total }: Tally, running: usize) -> String {
        let counts = format!("done, {failed} failed, {running} under way");
        let Some(total) = total.filter(|total| *total > 0) else { return format!("{done} {counts}") };
        let filled = "#".repeat((done.min(total) * BAR_WIDTH / total) as usize);
        let bar = if self.has_bar { format!("[{filled:-<0$}] ", BAR_WIDTH as usize) } else { String::new() };
        let left = (done > 0 && done < total).then(|| {
            format!(
                ", ETA {}",
                format_estimate(self.began.elapsed().as_secs_f64() * (total - done) as f64 / done as f64)
            )
        });
        format!("{bar}{}% {done}/{total} {counts}{}", done * 100 / total, left.unwrap_or_default())
    }

    pub fn show(&mut self, tally: Tally, running: usize, is_last: bool) {
        let interval = if self.is_terminal { Self::INTERVAL } else { Duration::from_secs(1) };
        if self.is_wanted && (is_last || self.drawn.is_none_or(|drawn| drawn.elapsed() >= interval)) {
            self.clear();
            (self.drawn, self.is_visible) = (Some(Instant::now()), self.is_terminal && !is_last);
            let line = self.line(tally, running) + if self.is_visible { "" } else { "\n" };
            printer::write(1, line.as_bytes()).ok();
        }
    }

    pub fn clear(&mut self) {
        if std::mem::take(&mut self.is_visible) {
            printer::write(1, b"\r\x1b[K").ok();
        }
    }
}
