//! Compares the indexed space with a brute-force model, over random documents, templates, hints
//! and verbs. The model has its own parser and matcher.

use super::direct::Direct;
use super::{Subject, ask, envelope, on_lease};
use fastrand::Rng;
use roxmltree::{Document, Node};
use space_model::NAMESPACE;
use space_model::wire::{Hints, Tuple};
use std::cmp::Reverse;

const VALUES: [&str; 10] = ["", "0", "-0", "1", "1.0", "-3", "25", "x", "xy", " x "];
const PATHS: [&str; 8] = ["/a", "/a/@k", "/a/a", "/a/b", "/a/b/@k", "/a/b/a", "/b/@k", "/b/b"];

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn element(random: &mut Rng, depth: usize, is_template: bool) -> String {
    let rarely = |random: &mut Rng| random.usize(..if is_template { 5 } else { 2 }) == 0;
    let name = pick(random, &["a", "a", "b", "b", "p:a"]);
    let mut xml = format!("<{name}{}", if depth == 0 { " xmlns:p='u' xmlns:s='urn:jobspace:1'" } else { "" });
    for attribute in ["k", "p:k"] {
        if rarely(random) && (attribute == "k" || random.bool()) {
            xml += &format!(" {attribute}='{}'", pick(random, &VALUES));
        }
    }
    if is_template && random.usize(..3) == 0 {
        let conditions = [
            "s:gt='0'",
            "s:le='1'",
            "s:ge='-3' s:lt='25'",
            "s:prefix='x'",
            "s:prefix='1'",
            "s:one-of='1|x|'",
            "s:absent='true'",
        ];
        let condition = pick(random, &conditions);
        xml += &format!(
            " {condition}{}",
            if random.bool() || depth == 0 && condition.contains("absent") { " s:attribute='k'" } else { "" }
        );
    }
    xml += ">";
    xml += if rarely(random) { pick(random, &VALUES) } else { "" };
    for _ in 0..random.usize(..[4, 2, 1][depth]).saturating_sub(is_template.into()) {
        xml += &element(random, depth + 1, is_template);
    }
    format!("{xml}</{name}>")
}

fn text(node: Node<'_, '_>) -> String {
    node.children().filter(Node::is_text).filter_map(|node| node.text()).collect::<String>().trim().into()
}

fn passes(template: Node<'_, '_>, value: &str) -> bool {
    template.attributes().filter(|condition| condition.namespace() == Some(NAMESPACE)).all(|condition| {
        let order = value.parse::<f64>().ok().zip(condition.value().parse::<f64>().ok());
        match condition.name() {
            "lt" => order.is_some_and(|(a, b)| a < b),
            "le" => order.is_some_and(|(a, b)| a <= b),
            "gt" => order.is_some_and(|(a, b)| a > b),
            "ge" => order.is_some_and(|(a, b)| a >= b),
            "prefix" => value.starts_with(condition.value()),
            "one-of" => condition.value().split('|').any(|choice| choice == value),
            _ => true,
        }
    })
}

fn assignable(templates: &[Node<'_, '_>], children: &[Node<'_, '_>]) -> bool {
    let Some((first, rest)) = templates.split_first() else { return true };
    (0..children.len()).any(|chosen| {
        matches(*first, children[chosen])
            && assignable(rest, &[&children[..chosen], &children[chosen + 1..]].concat())
    })
}

fn matches(template: Node<'_, '_>, node: Node<'_, '_>) -> bool {
    let same = |wanted: Option<&str>, namespace: Option<&str>| {
        wanted.is_none_or(|wanted| wanted.is_empty() || Some(wanted) == namespace)
    };
    let says = |node: &Node<'_, '_>, name| node.has_attribute((NAMESPACE, name));
    let (absent, present): (Vec<_>, Vec<_>) = template
        .children()
        .filter(Node::is_element)
        .partition(|child| says(child, "absent") && !says(child, "attribute"));
    let children: Vec<_> = node.children().filter(Node::is_element).collect();
    let conditions_hold = match template.attribute((NAMESPACE, "attribute")) {
        Some(name) => {
            node.attributes().any(|has| has.name() == name && passes(template, has.value().trim()))
                != says(&template, "absent")
        }
        None => passes(template, &text(node)),
    };
    template.tag_name().name() == node.tag_name().name()
        && same(template.tag_name().namespace(), node.tag_name().namespace())
        && (text(template).is_empty() || text(template) == text(node))
        && conditions_hold
        && template.attributes().filter(|wanted| wanted.namespace() != Some(NAMESPACE)).all(|wanted| {
            node.attributes().any(|has| {
                has.name() == wanted.name()
                    && same(wanted.namespace(), has.namespace())
                    && has.value().trim() == wanted.value().trim()
            })
        })
        && !absent.iter().any(|absent| children.iter().any(|child| matches(*absent, *child)))
        && assignable(&present, &children)
}

pub fn brute_force(template: &str, document: &str) -> bool {
    template.is_empty()
        || matches(
            Document::parse(template).unwrap().root_element(),
            Document::parse(document).unwrap().root_element(),
        )
}

struct Entry {
    order: (Reverse<i16>, usize),
    id: String,
    xml: String,
    leased: Option<Tuple>,
}

struct Run {
    random: Rng,
    space: Direct,
    model: Vec<Entry>,
    written: usize,
    /// Requests that wait, with their templates and whether they take.
    waiting: Vec<(usize, String, bool)>,
    matched: usize,
}

impl Run {
    fn subject(&mut self) -> &mut dyn Subject {
        &mut self.space
    }

    fn expected(&self, template: &str) -> Vec<String> {
        self.model
            .iter()
            .filter(|entry| entry.leased.is_none() && brute_force(template, &entry.xml))
            .map(|entry| entry.id.clone())
            .collect()
    }

    fn write(&mut self, most: usize) {
        let documents: Vec<String> =
            (0..self.random.usize(1..=most)).map(|_| element(&mut self.random, 0, false)).collect();
        let priority = self.random.i16(-1..=1);
        let ids =
            self.subject().ok(ask("write", &envelope(documents.clone())).with("priority", priority)).ids;
        for (id, xml) in ids.into_iter().zip(documents) {
            self.written += 1;
            self.model.push(Entry { order: (Reverse(priority), self.written), id, xml, leased: None });
        }
        self.model.sort_by_key(|entry| entry.order);
    }

    /// Checks the waiters in the order that they are served: reads first, then takes, each oldest first.
    fn serve_waiters(&mut self) {
        self.waiting.sort_by_key(|(request, _, takes)| (*takes, *request));
        for (request, template, takes) in std::mem::take(&mut self.waiting) {
            let expected = self.expected(&template).into_iter().next();
            assert_eq!(self.space.is_answered(request), expected.is_some(), "{template}");
            match expected {
                Some(id) => {
                    assert_eq!(self.space.finish(request).tuples[0].id, id, "{template}");
                    self.model.retain(|entry| !takes || entry.id != id);
                }
                None => self.waiting.push((request, template, takes)),
            }
        }
    }

    /// A change that takes the machine one round.
    fn change(&mut self) {
        let leased: Vec<usize> =
            (0..self.model.len()).filter(|position| self.model[*position].leased.is_some()).collect();
        match self.random.choice(leased).filter(|_| self.random.bool()) {
            Some(position) => {
                let (tuple, completes) = (self.model[position].leased.take().unwrap(), self.random.bool());
                self.subject().ok(on_lease(if completes { "complete" } else { "release" }, &tuple, ""));
                self.model.retain(|entry| !completes || entry.id != tuple.id);
            }
            None if self.random.bool() => self.write(3),
            None => {
                let expected = self.expected("").into_iter().next();
                assert_eq!(self.subject().ok(ask("take", "")).tuples.pop().map(|tuple| tuple.id), expected);
                self.model.retain(|entry| Some(&entry.id) != expected.as_ref());
            }
        }
        self.serve_waiters();
    }

    /// Other changes go on while the search runs. Its answer must be true at the moment that it ends.
    fn search(&mut self) {
        let (template, verb, max) = (
            element(&mut self.random, 0, true),
            pick(&mut self.random, &["read", "count", "take", "lease"]),
            self.random.usize(1..6),
        );
        let request = match verb {
            "count" => ask(verb, &template),
            "lease" => ask("take", &template).with("max", max).with("lease", "1d"),
            _ => ask(verb, &template).with("max", max),
        };
        let request = self.space.start(request);
        while !self.space.is_answered(request) {
            self.change();
        }
        let (answer, expected) = (self.space.finish(request), self.expected(&template));
        self.matched += usize::from(!expected.is_empty());
        if verb == "count" {
            assert_eq!(answer.count, expected.len() as u64, "{template}");
            return;
        }
        assert_eq!(
            answer.tuples.iter().map(|tuple| &tuple.id).collect::<Vec<_>>(),
            expected.iter().take(max).collect::<Vec<_>>(),
            "{template}"
        );
        for tuple in answer.tuples {
            let position =
                self.model.iter().position(|entry| entry.id == tuple.id && entry.xml == tuple.xml).unwrap();
            match verb {
                "take" => drop(self.model.remove(position)),
                "lease" => self.model[position].leased = Some(tuple),
                _ => {}
            }
        }
        if expected.is_empty() && self.waiting.len() < 20 {
            let takes = self.random.bool();
            let request =
                self.space.start(ask(if takes { "take" } else { "read" }, &template).with("wait", "1h"));
            self.space.pass(std::time::Duration::ZERO);
            self.waiting.push((request, template, takes));
        }
    }
}

#[test]
fn the_space_answers_as_brute_force_does() {
    let mut matched = 0;
    for seed in 0..12 {
        println!("seed {seed}");
        let mut run = Run {
            random: Rng::with_seed(seed),
            space: Direct::in_memory(),
            model: Vec::new(),
            written: 0,
            waiting: Vec::new(),
            matched: 0,
        };
        run.write(200);
        for _ in 0..150 {
            match run.random.usize(..40) {
                0..3 => {
                    let mut paths = |count| run.random.choose_multiple(PATHS.map(String::from), count);
                    let hints = Hints { partitions: paths(1), indexes: paths(seed as usize % 8) };
                    run.space.set_hints(hints);
                }
                3 => {
                    run.space.restart();
                    run.waiting.clear();
                }
                4..14 => run.change(),
                _ => run.search(),
            }
        }
        matched += run.matched;
    }
    assert!(matched > 400, "only {matched} searches had matches");
}
