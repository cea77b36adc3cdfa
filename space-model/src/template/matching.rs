//! Decides whether a document matches a template. Each template element is compared with each document
//! element at most once, so no template makes the cost exponential.

use super::{AttributePattern, Pattern};
use crate::xml::{Element, Name, trim};
use std::collections::{HashMap, HashSet};

pub fn admits_name(wanted: &Name, namespace: &str, local: &str) -> bool {
    wanted.local == local && (wanted.namespace.is_empty() || wanted.namespace == namespace)
}

impl Pattern {
    pub(super) fn matches(&self, element: &Element) -> bool {
        admits_name(&self.name, &element.name.namespace, element.local())
            && self.tests.iter().all(|test| test.admits(element.text()))
            && self.attributes.iter().all(|attribute| attribute.matches(element))
            && !self.absent.iter().any(|absent| element.children.iter().any(|child| absent.matches(child)))
            && match_distinct_children(&self.children, &element.children)
    }
}

impl AttributePattern {
    fn matches(&self, element: &Element) -> bool {
        let present = element.attributes.iter().any(|attribute| {
            admits_name(&self.name, &attribute.name.namespace, &attribute.name.local)
                && self.tests.iter().all(|test| test.admits(trim(&attribute.value)))
        });
        present != self.absent
    }
}

/// Whether each pattern can be given a different child: a bipartite matching.
fn match_distinct_children(patterns: &[Pattern], children: &[Element]) -> bool {
    if patterns.len() > children.len() {
        return false;
    }
    let mut contested = Vec::new();
    for pattern in patterns {
        let rivals = patterns.iter().filter(|other| other.name.local == pattern.name.local).count();
        let mut fitting = (0..children.len()).filter(|child| pattern.matches(&children[*child]));
        let Some(first) = fitting.next() else { return false };
        if rivals > 1 {
            // If `rivals` patterns compete, that many candidates are enough: the others cannot take them all.
            contested.push(std::iter::once(first).chain(fitting.take(rivals - 1)).collect());
        }
    }
    let mut holders = HashMap::new();
    (0..contested.len()).all(|pattern| assign(pattern, &contested, &mut holders, &mut HashSet::new()))
}

/// Finds a child for `pattern`, moving earlier patterns to other children where needed.
fn assign(
    pattern: usize,
    choices: &[Vec<usize>],
    holders: &mut HashMap<usize, usize>,
    tried: &mut HashSet<usize>,
) -> bool {
    let free = choices[pattern].iter().find(|child| !holders.contains_key(child));
    let found = free.or_else(|| {
        choices[pattern]
            .iter()
            .find(|child| tried.insert(**child) && assign(holders[child], choices, holders, tried))
    });
    found.map(|child| holders.insert(*child, pattern)).is_some()
}
