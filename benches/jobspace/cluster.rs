//! Short jobs on a real Slurm: through pilots, with and without our own `sbatch`, and with one real `sbatch` each.

use crate::peers::find;
use crate::{Samples, Size, verdict};
use test_support::batch_system::Instance;

pub fn run(size: Size) {
    with_slurm(size, measure);
}

pub fn front(size: Size) {
    with_slurm(size, measure_front);
}

pub fn with_slurm(size: Size, measure: fn(Size)) {
    if !rustix::process::geteuid().is_root() {
        println!("  left out, since only root can start Slurm");
    } else if find("slurmctld").is_some() {
        // The thread moves into Slurm's network.
        std::thread::spawn(move || measure(size)).join().unwrap();
    }
}

fn measure(size: Size) {
    let (slurm, jobs) = (Instance::start("slurm-up"), size.of(2000, 4));
    let (mut ours, mut plain, mut most) = (Samples::default(), Samples::default(), 0);
    for round in 0..size.of(5, 1) {
        let world = slurm.world(&[]);
        let last_id =
            || world.sh("squeue -h -t all -S -i -o %i | head -n1").ok().trim().parse::<u64>().unwrap_or(0);
        let (before, mut head) =
            (last_id(), world.site("head", "backend = 'slurm'\nmode = 'pilot'\nwork = 'shared'"));
        ours.time(|| {
            assert_eq!(world.sh(&format!("space run --range 1-{jobs} -- date")).ok().lines().count(), jobs)
        });
        world.sh("space takers stop head").ok();
        head.exit_code();
        most = most.max(last_id() - before);
        if round == size.of(2, 0) {
            let submit =
                format!("seq {jobs} | xargs -P2 -I% sbatch -Q -o out --open-mode=append --wrap date");
            plain.time(|| {
                world
                    .sh(&format!(
                        "touch out; {submit} && until [ $(wc -l <out) -ge {jobs} ]; do sleep 0.2; done"
                    ))
                    .ok()
            });
        }
    }
    println!(
        "  {jobs} jobs of date through pilots: {}; with one sbatch each: {:.1}/s",
        ours.rates(jobs as u64),
        jobs as f64 / plain.median()
    );
    verdict("times the rate with one sbatch each", plain.median() / ours.median(), 30.0..);
    verdict("the most submissions in a run", most as f64, ..=10.0);
}

/// The same line of shell runs with our commands and with the real ones. Each job is submitted from a folder of its own in the
/// last case, as Nextflow does.
fn measure_front(size: Size) {
    let (slurm, jobs) = (Instance::start("slurm-up"), size.of(1000, 2));
    let time = |path: &str, enter: &str| {
        let (world, mut samples) = (slurm.world(&[]), Samples::default());
        world.sh("space slurm install front; touch out").ok();
        let site = "backend = 'slurm'\nmode = 'pilot'\nwork = 'shared'";
        let head = (!path.is_empty()).then(|| world.site("head", site));
        let submit = format!(
            "for job in $(seq {jobs}); do {enter} sbatch -Q -o $top/out --open-mode=append --wrap date; done"
        );
        let wait =
            format!("until [ $(wc -l <$top/out) -ge {jobs} ] && [ -z \"$(squeue -h)\" ]; do sleep 0.1; done");
        world.sh(&format!("seq {jobs} | xargs mkdir")).ok();
        samples.time(|| world.sh(&format!("top=$PWD; PATH={path}$PATH; {submit}; {wait}")).ok());
        if let Some(mut head) = head {
            world.sh("space takers stop head").ok();
            head.exit_code();
        }
        samples.median()
    };
    let real = time("", "");
    println!("  {jobs} jobs of date through the real sbatch: {}", crate::time(real));
    for (case, enter) in [("one folder", ""), ("a folder each", "cd $top/$job;")] {
        let ours = Samples((0..size.of(3, 1)).map(|_| time("$top/front:", enter)).collect());
        verdict(
            &format!("through ours and pilots, in {case}: {}; times as soon", ours.shown()),
            real / ours.median(),
            10.0..,
        );
    }
}
