//! Tests the PBS and Torque support. The files in `openpbs-23.06` are real output, and the Torque samples follow its source code.

use super::*;
use crate::batch::scheduler::sample;

const SURVEY: [&str; 3] = [
    include_str!("openpbs-23.06/nodes.txt"),
    include_str!("openpbs-23.06/queues.txt"),
    include_str!("openpbs-23.06/server.txt"),
];

fn both() -> [Pbs; 2] {
    [false, true].map(|is_torque| Pbs::new(Batch::default(), is_torque))
}

#[test]
fn each_dialect_gets_its_own_resources() {
    let [open, torque] = both().map(|pbs| pbs.submit(&Request { folder: "/w".into(), ..sample() }).join(" "));
    let end = "-A chem -l walltime=25:01:01 script";
    assert_eq!(
        open,
        format!(
            "qsub -S /bin/sh -r n -j oe -k oe -W sandbox=PRIVATE -N j1 -l select=2:ncpus=4:mpiprocs=2:ngpus=1:mem=3072mb -l place=scatter {end}"
        )
    );
    assert_eq!(
        torque,
        format!(
            "qsub -S /w/script -r n -j oe -o /dev/null -N j1 -l nodes=2:ppn=4:gpus=1 -l mem=6144mb {end}"
        )
    );
    assert!(
        both()[0]
            .submit(&Request { is_exclusive: true, ..sample() })
            .join(" ")
            .contains("mem=3072mb -l place=scatter:excl")
    );
}

#[test]
fn what_the_options_want_of_a_node_goes_into_the_chunk() {
    let [open, _] = both();
    open.read_survey(&SURVEY.join("\n"));
    let command = open
        .submit(&Request { options: words("-l ssd=true,licence=1 -lhost=a -l mem=1gb"), ..sample() })
        .join(" ");
    assert!(
        command.contains("mem=3072mb:ssd=true:host=a -l")
            && command.contains("scatter -l licence=1 -l walltime"),
        "{command}"
    );
}

#[test]
fn a_list_tells_who_waits_why_and_for_ever() {
    let entries = both()[0].read_list(include_str!("openpbs-23.06/jobs.txt")).unwrap();
    let shown = |entry: &Entry| (entry.state.clone(), entry.reason.as_deref().unwrap()[..10].to_owned());
    let expected = [
        (State::Stuck, "Can Never "),
        (State::Waiting, "it is held"),
        (State::Running, "Job run at"),
        (State::Waiting, "Not Runnin"),
        (State::Stuck, "job held, "),
    ];
    assert_eq!(
        Vec::from_iter(entries.iter().map(shown)),
        expected.map(|(state, start)| (state, start.to_owned()))
    );
    assert_eq!((&*entries[0].id, &*entries[0].name), ("2", "j3"));
}

#[test]
fn lists_are_read_whether_empty_or_cut() {
    let list = "
head:
Job ID          Username Queue    Jobname    SessID NDS TSK Memory Time  S Time
--------------- -------- -------- ---------- ------ --- --- ------ ----- - -----
12.head.exampl* ann      workq    j1          30605   1   4    3gb 01:00 R 00:20
14.head         ann      workq    j3          30999   1   1    --  01:00 C   --
";
    for pbs in both() {
        let running = Entry { id: "12".into(), name: "j1".into(), state: State::Running, reason: None };
        assert_eq!(pbs.read_list(list).unwrap(), [running]);
        assert_eq!((pbs.read_list("\n"), pbs.read_list("Connection refused")), (Some(Vec::new()), None));
        assert_eq!(pbs.read_id("12.head.example.org\n").unwrap(), "12.head.example.org");
    }
}

#[test]
fn a_limit_is_told_from_a_deletion() {
    let [open, torque] = both();
    let job = |key, status, used| {
        format!(
            "Job Id: 12.head\n    resources_used.walltime = {used}\n    Resource_List.walltime = 01:00:00\n    {key} = {status}\n"
        )
    };
    assert_eq!(open.parse_end(include_str!("openpbs-23.06/history.txt")), Some(End::Time));
    assert_eq!(open.parse_end(include_str!("openpbs-23.06/killed.txt")), Some(End::Time));
    assert_eq!(open.parse_end(&job("Exit_status", 271, "01:00:09")), Some(End::Time));
    assert!(matches!(open.parse_end(&job("Exit_status", 271, "00:10:00")), Some(End::Lost(_))));
    assert_eq!(torque.parse_end(&job("exit_status", -11, "01:00:09")), Some(End::Time));
    assert_eq!(torque.parse_end(&job("exit_status", 3, "00:00:09")), Some(End::Exited));
    assert_eq!(torque.parse_end(&job("exit_status", -10, "00:00:09")), Some(End::Memory));
    assert!(matches!(open.parse_end(&job("Exit_status", -10, "00:00:00")), Some(End::Unstarted(_))));
    assert_eq!(torque.parse_end(&job("job_state", 0, "00:00:09")), None);
}

#[test]
fn only_the_nodes_of_the_queue_are_surveyed() {
    let cores = |printed: &str, queue: Option<&str>| {
        let pbs = Pbs::new(Batch { queue: queue.map(String::from), ..Batch::default() }, false);
        Vec::from_iter(pbs.read_survey(printed).iter().map(|node| (node.cpus, node.memory >> 20, node.gpus)))
    };
    let open = SURVEY.join("\n");
    assert_eq!(cores(&open, None), [(4, 4000, 0), (16, 16_384, 0)]);
    assert_eq!(
        [cores(&open, Some("gpu")), cores(&open, Some("fat@head"))],
        [[(8, 8192, 2)], [(16, 16_384, 0)]]
    );
    let routed = open.replace("Queue: workq", "Queue: workq\n    route_destinations = gpu");
    assert_eq!(cores(&routed, None).len(), 3);
    assert_eq!([Some("brief"), None].map(|queue| nodes::longest(&open, queue)), [Some(5), None]);
    let torque = "n1\n     np = 8\n\nn2\n     np = 4\n     properties = a,gpu\n     status = ncpus=4,physmem=1048999kb\n     gpus = 2\n\n\
                  Queue: cards\n    resources_default.neednodes = gpu\n";
    assert_eq!(cores(torque, Some("cards")), [(4, 1024, 2)]);
}
