//! Reads Pegasus's DAX, versions 2 and 3. Each job becomes a step named `NAME[ID]`.

use super::{Edge, Flow, Step, When, Workflow};
use crate::id::check_inside;
use crate::spec::JobSpec;
use crate::xml::{Document, Element};
use crate::{Invalid, invalid, template::number, text::excerpt, units};
use std::collections::{BTreeMap, HashMap, HashSet};

/// Collects warnings: for each kind of anomaly, how often it occurred and where it occurred first.
#[derive(Default)]
struct Anomalies(BTreeMap<&'static str, (u64, String)>);

impl Anomalies {
    fn note(&mut self, kind: &'static str, place: &str) {
        self.0.entry(kind).or_insert_with(|| (0, excerpt(place).into())).0 += 1;
    }

    fn warnings(self) -> Vec<String> {
        let warning = |(kind, (count, first))| match count {
            1 => format!("{kind}: {first}"),
            _ => format!("{kind}: {first}, and {} more", count - 1),
        };
        self.0.into_iter().map(warning).collect()
    }
}

fn file_name(element: &Element) -> &str {
    element.attribute("file").or(element.attribute("name")).unwrap_or_default()
}

fn used<'a>(job: &'a Element, link: &'a str) -> impl Iterator<Item = &'a str> {
    let has_link =
        move |uses: &&Element| uses.attribute("link").is_some_and(|its| its == link || its == "inout");
    job.all("uses").filter(has_link).map(file_name)
}

/// Splits an `<argument>` into words, and replaces each child element with the file name that it gives.
fn arguments(document: &Document, path: [&Element; 3]) -> Result<Vec<String>, Invalid> {
    let unreadable = |_| Invalid("its <argument> cannot be read".into());
    let (text, mut words) = (document.cut(&path), String::new());
    let (mut reader, mut files) = (quick_xml::Reader::from_str(&text), path[2].descendants());
    loop {
        use quick_xml::events::Event;
        match reader.read_event().map_err(unreadable)? {
            Event::Start(_) | Event::Empty(_) => words.push_str(files.next().map_or("", file_name)),
            Event::Text(text) => words.push_str(&text),
            Event::CData(text) => words.push_str(&text),
            Event::GeneralRef(name) => {
                let reference = format!("&{};", &*name);
                words.push_str(
                    &quick_xml::escape::unescape(&reference).map_err(|error| unreadable(error.into()))?,
                );
            }
            Event::Eof => break,
            _ => {}
        }
    }
    shlex::split(&words).ok_or_else(|| Invalid("its <argument> has a quote that is not closed".into()))
}

fn step(document: &Document, job: &Element, id: &str, odd: &mut Anomalies) -> Result<Step, Invalid> {
    let Some(name) = job.attribute("name").map(str::trim).filter(|name| !name.is_empty()) else {
        invalid!("it has no name, so there is no application to run");
    };
    let (mut spec, mut runtime) = (JobSpec::application(name), job.attribute("runtime"));
    for child in &job.children {
        let stream = Some(file_name(child).to_owned());
        match (child.local(), child.attribute("namespace"), child.attribute("key")) {
            ("argument", ..) => spec.command.arguments = arguments(document, [document.root(), job, child])?,
            ("stdin", ..) => spec.command.stdin = stream,
            ("stdout", ..) => spec.command.stdout = stream,
            ("stderr", ..) => spec.command.stderr = stream,
            ("profile", Some("env"), Some(key)) => {
                drop(spec.command.env.insert(key.into(), child.text().into()))
            }
            ("profile", Some("pegasus"), Some("runtime")) => runtime = Some(child.text()),
            ("uses", ..) => {}
            (other, ..) => odd.note("these parts of jobs are ignored", other),
        }
    }
    let label = format!("{name}[{id}]").replace([':', '/', '=', '{', '}'], "_");
    let mut step = Step::new(label.trim_start_matches('.'), spec);
    step.estimate = runtime.map(|text| match number(text.trim()) {
        Some(seconds) if (0.0..=units::LONGEST.as_secs_f64()).contains(&seconds) => units::seconds(seconds),
        _ => {
            odd.note("a runtime that is negative or no number counts as 0", &format!("{text} in {id}"));
            Default::default()
        }
    });
    Ok(step)
}

fn note_file_anomalies(jobs: &[&Element], odd: &mut Anomalies) {
    let (mut sizes, mut writers) = (HashMap::new(), HashMap::new());
    for uses in jobs.iter().flat_map(|job| job.all("uses")) {
        let Some(size) = uses.attribute("size") else { continue };
        let (first, differs) = sizes.entry(file_name(uses)).or_insert((size, false));
        if number(size.trim()).is_none_or(|size| size < 0.0) {
            odd.note("a size that is negative or no number is ignored", file_name(uses));
        } else if *first != size && !std::mem::replace(differs, true) {
            odd.note("a file has different sizes, which are not used", file_name(uses));
        }
    }
    for name in jobs.iter().flat_map(|job| used(job, "output").collect::<std::collections::BTreeSet<_>>()) {
        if *writers.entry(name).and_modify(|count| *count += 1).or_insert(1) == 2 {
            odd.note("a file is written by several jobs, and a job gets it from its first such parent", name);
        }
    }
}

/// The indexes of each job's parents.
fn parents(
    root: &Element,
    numbers: &HashMap<&str, usize>,
    odd: &mut Anomalies,
) -> Result<Vec<Vec<usize>>, Invalid> {
    let find = |element: &Element| {
        let id = element.attribute("ref").unwrap_or_default().trim();
        let unknown = || {
            Invalid(format!(
                "<{}> names the job \"{}\", and there is none with that id",
                element.local(),
                excerpt(id)
            ))
        };
        numbers.get(id).copied().ok_or_else(unknown)
    };
    let (mut parents, mut seen) = (vec![Vec::new(); numbers.len()], HashSet::new());
    for child in root.all("child") {
        let number = find(child)?;
        for parent in child.all("parent") {
            match seen.insert((number, find(parent)?)) {
                true => parents[number].push(find(parent)?),
                false => odd
                    .note("an edge is repeated, and counts once", child.attribute("ref").unwrap_or_default()),
            }
        }
    }
    Ok(parents)
}

pub fn read(document: &Document) -> Result<(Workflow, Vec<String>), Invalid> {
    let (root, mut odd) = (document.root(), Anomalies::default());
    for local in root.children.iter().map(Element::local) {
        match local {
            "job" | "child" | "filename" | "metadata" => {}
            "dax" | "dag" => {
                invalid!("<{local}> is a workflow inside another, which cannot run; put its jobs here")
            }
            other => odd.note("these elements are ignored", other),
        }
    }
    let (jobs, mut numbers, mut steps) = (root.all("job").collect::<Vec<_>>(), HashMap::new(), Vec::new());
    for job in &jobs {
        let Some(id) = job.attribute("id").map(str::trim) else { invalid!("a <job> has no id") };
        if numbers.insert(id, steps.len()).is_some() {
            invalid!("two jobs have the id {}; rename one", excerpt(id));
        }
        steps.push(
            step(document, job, id, &mut odd)
                .map_err(|error| error.within(format_args!("job {}", excerpt(id))))?,
        );
    }
    if let Some(count) = root.attribute("jobCount").filter(|count| count.trim().parse() != Ok(jobs.len())) {
        odd.note("jobCount is not the number of jobs", &format!("{count} for {}", jobs.len()));
    }
    note_file_anomalies(&jobs, &mut odd);
    let made: Vec<HashSet<&str>> = jobs.iter().map(|job| used(job, "output").collect()).collect();
    for (number, parents) in parents(root, &numbers, &mut odd)?.into_iter().enumerate() {
        let is_plain = |name: &&str| check_inside(name).is_ok() && !name.contains(['*', '?', '[', '{']);
        let mut wanted: std::collections::BTreeSet<&str> =
            used(jobs[number], "input").filter(is_plain).collect();
        for parent in parents {
            let from = steps[parent].name.clone();
            // The inputs are optional, since the site's application may not create every file that the DAX declares.
            let flows = wanted.extract_if(.., |name| made[parent].contains(name));
            steps[number]
                .inputs
                .extend(flows.map(|name| Flow { optional: true, ..Flow::new(&from, name, name) }));
            steps[number].after.push(Edge::new(from, When::Success));
        }
    }
    Ok((Workflow { steps }, odd.warnings()))
}
