//! Implements `sinfo`.

use super::CLUSTERS;
use super::cluster::{Cluster, Node};
use super::columns::{self, Field, Format};
use crate::failure::Result;
use crate::slurm::options::{Options, Syntax};
use crate::slurm::{ALL, connection, values};
use crate::terminal::Out;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

const SYNTAX: Syntax = Syntax {
    usage: "sinfo [OPTIONS]",
    honoured: &[
        "p:partition= n:nodes= t:states= N:Node s:summarize l:long o:format= O:Format= h:noheader S:sort=",
    ],
    ignored: &[CLUSTERS, "a:all e:exact hide noconvert r:responding"],
    refused: &[
        ("i:iterate=", "run sinfo under `watch`"),
        ("R:list-reasons", "`space takers` tells why a taker gets no jobs"),
    ],
    has_command: false,
};

/// Nodes of one partition that agree in all fields that are shown.
struct Row {
    partition: String,
    nodes: Vec<Rc<Node>>,
}

impl Row {
    fn first(&self, text: impl Fn(&Node) -> String) -> String {
        self.nodes.first().map_or("n/a".into(), |node| text(node))
    }

    fn names(&self) -> String {
        self.nodes
            .iter()
            .map(|node| &*node.name)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect::<Vec<_>>()
            .join(",")
    }

    /// Sums what is allocated, idle, out of use and there in all. `count` gives a node's busy and total amounts.
    fn usage(&self, count: impl Fn(&Node) -> (u64, u64)) -> [u64; 4] {
        self.nodes.iter().fold([0; 4], |[busy, idle, other, all], node| {
            let ((used, has), is_up) =
                (count(node), ["idle", "mixed", "allocated"].contains(&node.state().0));
            let (free, unusable) = if is_up { (has - used, 0) } else { (0, has - used) };
            [busy + used, idle + free, other + unusable, all + has]
        })
    }

    fn node_usage(&self) -> [String; 4] {
        self.usage(|node| (node.busy_cpus().min(1), 1)).map(|count| count.to_string())
    }
}

/// The fields that sum up several nodes.
const SUMS: &str = "DNCFA";

static FIELDS: [Field<Row>; 26] = [
    Field(Some('P'), "Partition", "PARTITION", |row| {
        format!("{}{}", row.partition, if row.partition == ALL { "*" } else { "" })
    }),
    Field(Some('R'), "PartitionName", "PARTITION", |row| row.partition.clone()),
    Field(Some('a'), "Available", "AVAIL", |_| "up".into()),
    Field(Some('l'), "Time", "TIMELIMIT", |_| "infinite".into()),
    Field(Some('L'), "DefaultTime", "DEFAULTTIME", |_| "n/a".into()),
    Field(Some('p'), "PriorityTier", "PRIO_TIER", |_| "1".into()),
    Field(Some('s'), "Size", "JOB_SIZE", |_| "1".into()),
    Field(Some('r'), "Root", "ROOT", |_| "no".into()),
    Field(Some('h'), "OverSubscribe", "OVERSUBSCRIBE", |_| "NO".into()),
    Field(Some('g'), "Groups", "GROUPS", |_| "all".into()),
    Field(Some('D'), "Nodes", "NODES", |row| row.nodes.len().to_string()),
    Field(Some('N'), "NodeList", "NODELIST", Row::names),
    Field(Some('C'), "CPUsState", "CPUS(A/I/O/T)", |row| {
        row.usage(|node| (node.busy_cpus(), node.taker.resources.cpus))
            .map(|count| count.to_string())
            .join("/")
    }),
    Field(Some('F'), "NodeAIOT", "NODES(A/I/O/T)", |row| row.node_usage().join("/")),
    Field(Some('A'), "NodeAI", "NODES(A/I)", |row| row.node_usage()[..2].join("/")),
    Field(Some('n'), "NodeHost", "HOSTNAMES", |row| row.first(|node| node.name.clone())),
    Field(Some('t'), "StateCompact", "STATE", |row| row.first(|node| node.state().1.into())),
    Field(Some('T'), "StateLong", "STATE", |row| row.first(|node| node.state().0.into())),
    Field(Some('E'), "Reason", "REASON", |row| {
        row.first(|node| node.taker.reason.clone().unwrap_or("none".into()))
    }),
    Field(Some('c'), "CPUs", "CPUS", |row| row.first(|node| node.taker.resources.cpus.to_string())),
    Field(Some('z'), "SocketCoreThread", "S:C:T", |row| {
        row.first(|node| format!("{}:1:1", node.taker.resources.cpus))
    }),
    Field(Some('m'), "Memory", "MEMORY", |row| {
        row.first(|node| (node.taker.resources.memory >> 20).to_string())
    }),
    Field(Some('G'), "Gres", "GRES", |row| row.nodes.first().map_or("(null)".into(), |node| node.gres())),
    Field(Some('f'), "Features", "AVAIL_FEATURES", |row| row.first(Node::features)),
    Field(Some('d'), "Disk", "TMP_DISK", |_| "0".into()),
    Field(Some('w'), "Weight", "WEIGHT", |_| "1".into()),
];

pub async fn sinfo(words: &[String], out: &mut Out) -> Result {
    let options = Options::from_variables("SINFO_FORMAT:format").then(SYNTAX.read(words)?);
    options.refuse_operands()?;
    let cluster = Cluster::ask(&connection::client()?).await?;
    let partitions = cluster.partitions();
    let width = partitions.iter().map(|name| name.len() + 1).fold(9, usize::max);
    let names = cluster.nodes.iter().map(|node| node.name.len()).fold(8, usize::max);
    let usual = match (options.has("Node"), options.has("long")) {
        _ if options.has("summarize") => format!("%{width}P %.5a %.10l %.16F %N"),
        (true, true) => format!("%{names}N %.7D %.{width}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
        (true, false) => format!("%{names}N %.7D %.{width}P %6t"),
        (false, true) => format!("%{width}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"),
        (false, false) => format!("%{width}P %.5a %.10l %.6D %.6t %N"),
    };
    let (format, hosts) = (Format::read(&options, &usual, &FIELDS)?, options.parse("nodes", values::hosts)?);
    let states = options.list("states");
    let is_wanted = |node: &Node| {
        let (long, short) = node.state();
        hosts.as_ref().is_none_or(|hosts| hosts.contains(&node.name))
            && (states.is_empty()
                || states.iter().any(|state| [long, short, "all"].contains(&&*state.to_lowercase())))
    };
    let (mut rows, mut positions) = (Vec::<Row>::new(), HashMap::new());
    for partition in partitions.into_iter().filter(|name| options.admits("partition", name)) {
        let mut nodes =
            cluster.nodes.iter().filter(|node| cluster.has(partition, node) && is_wanted(node)).peekable();
        if nodes.peek().is_none() && !options.has("Node") && hosts.is_none() {
            rows.push(Row { partition: partition.into(), nodes: Vec::new() });
        }
        for node in nodes {
            let row = Row { partition: partition.into(), nodes: vec![node.clone()] };
            let shown = format.fields().filter(|field| field.0.is_none_or(|letter| !SUMS.contains(letter)));
            let own = options.has("Node").then(|| format!("{partition} {}", node.taker.name));
            match *positions
                .entry(shown.map(|field| field.3(&row)).chain(own).collect::<Vec<_>>())
                .or_insert(rows.len())
            {
                position if position == rows.len() => rows.push(row),
                position if rows[position].nodes.iter().any(|other| Rc::ptr_eq(other, node)) => {}
                position => rows[position].nodes.push(node.clone()),
            }
        }
    }
    columns::sort(
        &mut rows,
        options.get("sort").unwrap_or(if options.has("Node") { "N" } else { "" }),
        &FIELDS,
    )?;
    format.print(&options, &rows, out)
}
