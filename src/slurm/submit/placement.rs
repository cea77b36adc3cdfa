//! Turns partitions, features and node lists into the sites, tags and hosts that a job requires.

use crate::failure::{Result, usage};
use crate::slurm::options::Options;
use crate::slurm::status::Cluster;
use crate::slurm::{ALL, values};
use space_client::{Client, JobSpec};
use std::time::{Duration, Instant};

/// Takers need a moment to come back after the server has restarted.
const REJOINING: Duration = Duration::from_secs(10);

async fn cluster(client: &Client) -> Result<Cluster> {
    let began = Instant::now();
    loop {
        let cluster = Cluster::ask(client).await?;
        if !cluster.nodes.is_empty() || began.elapsed() > REJOINING {
            return Ok(cluster);
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

pub async fn require(client: &Client, options: &Options, spec: &mut JobSpec) -> Result {
    let constraint = options.get("constraint").unwrap_or_default();
    if constraint.contains(['|', '*', '[', '(']) {
        usage!(
            "the option --constraint={constraint} is not supported by Jobspace; name tags that the taker must all have, as in a&b"
        );
    }
    let features = constraint.split(['&', ',']).filter(|tag| !tag.is_empty());
    let mut tags: Vec<&str> = features.chain(super::gpus(options)?.kinds).collect();
    let partitions: Vec<_> =
        options.get("partition").unwrap_or_default().split(',').filter(|name| !name.is_empty()).collect();
    let partitions = if partitions.contains(&ALL) { Vec::new() } else { partitions };
    if !partitions.is_empty() || !tags.is_empty() {
        let cluster = cluster(client).await?;
        let known = cluster.partitions();
        if let Some(name) = partitions.iter().find(|name| !known.contains(name)) {
            usage!(
                "invalid partition specified: {name}\nBatch job submission failed: Invalid partition name specified; a partition is a connected taker's site or tag, and `sinfo` lists them"
            );
        } else if let Some(tag) = tags.iter().find(|tag| !cluster.nodes.iter().any(|node| node.has_tag(tag)))
        {
            usage!(
                "Batch job submission failed: Invalid feature specification; a feature or a type of GPU is a tag, and no connected taker has the tag {tag}"
            );
        }
        let is_site = |name: &str| cluster.nodes.iter().any(|node| node.site == name);
        match partitions[..] {
            [tag] if !is_site(tag) => tags.push(tag),
            _ => {
                let nodes =
                    cluster.nodes.iter().filter(|node| partitions.iter().any(|name| cluster.has(name, node)));
                spec.requires.sites = nodes
                    .map(|node| node.site.clone())
                    .collect::<std::collections::BTreeSet<_>>()
                    .into_iter()
                    .collect();
            }
        }
    }
    spec.requires.tags = tags.into_iter().map(String::from).collect();
    let wanted = options.parse("nodelist", values::hosts)?.unwrap_or_default();
    if wanted.len() > 1 {
        usage!(
            "the option --nodelist with several nodes is not supported by Jobspace, whose sbatch gives a job one node"
        );
    }
    let excluded = options.parse("exclude", values::hosts)?.unwrap_or_default();
    spec.requires.hosts = wanted.into_iter().chain(excluded.iter().map(|host| format!("!{host}"))).collect();
    Ok(())
}
