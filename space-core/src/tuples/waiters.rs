//! Holds the reads and takes that wait for a match. Each template is indexed by one condition that every match must meet,
//! its trigger, so a write checks only the waiters that it is likely to match.

use super::index::number_key;
use super::{Rank, Ticket};
use smol_str::SmolStr;
use space_model::template::{Path, Requirement, Template, Test, number, visit_values};
use space_model::xml::Element;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

type GroupId = u64;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Trigger {
    Any,
    Exists(Path),
    Equals(u64),
    Prefix(Path, SmolStr),
    /// Matches a number whose key, shifted right by the given number of bits, equals the last field. Any range of numbers
    /// is a union of a few such blocks.
    Block(Path, u32, u64),
}

/// The waiters that share one template, oldest first.
struct Group {
    template: Arc<Template>,
    triggers: Vec<Trigger>,
    reads: BTreeSet<Ticket>,
    takes: BTreeSet<Ticket>,
}

/// The newly arrived tuples that match one template.
pub struct Hits {
    group: GroupId,
    pub ranks: BTreeSet<Rank>,
}

#[derive(Default)]
pub struct Waiters {
    groups: HashMap<GroupId, Group>,
    by_text: HashMap<String, GroupId>,
    /// By the local name of the template's root, or "" for the empty template.
    by_root: BTreeSet<(SmolStr, GroupId)>,
    by_trigger: BTreeMap<Trigger, BTreeSet<GroupId>>,
    by_ticket: BTreeMap<Ticket, GroupId>,
    /// For each path, how many triggers there are of each prefix length and block size.
    shapes: HashMap<Path, BTreeMap<Shape, usize>>,
    hits: BTreeMap<GroupId, BTreeSet<Rank>>,
    next_group: GroupId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shape {
    Prefix(usize),
    Block(u32),
}

impl Trigger {
    fn shape(&self) -> Option<(Path, Shape)> {
        match self {
            Self::Prefix(path, prefix) => Some((*path, Shape::Prefix(prefix.len()))),
            Self::Block(path, bits, _) => Some((*path, Shape::Block(*bits))),
            _ => None,
        }
    }

    /// The triggers for a requirement. A document that meets it fires at least one of them.
    fn for_requirement(requirement: &Requirement) -> Vec<Self> {
        let path = requirement.path;
        match &requirement.test {
            None => vec![Self::Exists(path)],
            Some(Test::OneOf(choices)) => {
                choices.iter().map(|value| Self::Equals(path.holding(value))).collect()
            }
            Some(Test::Prefix(prefix)) => vec![Self::Prefix(path, prefix.clone())],
            Some(Test::Between(low, high)) => {
                // Drop the low 32 bits, which only distinguish numbers that differ by less than a millionth.
                let (mut low, high) = (number_key(*low) >> 32, number_key(*high) >> 32);
                let mut blocks = Vec::new();
                while low <= high {
                    let bits = low.trailing_zeros().min((high - low + 1).ilog2());
                    blocks.push(Self::Block(path, bits + 32, low >> bits));
                    low += 1 << bits;
                }
                blocks
            }
        }
    }
}

fn root_of(template: &Template) -> SmolStr {
    template.root_name().map(|name| name.local.clone()).unwrap_or_default()
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn contains(&self, ticket: Ticket) -> bool {
        self.by_ticket.contains_key(&ticket)
    }

    pub fn add(&mut self, ticket: Ticket, template: &Arc<Template>, takes: bool) {
        let id = match self.by_text.get(template.text()) {
            Some(id) => *id,
            None => self.add_group(template),
        };
        if let Some(group) = self.groups.get_mut(&id) {
            if takes { &mut group.takes } else { &mut group.reads }.insert(ticket);
            self.by_ticket.insert(ticket, id);
        }
    }

    fn add_group(&mut self, template: &Arc<Template>) -> GroupId {
        // Choose the trigger that the fewest other templates use, since it is the most selective.
        let crowd = |triggers: &Vec<Trigger>| {
            let others = triggers.iter().map(|trigger| self.by_trigger.get(trigger).map_or(0, BTreeSet::len));
            match triggers.first() {
                // Nearly every document of a kind has the path, so this is the last resort.
                Some(Trigger::Exists(_)) => others.sum::<usize>() + 1000,
                // Ranges share their wide blocks, and differ in their narrow ones.
                Some(Trigger::Block(..)) => others.min().unwrap_or(0).min(100),
                _ => others.sum(),
            }
        };
        let triggers = template
            .requirements()
            .iter()
            .rev()
            .map(Trigger::for_requirement)
            .min_by_key(crowd)
            .unwrap_or(vec![Trigger::Any]);
        self.next_group += 1;
        for trigger in &triggers {
            self.by_trigger.entry(trigger.clone()).or_default().insert(self.next_group);
            if let Some((path, shape)) = trigger.shape() {
                *self.shapes.entry(path).or_default().entry(shape).or_default() += 1;
            }
        }
        self.by_root.insert((root_of(template), self.next_group));
        self.by_text.insert(template.text().into(), self.next_group);
        self.groups.insert(
            self.next_group,
            Group { template: template.clone(), triggers, reads: BTreeSet::new(), takes: BTreeSet::new() },
        );
        self.next_group
    }

    pub fn remove(&mut self, ticket: Ticket) {
        let Some(id) = self.by_ticket.remove(&ticket) else { return };
        let Some(group) = self.groups.get_mut(&id) else { return };
        group.reads.remove(&ticket);
        group.takes.remove(&ticket);
        if group.reads.is_empty() && group.takes.is_empty() {
            self.remove_group(id);
        }
    }

    fn remove_group(&mut self, id: GroupId) {
        let Some(group) = self.groups.remove(&id) else { return };
        self.by_root.remove(&(root_of(&group.template), id));
        self.by_text.remove(group.template.text());
        for trigger in &group.triggers {
            if self.by_trigger.get_mut(trigger).is_some_and(|groups| groups.remove(&id) && groups.is_empty())
            {
                self.by_trigger.remove(trigger);
            }
            if let Some((path, shape)) = trigger.shape()
                && let Some(shapes) = self.shapes.get_mut(&path)
            {
                shapes.entry(shape).and_modify(|count| *count -= 1);
                shapes.retain(|_, count| *count > 0);
                if shapes.is_empty() {
                    self.shapes.remove(&path);
                }
            }
        }
    }

    /// The groups whose triggers a document fires.
    fn triggered(&self, tree: &Element) -> BTreeSet<GroupId> {
        let mut groups = BTreeSet::new();
        let mut pull = |trigger: Trigger| groups.extend(self.by_trigger.get(&trigger).into_iter().flatten());
        pull(Trigger::Any);
        visit_values(tree, &mut |path, value| {
            pull(Trigger::Exists(path));
            pull(Trigger::Equals(path.holding(value)));
            for shape in self.shapes.get(&path).into_iter().flat_map(BTreeMap::keys) {
                let trigger = match *shape {
                    Shape::Prefix(length) => {
                        value.get(..length).map(|prefix| Trigger::Prefix(path, prefix.into()))
                    }
                    Shape::Block(bits) => number(value)
                        .map(|number| Trigger::Block(path, bits, number_key(number).unbounded_shr(bits))),
                };
                trigger.into_iter().for_each(&mut pull);
            }
        });
        groups
    }

    /// Notes which waiters a tuple matches.
    pub fn offer(&mut self, rank: Rank, tree: &Element) {
        for id in self.triggered(tree) {
            if self.groups.get(&id).is_some_and(|group| group.template.matches(tree)) {
                self.hits.entry(id).or_default().insert(rank);
            }
        }
    }

    pub fn take_hits(&mut self) -> Vec<Hits> {
        std::mem::take(&mut self.hits).into_iter().map(|(group, ranks)| Hits { group, ranks }).collect()
    }

    pub fn reads(&self, hits: &Hits) -> Vec<Ticket> {
        self.groups.get(&hits.group).map(|group| group.reads.iter().copied().collect()).unwrap_or_default()
    }

    /// The take that has waited longest, among those with a ticket above `after`.
    pub fn next_take(&self, hits: &Hits, after: Option<Ticket>) -> Option<Ticket> {
        self.groups.get(&hits.group)?.takes.range(after.map_or(0, |ticket| ticket + 1)..).next().copied()
    }

    fn groups_for_root(&self, local: &str) -> impl Iterator<Item = &Group> {
        let ids = ["", local]
            .into_iter()
            .flat_map(|root| self.by_root.range((root.into(), 0)..=(root.into(), GroupId::MAX)));
        ids.filter_map(|(_, id)| self.groups.get(id))
    }

    pub fn may_want_root(&self, local: &str) -> bool {
        self.groups_for_root(local).next().is_some()
    }

    /// The waiters that a tuple with this root might match: first the reads and then the takes, each oldest first.
    pub fn for_root(&self, local: &str) -> Vec<Ticket> {
        let groups = self.groups_for_root(local);
        let tickets = groups.flat_map(|group| {
            group
                .reads
                .iter()
                .map(|ticket| (false, *ticket))
                .chain(group.takes.iter().map(|ticket| (true, *ticket)))
        });
        tickets.collect::<BTreeSet<_>>().into_iter().map(|(_, ticket)| ticket).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use space_model::xml::Document;

    #[test]
    fn a_write_looks_at_hardly_any_of_ten_thousand_waiters_that_cannot_match() {
        let kinds: [fn(u64) -> String; 5] = [
            |n| format!("<Task><id>other{n}</id><kind>a</kind></Task>"),
            |n| format!("<Task><kind>a</kind><id s:prefix='other{n}' xmlns:s='urn:jobspace:1'/></Task>"),
            |n| format!("<Task><n s:gt='{}' xmlns:s='urn:jobspace:1'/></Task>", n + 6),
            |n| format!("<Task><n s:ge='-{}' s:lt='-{n}' xmlns:s='urn:jobspace:1'/></Task>", n + 1),
            |n| format!("<Task{n}/>"),
        ];
        let task = Document::parse("<Task><id>mine</id><kind>a</kind><n>5</n></Task>").unwrap();
        for template in kinds {
            let mut waiters = Waiters::default();
            for ticket in 0..10_000 {
                waiters.add(ticket, &Arc::new(Template::read(template(ticket).as_bytes()).unwrap()), true);
            }
            assert!(waiters.triggered(task.root()).len() <= 1, "{}", template(0));
            (0..10_000).for_each(|ticket| waiters.remove(ticket));
            assert!(waiters.is_empty() && waiters.by_trigger.is_empty() && waiters.shapes.is_empty());
        }
    }
}
