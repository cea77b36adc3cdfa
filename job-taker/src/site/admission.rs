//! Decides which jobs the site admits right now, based on its opening hours and its load.

use crate::Site;
use crate::os::host;
use space_model::wire::Demand;
use std::time::Duration;
use tokio::time::Instant;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Admission {
    /// Why no job may start.
    pub closed: Option<String>,
    pub closes: Option<Instant>,
    /// The batches that the plug-in accepts, best first, and its error if it failed.
    pub batches: Option<Vec<u64>>,
    pub failure: Option<String>,
}

impl Admission {
    /// Checks the hours and the load, but not the plug-in. `own` is the number of cores that the taker's own jobs use.
    pub fn measure(site: &Site, own: u64) -> Self {
        let left = site.hours.as_ref().and_then(|hours| hours.left(jiff::Zoned::now().datetime()));
        let is_loaded = |most: &f64| host::load().is_some_and(|load| load - own as f64 > *most);
        let closed = match (left, site.max_load.filter(is_loaded)) {
            (Some(Duration::ZERO), _) => Some("it is outside its hours".into()),
            (_, Some(most)) => Some(format!("others load its machine beyond its max_load of {most}")),
            _ => None,
        };
        Self {
            closed,
            closes: left.map(|left| Instant::now() + left),
            batches: (!site.plugin.is_empty()).then(Vec::new),
            failure: None,
        }
    }

    /// The part of the demand that the plug-in accepts, best first.
    pub fn select(&self, demand: &[Demand]) -> Vec<Demand> {
        let Some(batches) = &self.batches else { return demand.into() };
        batches
            .iter()
            .flat_map(|batch| demand.iter().filter(|group| group.batch == *batch))
            .cloned()
            .collect()
    }
}
