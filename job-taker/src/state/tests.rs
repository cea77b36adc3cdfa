//! Tests the taker's decisions about starting jobs, giving them back and reporting results.

use super::room::GIVE_BACK;
use super::*;
use space_model::spec::{JobSpec, Resources};
use space_model::wire::Orders;

const NOW: Duration = Duration::from_secs(1);

fn core(cpus: u64, gpus: &[&str], jobs: &[(&str, JobSpec)]) -> TakerCore {
    let mut offer = Offer::default();
    offer.resources = Resources { cpus, memory: 100, gpus: gpus.len() as u64 };
    let mut core =
        TakerCore::new("t".into(), "i".into(), offer, gpus.iter().map(|id| (*id).into()).collect());
    for (lease, spec) in jobs {
        let jobs = vec![Assignment { lease: (*lease).into(), spec: spec.clone(), ..Assignment::default() }];
        core.apply_reply(Orders { jobs, ..Orders::default() }, false, NOW);
    }
    core
}

fn starts(core: &mut TakerCore, now: Duration) -> Vec<(String, Vec<String>)> {
    std::iter::from_fn(|| core.next_start(now)).map(|start| (start.assignment.lease, start.gpus)).collect()
}

#[test]
fn jobs_never_share_what_they_claim() {
    let mut gpu = JobSpec::program("x");
    gpu.requires.gpus = Some(1.into());
    let mut core = core(8, &["3", "5"], &[("a", gpu.clone()), ("b", gpu.clone()), ("c", gpu)]);
    assert_eq!(starts(&mut core, NOW), [("a".into(), vec!["3".into()]), ("b".into(), vec!["5".into()])]);
    core.note_end("b".into(), None, false, NOW);
    assert_eq!(starts(&mut core, NOW), [("c".into(), vec!["5".into()])]);
}

#[test]
fn no_job_waits_in_the_spawner_while_another_stages() {
    let mut core =
        core(1, &[], &[("a", JobSpec::program("x").input("in", "data:,")), ("b", JobSpec::program("x"))]);
    assert_eq!(starts(&mut core, NOW).len(), 1);
    core.note_start("a", 1, NOW);
    assert_eq!(core.next_start(NOW).unwrap().patience, Some(GIVE_BACK));
}

#[test]
fn a_job_that_waits_too_long_goes_back() {
    let mut core = core(1, &[], &[("a", JobSpec::program("x")), ("b", JobSpec::program("x").memory(1))]);
    assert_eq!(starts(&mut core, NOW).len(), 1);
    let due = core.next_give_back().unwrap();
    assert_eq!(starts(&mut core, due), []);
    assert_eq!(core.report(due).0.returned, ["b"]);
}

#[test]
fn a_result_is_repeated_until_it_is_acknowledged() {
    let mut core = core(2, &[], &[("a", JobSpec::program("x")), ("b", JobSpec::program("x"))]);
    starts(&mut core, NOW);
    core.note_end("a".into(), Some(JobResult::default()), false, NOW);
    assert_eq!(core.report(NOW).0.finished.len(), 1);
    core.require_resync();
    let (again, _) = core.report(NOW);
    assert_eq!((again.finished.len(), again.holding), (1, Some(vec!["b".into(), "a".into()])));
    core.note_end("b".into(), Some(JobResult::default()), false, NOW);
    core.acknowledged();
    let (next, _) = core.report(NOW);
    assert_eq!((next.finished[0].lease.as_str(), next.finished.len(), next.holding), ("b", 1, None));
}

#[test]
fn a_result_that_is_refused_cannot_hold_up_the_others() {
    let mut core = core(2, &[], &[]);
    ["large", "small"]
        .into_iter()
        .for_each(|lease| core.note_end(lease.into(), Some(JobResult::default()), false, NOW));
    let alone = std::iter::repeat_with(|| {
        let (report, _) = core.report(NOW);
        core.refused("too large");
        core.require_resync();
        report.finished
    });
    let failed = alone.take(20).find(|finished| finished[0].result.cause.is_some()).unwrap();
    assert_eq!((failed.len(), core.finished[1].finished.result.cause), (1, None));
}
