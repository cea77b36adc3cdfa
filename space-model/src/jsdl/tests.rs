//! Tests reading and writing JSDL.

use super::*;
use crate::spec::{Action, Creation, Limit, Rule};
use crate::xml::Document;

fn definition(description: &str, sweeps: &str) -> Result<Jobs, Invalid> {
    let text = format!(
        "<JobDefinition xmlns='{CORE}' xmlns:p='{POSIX}' xmlns:s='http://schemas.ogf.org/jsdl/2009/03/sweep' \
         xmlns:f='http://schemas.ogf.org/jsdl/2009/03/sweep/functions' xmlns:x='http://schemas.ogf.org/jsdl/2009/03/file-sweep'>\
         <JobDescription>{description}</JobDescription>{sweeps}</JobDefinition>"
    );
    read(Document::parse(&text).unwrap().root())
}

fn posix(parts: &str) -> String {
    format!(
        "<Application><p:POSIXApplication><p:Executable>x</p:Executable>{parts}</p:POSIXApplication></Application>"
    )
}

fn assign(path: &str, function: &str) -> String {
    format!(
        "<s:Assignment><s:DocumentNode><s:Match>{path}</s:Match></s:DocumentNode>{function}</s:Assignment>"
    )
}

fn values(list: &str) -> String {
    format!(
        "<f:Values>{}</f:Values>",
        list.split(' ').map(|value| format!("<f:Value>{value}</f:Value>")).collect::<String>()
    )
}

fn all(jobs: &Jobs) -> Vec<JobSpec> {
    jobs.specs.iter().flat_map(|spec| spec.jobs(1)).map(|(_, job)| job).collect()
}

fn swept(sweeps: &str) -> Result<Vec<String>, Invalid> {
    let jobs = definition(&posix("<p:Argument>abc</p:Argument><p:Argument>d</p:Argument>"), sweeps)?;
    Ok(all(&jobs).iter().map(|job| job.command.arguments.join(" ")).collect())
}

#[test]
fn loops_include_their_end_and_skip_exceptions() {
    let first =
        |function: &str| swept(&format!("<s:Sweep>{}</s:Sweep>", assign("//p:Argument[1]", function)));
    assert_eq!(first("<f:LoopInteger start='5' end='1' step='-2'/>").unwrap(), ["5 d", "3 d", "1 d"]);
    assert_eq!(
        first("<f:LoopInteger start='1' end='3'><f:Exception>2</f:Exception></f:LoopInteger>").unwrap(),
        ["1 d", "3 d"]
    );
    let doubles = first(
        "<f:LoopDouble start='-0.1' end='0.3' step='1e-1'><f:Exception>0.20</f:Exception></f:LoopDouble>",
    );
    assert_eq!(doubles.unwrap(), ["-0.1 d", "0.0 d", "0.1 d", "0.3 d"]);
    assert!(first("<f:LoopInteger start='1' end='3' step='0'/>").is_err());
    assert!(first("<f:LoopInteger start='1' end='9999999999'/>").unwrap_err().0.contains("limit"));
}

#[test]
fn sweeps_zip_nest_and_follow_each_other() {
    let (first, second) =
        (assign("//p:Argument[1]", &values("1 2")), assign("//p:Argument[2]", &values("x y")));
    let other = assign("//p:Argument[last()]", &values("z"));
    assert_eq!(swept(&format!("<s:Sweep>{first}{second}</s:Sweep>")).unwrap(), ["1 x", "2 y"]);
    assert_eq!(
        swept(&format!("<s:Sweep>{first}</s:Sweep><s:Sweep>{second}</s:Sweep>")).unwrap(),
        ["1 d", "2 d", "abc x", "abc y"]
    );
    let nested = format!("<s:Sweep>{first}<s:Sweep>{second}</s:Sweep><s:Sweep>{other}</s:Sweep></s:Sweep>");
    assert_eq!(swept(&nested).unwrap(), ["1 x", "1 y", "1 z", "2 x", "2 y", "2 z"]);
    assert!(swept(&format!("<s:Sweep>{first}{other}</s:Sweep>")).unwrap_err().0.contains("advance together"));
    assert!(
        swept(&format!("<s:Sweep>{first}<s:Sweep>{first}</s:Sweep></s:Sweep>"))
            .unwrap_err()
            .0
            .contains("same text")
    );
}

#[test]
fn substring_offsets_refer_to_the_template() {
    let both = assign("substring(//p:Argument, 1, 1)", &values("long"))
        + &assign("substring(/*//p:Argument[1], 3)", &values("é"));
    assert_eq!(swept(&format!("<s:Sweep>{both}</s:Sweep>")).unwrap(), ["longbé d"]);
    for (path, word) in [
        ("substring(//p:Argument, 3, 2)", "outside"),
        ("//p:Argument[3]", "nothing"),
        ("//q:Argument", "prefix"),
    ] {
        assert!(
            swept(&format!("<s:Sweep>{}</s:Sweep>", assign(path, &values("1"))))
                .unwrap_err()
                .0
                .contains(word),
            "{path}"
        );
    }
}

#[test]
fn numbers_can_be_swept_and_braces_stay_text() {
    let description = posix(
        "<p:Argument>{}</p:Argument><p:Environment name='N'>0</p:Environment><p:WallTimeLimit>1</p:WallTimeLimit>",
    );
    let sweep =
        assign("//p:WallTimeLimit", &values("10 20")) + &assign("//p:Environment[@name='N']", &values("a b"));
    let jobs = all(&definition(&description, &format!("<s:Sweep>{sweep}</s:Sweep>")).unwrap());
    let seen: Vec<_> = jobs
        .iter()
        .map(|job| {
            (job.command.arguments[0].as_str(), job.command.env["N"].as_str(), job.requires.time_seconds)
        })
        .collect();
    assert_eq!(seen, [("{}", "a", Some(10.0)), ("{}", "b", Some(20.0))]);
}

#[test]
fn a_file_sweep_replaces_tokens_in_a_staged_file() {
    let staging = "<DataStaging><FileName>in</FileName><Source><URI>data:,T</URI></Source></DataStaging>";
    let file = "<x:FileSweep><x:TemplateFile><FileName>in</FileName></x:TemplateFile><x:FileToken value='T' assignDefault='0'/></x:FileSweep>";
    let sweeps = format!(
        "<s:Sweep><s:Assignment>{file}{}</s:Assignment></s:Sweep><s:Sweep>{}</s:Sweep>",
        values("1 2"),
        assign("//p:Executable", &values("y"))
    );
    let jobs = all(&definition(&(posix("") + staging), &sweeps).unwrap());
    assert_eq!(
        jobs.iter().map(|job| job.files.inputs[0].replace["T"].as_str()).collect::<Vec<_>>(),
        ["1", "2", "0"]
    );
    assert!(definition(&posix(""), &sweeps).unwrap_err().0.contains("not staged"));
}

#[test]
fn a_short_document_cannot_expand_without_bound() {
    let endless = assign("//p:WallTimeLimit", "<f:LoopInteger start='1' end='999999999999999999'/>");
    let empty = format!("<s:Sweep>{}</s:Sweep>", assign("//p:Executable", "<f:Values/>"));
    let sweeps = format!("<s:Sweep>{endless}{empty}{empty}</s:Sweep>");
    assert!(definition(&posix("<p:WallTimeLimit>1</p:WallTimeLimit>"), &sweeps).unwrap().specs.is_empty());

    let pairs =
        "<x:TemplateFile><FileName>in</FileName></x:TemplateFile><x:FileToken value='T'/>".repeat(500);
    let sweeps = format!(
        "<s:Sweep><s:Assignment><x:FileSweep>{pairs}</x:FileSweep>{}</s:Assignment></s:Sweep>",
        values("1")
    );
    assert!(definition(&posix(""), &sweeps).unwrap_err().0.contains("once for each file"));
}

#[test]
fn range_values_give_the_least_that_they_admit() {
    let cpus = |range: &str| {
        definition(&format!("{}<Resources><TotalCPUCount>{range}</TotalCPUCount></Resources>", posix("")), "")
            .map(|jobs| jobs.specs[0].requires.cpus.map(crate::spec::Amount::rounded_up))
    };
    assert_eq!(cpus("<Exact>8.0</Exact><Exact epsilon='1'>5</Exact>"), Ok(Some(4)));
    assert_eq!(
        cpus("<Range><LowerBound exclusiveBound='true'>2</LowerBound><UpperBound>6</UpperBound></Range>"),
        Ok(Some(3))
    );
    assert_eq!(
        cpus("<UpperBoundedRange>2</UpperBoundedRange><LowerBoundedRange>6</LowerBoundedRange>"),
        Ok(Some(1))
    );
    assert!(cpus("<Exact>0</Exact>").is_err() && cpus("<Exact>many</Exact>").is_err());
}

#[test]
fn what_is_not_honoured_is_named() {
    let jobs = definition(
        &posix("<p:UserName>root</p:UserName><p:PipeSizeLimit>9</p:PipeSizeLimit><v:Queue xmlns:v='v'/>"),
        "",
    )
    .unwrap();
    for name in ["UserName", "PipeSizeLimit", "Queue"] {
        assert!(jobs.warnings.iter().any(|warning| warning.contains(name)), "{name}");
    }
    let twice = "<DataStaging><FileName>x</FileName><Target><URI>a</URI></Target><Target><URI>b</URI></Target></DataStaging>";
    for (part, name) in [
        (twice, "Target"),
        ("<Resources><CPUArchitecture>sparc</CPUArchitecture></Resources>", "CPUArchitecture"),
    ] {
        assert!(definition(&(posix("") + part), "").unwrap_err().0.contains(name), "{name}");
    }
    let misspelt =
        assign("//p:Argument", "<f:LoopInteger start='1' end='3'><f:Except>2</f:Except></f:LoopInteger>");
    assert!(swept(&format!("<s:Sweep>{misspelt}</s:Sweep>")).unwrap_err().0.contains("<Except>"));
    let climbing = "<DataStaging><FileName>../x</FileName><Source><URI>data:,</URI></Source></DataStaging>";
    assert!(definition(&(posix("") + climbing), "").unwrap_err().0.contains("../x"));
}

#[test]
fn a_program_or_input_that_we_cannot_provide_is_refused() {
    let staging = "<DataStaging><FileName>in</FileName><Source><URI>data:,</URI></Source></DataStaging>";
    for (description, cause) in [
        (format!("<Application><v:Script xmlns:v='v'>date</v:Script></Application>{staging}"), "<Script>"),
        (format!("<Application><p:Script>date</p:Script></Application>{staging}"), "<Script>"),
        (posix("<Argument xmlns=''>a</Argument>"), "without its Argument"),
        (posix("") + &staging.replace("<DataStaging", "<DataStaging xmlns='v'"), "without its DataStaging"),
        (posix("") + &staging.replace("<URI>data:,</URI>", "<Path>a</Path>"), "no URI"),
    ] {
        assert!(definition(&description, "").unwrap_err().0.contains(cause), "{description}");
    }
    assert!(definition(staging, "").is_ok());
}

#[test]
fn what_we_write_reads_back_the_same() {
    let mut spec = JobSpec::program("./x")
        .args(["", " a\n", "<&>\r"])
        .name("n")
        .env("A", "\nb")
        .cpus(2)
        .memory(99)
        .tag("t")
        .output("*.log");
    spec = spec.input("a/b", "f".repeat(64) + ":755").input(on_file_system("TMP", "c"), "http://host/c");
    spec.files.file_systems.insert("TMP".into(), Default::default());
    spec.files.inputs[0].creation = Creation::Append;
    spec.requires.limits.insert(Limit::OpenFiles, 7);
    (spec.requires.gpus, spec.requires.arch, spec.requires.os, spec.requires.time_seconds) =
        (Some(1.into()), Some("aarch64".into()), Some("LINUX".into()), Some(60.0));
    spec = spec.retries(2).checkpoint("*.cpt").resource("fpga", 0.5).disk(9);
    (spec.requires.gpu_memory, spec.command.image) =
        (Some(5), Some(format!("a.b/c@sha256:{}", "d".repeat(64))));
    (
        spec.recovery.retry_on,
        spec.recovery.retry_delay_seconds,
        spec.recovery.retry_backoff,
        spec.recovery.retry_growth,
    ) = (vec![1, 75], Some(0.25), Some(1.5), Some(3.0));
    (
        spec.recovery.site_retries,
        spec.recovery.lost_retries,
        spec.recovery.replicas,
        spec.recovery.checkpoint_seconds,
    ) = (Some(0), Some(9), Some(2), Some(60.0));
    spec.caching.ignores_index = true;
    (spec.recovery.at_most_once, spec.recovery.duplicate_stragglers) = (true, true);
    let mut rule = Rule::new("slow", Action::Alternative);
    (rule.exit_codes, rule.stderr) = (vec![3], Some(" \"<a{2}".into()));
    rule.alternative = Some(Box::new(JobSpec::default().cpus(4)));
    spec.recovery.rules.push(rule);
    let jobs = read(Document::parse(&write(&spec).to_string()).unwrap().root()).unwrap();
    assert_eq!((jobs.specs, jobs.warnings), (vec![spec], vec![]));
}
