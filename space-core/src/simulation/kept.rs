//! Simulates pipelines whose files stay at their sites: the disks that hold and lose them, and the owner's downloads. It checks
//! that no result rests on a file that has since been replaced.

use super::{LEASE, Message, Sender, World};
use crate::state_machine::WantFile;
use fastrand::Rng;
use job_taker::TakerCore;
use space_model::job::{Content, JobInfo, JobResult};
use space_model::spec::{Axis, JobSpec, Range, SiteStore, Source};
use space_model::wire::{Assignment, FileOrders, KeptFile};
use space_model::workflow::{CompiledStep, Keep, Node, Step, When, Workflow};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::time::Duration;

const OUTPUT: &str = "out";
const SIZE: u64 = 100_000;

fn hash_of(value: impl Hash) -> String {
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(value)).repeat(4)
}

/// Each step reads one or two earlier ones, job by job or as a whole. The third argument says whether every run of a job makes
/// another file.
pub fn pipeline(random: &mut Rng) -> Vec<CompiledStep> {
    let (mut workflow, width) = (Workflow::new(), random.i64(1..=4));
    let mut sweeps = Vec::new();
    for number in 0..random.usize(2..6) {
        let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
        let arguments = [pick(&["0.3", "3", "8"]), pick(&["0", "0", "0", "0.2"]), pick(&["same", "varies"])];
        let mut job = JobSpec::program("x").args(arguments).output(OUTPUT).retries(2);
        sweeps.push(random.u8(..4) > 0);
        if sweeps[number] {
            job = job.sweep(Axis::range("n", Range::new(1, width, 1)));
        }
        job.recovery.replicas = (random.u8(..8) == 0).then_some(2);
        let keep = if random.u8(..4) == 0 { Keep::Server } else { Keep::Site };
        let mut step = Step::new(format!("s{number}"), job).keep(keep);
        for parent in (0..number.min(2)).map(|_| random.usize(..number)).collect::<BTreeSet<_>>() {
            let name = format!("s{parent}");
            if sweeps[number] && sweeps[parent] && random.u8(..4) > 0 {
                step = step.after_each(&name, When::Success);
            }
            step = step.input(&name, OUTPUT, &name);
        }
        workflow = workflow.step(step);
    }
    workflow.compile().unwrap()
}

/// What the server's disk holds, and what each attempt has read.
#[derive(Default)]
pub struct Files {
    on_server: BTreeSet<String>,
    folders: BTreeMap<String, Vec<String>>,
    read_by_lease: BTreeMap<String, BTreeSet<String>>,
    next_download: Duration,
}

fn output(job: &JobInfo) -> Option<&String> {
    job.files.get(OUTPUT).filter(|_| job.succeeded())?.hash.as_ref()
}

pub fn want(from: Sender, hash: String) -> Message {
    Message::new(from, None, Duration::ZERO, move || WantFile { hash: hash.clone(), owner: None })
}

impl Files {
    /// Stores a listing of these jobs' outputs, and returns its hash.
    pub fn gather<'a>(&mut self, jobs: impl Iterator<Item = &'a JobInfo>) -> String {
        let members: Vec<_> = jobs.filter_map(output).cloned().collect();
        self.folders.entry(hash_of(&members)).insert_entry(members).key().clone()
    }

    fn inputs(&self, job: &Assignment) -> BTreeSet<String> {
        let hashes = job.spec.files.inputs.iter().flat_map(|input| match input.source.parse().unwrap() {
            Source::File { hash, .. } => vec![hash],
            Source::Tree { hash } => self.folders[&hash].clone(),
            _ => Vec::new(),
        });
        hashes.collect()
    }

    /// Checks that a job which has succeeded has read the present output of each parent.
    pub fn check(&self, job: &JobInfo, steps: &[Node], batch: &[&JobInfo]) {
        let Some(lease) = output(job).and(job.stdout.as_ref()).and_then(|stdout| stdout.data.as_ref()) else {
            return;
        };
        let of_step = |name: &str| -> Vec<_> {
            batch.iter().filter(|other| other.step.as_deref() == Some(name)).copied().collect()
        };
        let node = steps.iter().find(|node| job.step.as_ref() == Some(&node.name)).unwrap();
        let position = of_step(&node.name).iter().position(|other| other.id == job.id).unwrap();
        let read = &self.read_by_lease[str::from_utf8(lease).unwrap()];
        for flow in &node.inputs {
            let (all, is_each) =
                (of_step(&flow.step), node.after_each.iter().any(|edge| edge.from == flow.step));
            for parent in if is_each { &all[position..=position] } else { &all } {
                let is_current = output(parent).is_none_or(|hash| read.contains(hash));
                assert!(is_current, "{job:#?} rests on a replaced file of {parent:#?}");
            }
        }
    }
}

/// Asks for the outputs of these jobs once the faults are over. Returns when to look again, unless the server has them all.
pub fn download<'a>(jobs: impl Iterator<Item = &'a JobInfo>, world: &mut World) -> Option<Duration> {
    let lacking: Vec<_> =
        jobs.filter_map(output).filter(|hash| !world.files.on_server.contains(*hash)).collect();
    if !lacking.is_empty() && world.files.next_download <= world.now {
        world.files.next_download = world.now + if world.injects_faults() { 4 * LEASE } else { LEASE / 4 };
        let asked = if world.injects_faults() { &lacking[..1] } else { &lacking };
        asked.iter().for_each(|hash| world.send(want(Sender::Download, (*hash).clone())));
    }
    lacking.first().map(|_| world.files.next_download)
}

/// One site's store.
pub struct Disk {
    pub store: SiteStore,
    files: BTreeSet<KeptFile>,
}

impl Disk {
    pub fn new(random: &mut Rng) -> Self {
        let limit = SIZE * [3, 1000, 1000][random.usize(..3)];
        let store = SiteStore { id: format!("{:x}", random.u64(..)), limit: Some(limit) };
        Self { store, files: BTreeSet::new() }
    }

    pub fn list(&self) -> Vec<KeptFile> {
        self.files.iter().cloned().collect()
    }

    /// Loses a file without anybody's knowledge.
    pub fn damage(&mut self) {
        self.files.pop_first();
    }

    /// An input that is neither here nor on the server.
    pub fn lacking(&self, job: &Assignment, files: &Files) -> Option<String> {
        let is_here = |hash: &String| self.files.iter().any(|file| file.hash == *hash);
        files.inputs(job).into_iter().find(|hash| !files.on_server.contains(hash) && !is_here(hash))
    }

    /// Gives a pipeline's job its output. Returns whether that stays here.
    pub fn write(&mut self, job: &Assignment, result: &mut JobResult, files: &mut Files) -> bool {
        let Some(kind) = job.spec.command.arguments.get(2).filter(|_| result.exit_code == Some(0)) else {
            return false;
        };
        let read = files.inputs(job);
        let hash = hash_of((&job.id, &read, (kind == "varies").then_some(&job.lease)));
        files.read_by_lease.insert(job.lease.clone(), read);
        let mut content = Content::default();
        (content.size, content.hash) = (SIZE, Some(hash.clone()));
        if job.keep.as_ref().is_some_and(|keep| keep.room >= SIZE) {
            (content.kept_at, result.store) = (Some("site".into()), Some(self.store.id.clone()));
            self.files.insert(KeptFile { hash, lease: job.lease.clone() });
        } else {
            files.on_server.insert(hash);
        }
        result.files.insert(OUTPUT.into(), content);
        result.store.is_some()
    }

    pub fn follow(&mut self, orders: FileOrders, core: &mut TakerCore, files: &mut Files) {
        for file in orders.send {
            files.on_server.extend(self.files.get(&file).map(|file| file.hash.clone()));
            let is_sent = files.on_server.contains(&file.hash);
            core.note_sent(file, is_sent);
        }
        self.files.retain(|file| !orders.remove.contains(file));
    }
}
