//! Follows the changes that match a template. A watcher pulls them from the log, so a slow one costs the space nothing.

use super::admission::Authorized;
use super::permission::can;
use crate::registry::NamedSpace;
use space_core::error::{Kind, Result};
use space_core::state_machine::ReadEvents;
use space_model::limits;
use space_model::template::Template;
use space_model::wire::Event;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::OwnedSemaphorePermit;

pub struct Watcher {
    space: Arc<NamedSpace>,
    /// Kept so that the watcher counts against its user's limits.
    admission: Authorized<can::Watch>,
    template: Arc<Template>,
    after: Option<u64>,
    _permit: OwnedSemaphorePermit,
}

impl Authorized<can::Watch> {
    /// Watches from the event `after` on, or else from the first call of [`Watcher::next`].
    pub fn watch(self, template: Template, after: Option<u64>) -> Result<Watcher> {
        let space = self.space()?;
        let full = |_| {
            Kind::Busy.because(format!("this space has {} watchers, which is its limit", limits::WATCHERS))
        };
        let _permit = space.watchers.clone().try_acquire_owned().map_err(full)?;
        Ok(Watcher { space, admission: self, template: template.into(), after, _permit })
    }
}

impl Watcher {
    /// Returns the next events, or none after `patience`, and the id of the last event that was examined.
    pub async fn next(&mut self, patience: Duration) -> Result<(Vec<Event>, u64)> {
        let start = Instant::now();
        loop {
            let request = ReadEvents { template: self.template.clone(), after: self.after };
            let wait = patience.saturating_sub(start.elapsed());
            let page = self.space.engine.call(self.admission.caller.clone(), None, wait, request).await?;
            self.after = Some(page.after);
            if !page.events.is_empty() || start.elapsed() >= patience {
                let events = page.events.into_iter().map(|event| event.event(&self.space.url));
                return Ok((events.collect::<Result<_>>()?, page.after));
            }
        }
    }
}
