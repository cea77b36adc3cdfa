//! Each parser, with what must hold for all that it accepts. The tests replay `fuzz/inputs` through these.

use sha2::{Digest, Sha256};
use space_model::id::Id;
use space_model::job::{Completion, WrittenJob};
use space_model::spec::{Action, JobSpec, Range, Source, parse_exit_codes};
use space_model::template::{Path, Template, visit_values};
use space_model::workflow::{Edge, Workflow};
use space_model::xml::{Document, Element, read_tuples, write_tuples};
use space_model::{jsdl, units};
use std::fmt::{Debug, Display};
use std::str::FromStr;

/// Tells whether the input was accepted, and panics if something does not hold.
pub type Parser = fn(&[u8]) -> Option<()>;

pub const ALL: [(&str, Parser); 8] = [
    ("xml", xml),
    ("templates", templates),
    ("jsdl", descriptions),
    ("sweeps", sweeps),
    ("words", words),
    ("batch-systems", |bytes| job_taker::read_as_every_batch_system(&String::from_utf8_lossy(bytes))),
    ("traces", |bytes| jobspace::read_as_simulator_files(&String::from_utf8_lossy(bytes))),
    ("backups", backups),
];

pub fn assert_same_tree(ours: &Element, theirs: roxmltree::Node<'_, '_>, text: &str) {
    let name = theirs.tag_name();
    assert!(ours.is(name.namespace().unwrap_or(""), name.name()), "{text}");
    let content: String =
        theirs.children().filter(|node| node.is_text()).filter_map(|node| node.text()).collect();
    assert_eq!(ours.content, content, "{text}");
    let values = ours.attributes.iter().map(|attribute| attribute.value.as_str());
    assert!(values.eq(theirs.attributes().map(|attribute| attribute.value())), "{text}");
    let children: Vec<_> = theirs.children().filter(|node| node.is_element()).collect();
    assert_eq!(ours.children.len(), children.len(), "{text}");
    for (ours, theirs) in ours.children.iter().zip(children) {
        assert_same_tree(ours, theirs, text);
    }
}

fn xml(bytes: &[u8]) -> Option<()> {
    for document in read_tuples(bytes).ok()? {
        let written = document.root().to_string();
        assert_eq!(Document::parse(&written).unwrap().root().to_string(), written);
        // The other parser knows that prefix only on attributes.
        if !written.contains("<xml:") {
            let theirs = roxmltree::Document::parse(&written).unwrap();
            assert_same_tree(document.root(), theirs.root_element(), &written);
        }
        let envelope = write_tuples([("1", None, document.text())]).unwrap();
        assert_eq!(read_tuples(envelope.as_bytes()).unwrap()[0].root().to_string(), written);
    }
    Some(())
}

/// A template, a tilde and a document.
fn templates(bytes: &[u8]) -> Option<()> {
    let mut parts = bytes.splitn(2, |byte| *byte == b'~');
    let template = Template::read(parts.next()?).ok()?;
    let document = Document::read(parts.next()?).ok()?;
    if template.matches(document.root()) {
        // An index would lose a match that lacked one of these.
        for requirement in template.requirements() {
            let mut is_met = false;
            visit_values(document.root(), &mut |path, value| {
                is_met |= path == requirement.path && requirement.test.iter().all(|test| test.admits(value))
            });
            assert!(is_met, "{requirement:?}");
        }
    }
    Some(())
}

/// What the server and a taker do with a description.
fn act_on(spec: &JobSpec) -> Option<()> {
    spec.check().ok()?;
    spec.needs();
    assert_eq!(
        &serde_json::from_str::<JobSpec>(&serde_json::to_string(spec).unwrap()).unwrap().count(),
        &spec.count()
    );
    for (_, job) in spec.jobs(1).take(4) {
        let written = jsdl::write(&job).to_string();
        roxmltree::Document::parse(&written).unwrap();
    }
    Some(())
}

/// JSDL on its own, in a job's tuple, or in a workflow.
fn descriptions(bytes: &[u8]) -> Option<()> {
    let document = Document::read(bytes).ok()?;
    let root = document.root();
    if Workflow::is_one(root) {
        Workflow::read(&document).ok()?.0.compile().ok().map(drop)
    } else if Completion::is_one(root) {
        Completion::read(root).ok().map(drop)
    } else if root.local() == "Job" {
        act_on(&WrittenJob::read(&document, "ann").ok()?.spec)
    } else {
        jsdl::read(root).ok()?.specs.iter().take(4).try_for_each(act_on)
    }
}

/// A description in JSON, or a file that a sweep's values come from.
fn sweeps(bytes: &[u8]) -> Option<()> {
    match serde_json::from_slice(bytes) {
        Ok(spec) => act_on(&spec),
        Err(_) => space_client::submission::read_as_sweep_source(bytes),
    }
}

fn reads_back<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) -> bool {
    text.parse::<T>().map(|value| assert_eq!(value.to_string().parse::<T>().unwrap(), value)).is_ok()
}

/// Durations, sizes, ranges and the other values of options.
fn words(bytes: &[u8]) -> Option<()> {
    let text = str::from_utf8(bytes).ok()?;
    let ends = |range: Range| {
        let (least, most) = (range.start.min(range.end), range.start.max(range.end));
        assert!((least.into()..=most.into()).contains(&range.nth(range.count() - 1)));
    };
    let accepted = [
        units::parse_duration(text)
            .map(|duration| units::parse_duration(&units::format_duration(duration)).unwrap())
            .is_ok(),
        units::parse_size(text).map(units::format_size).is_ok(),
        text.parse().map(ends).is_ok(),
        reads_back::<Id>(text),
        reads_back::<Edge>(text),
        reads_back::<Source>(text),
        text.parse::<Action>().is_ok(),
        text.parse::<Path>().is_ok(),
        parse_exit_codes(text).is_ok(),
    ];
    accepted.contains(&true).then_some(())
}

/// A backup without its last entry, the checksum, which a fuzzer would never hit on.
fn backups(bytes: &[u8]) -> Option<()> {
    let whole = [bytes, b"E", &32u64.to_le_bytes(), &Sha256::digest(bytes)].concat();
    space_server::maintenance::verify(&whole[..]).ok().map(drop)
}
