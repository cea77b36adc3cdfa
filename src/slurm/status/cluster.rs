//! Describes the connected takers as Slurm's nodes, and their sites and tags as partitions.

use crate::failure::Result;
use crate::slurm::{ALL, short_name};
use space_client::Client;
use space_model::slurm::APPLICATION;
use space_model::wire::{TakerInfo, TakerState};
use std::collections::BTreeSet;
use std::rc::Rc;

pub struct Node {
    pub name: String,
    pub site: String,
    pub taker: TakerInfo,
}

impl Node {
    pub fn has_tag(&self, tag: &str) -> bool {
        self.taker.tags.iter().any(|own| own == tag)
    }

    pub fn busy_cpus(&self) -> u64 {
        let cores = self
            .taker
            .bookings
            .iter()
            .find(|booking| booking.name == "cpus")
            .filter(|_| self.taker.mode.is_none());
        cores.map_or(0, |cores| cores.used.ceil() as u64).min(self.taker.resources.cpus)
    }

    /// The long and the short name of its state.
    pub fn state(&self) -> (&'static str, &'static str) {
        match (self.taker.state, self.busy_cpus()) {
            (TakerState::Suspected, _) => ("down", "down"),
            (TakerState::Working, 0) => ("idle", "idle"),
            (TakerState::Working, busy) if busy < self.taker.resources.cpus => ("mixed", "mix"),
            (TakerState::Working, _) => ("allocated", "alloc"),
            (_, 0) => ("drained", "drain"),
            _ => ("draining", "drng"),
        }
    }

    pub fn gres(&self) -> String {
        Some(self.taker.resources.gpus)
            .filter(|count| *count > 0)
            .map_or("(null)".into(), |count| format!("gpu:{count}"))
    }

    pub fn features(&self) -> String {
        if self.taker.tags.is_empty() { "(null)".into() } else { self.taker.tags.join(",") }
    }
}

pub struct Cluster {
    pub nodes: Vec<Rc<Node>>,
}

impl Cluster {
    pub async fn ask(client: &Client) -> Result<Self> {
        let mut takers = client.takers().await?;
        takers.retain(|taker| taker.applications.iter().any(|name| name == APPLICATION));
        // A taker behind a relay has a parent too, but is a site of its own.
        let with_pilots: BTreeSet<_> =
            takers.iter().filter(|taker| taker.mode.is_some()).map(|taker| taker.name.clone()).collect();
        let node = |taker: TakerInfo| Node {
            name: if taker.mode.is_some() { taker.name.clone() } else { short_name(&taker.host).into() },
            site: taker
                .parent
                .clone()
                .filter(|parent| with_pilots.contains(parent))
                .unwrap_or_else(|| taker.name.clone()),
            taker,
        };
        Ok(Self { nodes: takers.into_iter().map(node).map(Rc::new).collect() })
    }

    /// The default comes first. Names with spaces or commas are left out, since clients split at those.
    pub fn partitions(&self) -> Vec<&str> {
        let names =
            self.nodes.iter().flat_map(|node| node.taker.tags.iter().chain([&node.site])).map(String::as_str);
        let names: BTreeSet<_> = names.filter(|name| *name != ALL && !name.contains([' ', ','])).collect();
        [ALL].into_iter().chain(names).collect()
    }

    /// A site's name wins over a tag's.
    pub fn has(&self, partition: &str, node: &Node) -> bool {
        partition == ALL
            || node.site == partition
            || node.has_tag(partition) && self.nodes.iter().all(|other| other.site != partition)
    }
}
