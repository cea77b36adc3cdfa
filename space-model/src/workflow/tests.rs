//! Tests reading and compiling workflows.

use super::*;
use crate::spec::{Action, Axis, Rule};

fn step(name: &str) -> Step {
    Step::new(name, JobSpec::program("x"))
}

fn sweep(name: &str, values: &[&str]) -> Step {
    Step::new(name, JobSpec::program("x").sweep(Axis::list("", values.iter().copied())))
}

fn compiled(steps: impl IntoIterator<Item = Step>) -> Result<Vec<CompiledStep>, Invalid> {
    steps.into_iter().fold(Workflow::new(), Workflow::step).compile()
}

fn shape(stages: &[CompiledStep]) -> Vec<String> {
    let line = |CompiledStep { node, .. }: &CompiledStep| {
        let inputs = node.inputs.iter().map(|flow| format!("{}/{}={}", flow.step, flow.path, flow.name));
        let parts: Vec<String> = node.edges().map(Edge::to_string).chain(inputs).collect();
        format!("{} x{} {}", node.name, node.jobs, parts.join(" ")).trim().to_owned()
    };
    stages.iter().map(line).collect()
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    let after = |name, parent| step(name).after(parent, When::Success);
    let cases = [
        (vec![step("z"), after("a", "c"), after("b", "a"), step("c").input("b", "", "")], "a -> b -> c -> a"),
        (vec![after("a", "a")], "a -> a"),
        (vec![after("a", "b")], "names the step b"),
        (vec![step("a"), step("a")], "two steps are named a"),
        (vec![step("a[1]"), step("a").repeat(Repeat::rounds(2))], "two steps are named a[1]"),
        (vec![step("a"), step("b").after("a", "nan".parse().unwrap())], "no exception of that name"),
        (vec![sweep("a", &["1"]), sweep("b", &["1", "2"]).after_each("a", When::Success)], "has 2 jobs"),
        (vec![step("a"), step("b"), step("c").input("a", "x", "").input("b", "x", "")], "named x"),
        (vec![step("a"), step("b").input("a", "x", "../y")], "stays inside"),
        (vec![step("a").previous_input("a", "x", "")], "in one repeat"),
        (vec![step("a"), after("b", "a").repeat(Repeat::rounds(2).from("a")), after("c", "a")], "each round"),
        (vec![step("a").repeat(Repeat::rounds(2).until("done".parse().unwrap()))], "needs a rule"),
        (vec![step("a").repeat(Repeat::rounds(0))], "1 to 1000 rounds"),
        (vec![step("a"), Step::first_of("b", ["a"]).after("a", When::Always)], "no command, inputs or edges"),
        (vec![step("a/b")], "must not hold"),
        (vec![], "no steps"),
    ];
    for (steps, words) in cases {
        let error = compiled(steps).unwrap_err().0;
        assert!(error.contains(words), "{words:?} is not in: {error}");
    }
}

#[test]
fn inputs_imply_edges_and_get_their_usual_names() {
    let each = step("b").after_each("a", When::Success).input("a", "out/x", "");
    let merge =
        step("c").input("b", "x", "").input("z", "", "").input("z", "*.fa", "").after("z", When::Always);
    let stages = compiled([sweep("a", &["1", "2"]), each, merge, step("z")]).unwrap();
    assert_eq!(shape(&stages), ["a x2", "b x2 a a/out/x=x", "c x1 z:always b b/x=b z/=z z/*.fa=.", "z x1"]);
    assert_eq!(stages[1].jobs[0].sweep, stages[0].jobs[0].sweep);
}

#[test]
fn a_repeat_has_a_step_for_each_round_and_one_that_stands_for_the_last() {
    let mut judge = JobSpec::program("x");
    judge.recovery.rules.push(Rule { exit_codes: vec![9], ..Rule::new("done", Action::Succeed) });
    let repeat = Repeat::rounds(2).until(When::Exception("done".into())).from("a");
    let first = step("a").input("seed", "s", "").previous_input("b", "s", "");
    let stages =
        compiled([step("seed"), first, Step::new("b", judge).input("a", "", "").repeat(repeat)]).unwrap();
    let expected = [
        "seed x1",
        "a[1] x1 seed seed/s=s",
        "b[1] x1 a[1] a[1]/=a",
        "a[2] x1 seed b[1]:always b[1]:!done b[1]/s=s",
        "b[2] x1 a[2] b[1]:!done a[2]/=a",
        "b x0 b[1]:done b[2]:done",
    ];
    assert_eq!(shape(&stages), expected);
    assert_eq!(stages[4].node.must_raise.as_deref(), Some("done"));
}

#[test]
fn a_long_chain_and_a_long_cycle_need_no_stack() {
    let chain = |last: usize| {
        let link = |n: usize| Node {
            name: format!("s{n}"),
            after: Vec::from_iter(
                (n < last).then(|| Edge::new(format!("s{}", (n + 1) % 100_000), When::Success)),
            ),
            ..Node::default()
        };
        StepGraph::new(&(0..100_000).map(link).collect::<Vec<_>>().iter().collect::<Vec<_>>())
    };
    assert_eq!(chain(99_999).unwrap().order[..2], [99_999, 99_998]);
    assert!(chain(100_000).err().unwrap().0.contains("99980 more -> s0"));
}

#[test]
fn a_dax_keeps_its_arguments_and_warns_of_odd_values() {
    let text = r#"<adag xmlns="http://pegasus.isi.edu/schema/DAX" jobCount="3">
        <job id="2" name="b" runtime="-0.5"><argument>-i <filename file="f"/> "x &amp; y" --o=<file name="g"/></argument>
          <uses file="f" link="input" size="-7"/><uses file="raw" link="input"/></job>
        <job id="1" name="a" runtime="1.5"><uses file="f" link="output" size="3"/></job>
        <child ref="2"><parent ref="1"/><parent ref="1"/></child></adag>"#;
    let (workflow, warnings) = Workflow::read(&Document::parse(text).unwrap()).unwrap();
    let stages = workflow.compile().unwrap();
    assert_eq!(shape(&stages), ["b[2] x1 a[1] a[1]/f=f", "a[1] x1"]);
    let job = &stages[0].jobs[0];
    assert_eq!(
        (job.command.application.as_deref(), job.command.arguments.join("|")),
        (Some("b"), "-i|f|x & y|--o=g".into())
    );
    assert_eq!([0, 1].map(|step| stages[step].node.estimate_seconds), [Some(0.0), Some(1.5)]);
    for words in ["runtime that is negative", "size that is negative", "edge is repeated", "jobCount"] {
        assert!(warnings.iter().any(|warning| warning.contains(words)), "{words}: {warnings:?}");
    }
}
