//! Real kills of a busy server, aimed by its log at merges, reopenings and starts.

use super::model::{State, Step, expect, states};
use super::points::checks_all;
use super::rig::Rig;
use std::collections::BTreeMap;
use std::time::Duration;

/// What starts each, and what ends it.
const TARGETS: [(&str, &str); 2] =
    [("merging the journal", "merged the journal"), ("opening sled", "reopened sled")];

#[test]
fn kills_aimed_at_merges_and_reopenings_lose_nothing() {
    let (rig, random, kills) =
        (Rig::on_disk(), &mut fastrand::Rng::with_seed(1), if checks_all() { 1000 } else { 30 });
    let (mut allowed, mut next, mut seen) = (vec![State::new()], 0, BTreeMap::<&str, usize>::new());
    let has_reached_all = |seen: &BTreeMap<&str, usize>| seen.values().all(|count| *count >= kills / 10);
    // On a busy machine fewer kills land where they are aimed, so more of them follow.
    for kill in 0..5 * kills {
        if kill >= kills && has_reached_all(&seen) {
            break;
        }
        let mut server = rig.start(false).unwrap_or_else(|log| panic!("kill {kill}: {log}"));
        let mut state = server.observe().unwrap_or_else(|log| panic!("kill {kill}: {log}"));
        expect(&state, &allowed).unwrap_or_else(|differences| panic!("kill {kill}: {differences}"));
        let ((begins, ends), client, mut workload) =
            (TARGETS[kill % 2], server.client.clone(), random.fork());
        let mut log = Vec::new();
        allowed = std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                loop {
                    let (count, length) =
                        workload.choice([(1, 40_000), (5, 1000), (20, 50), (20, 50)]).unwrap();
                    let step = if state.len() > 150 {
                        Step::Take(workload.usize(1..100))
                    } else {
                        Step::Write(next..next + count, length)
                    };
                    next += count;
                    let after = states(state.clone(), std::slice::from_ref(&step)).remove(1);
                    match step.send(&client, &mut String::new()) {
                        Ok(()) => state = after,
                        Err(error) if error.status().is_none() => return vec![state.clone(), after],
                        Err(error) => panic!("{error}"),
                    }
                }
            });
            while !log.last().is_some_and(|line: &String| line.contains(begins)) {
                log.push(server.log.recv_timeout(Duration::from_secs(120)).unwrap());
            }
            // Short delays are as likely as long ones.
            std::thread::sleep(Duration::from_millis(30).mul_f64(0.003f64.powf(random.f64())));
            server.kill();
            writer.join().unwrap()
        });
        log.extend(&server.log);
        let last = |words| log.iter().rposition(|line| line.contains(words));
        *seen.entry(begins).or_default() += usize::from(last(begins) > last(ends));
        *seen.entry("trimmed the journal").or_default() += usize::from(last("trimmed the journal").is_some());
        if kill % 5 == 0 {
            rig.kill_while_starting(Duration::from_micros(random.u64(..5000)));
        }
    }
    rig.restart_twice(&allowed).unwrap();
    rig.run(&["check"]).ok();
    println!("kills during or after: {seen:?}");
    assert!(has_reached_all(&seen), "{seen:?}");
}
