//! Evaluates the subset of XPath that sweeps use to select a text: `/` and `//`, names and `*`, the
//! predicates `[2]`, `[@name='x']` and `[child='x']`, a final attribute, and `substring`.

use crate::xml::Element;
use crate::{Invalid, invalid, text::excerpt};
use std::collections::BTreeMap;
use std::ops::Range;

/// The index of the child to follow at each level below the root.
type Route = Vec<usize>;

/// A byte range in an element's text or in an attribute's value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TextRange {
    route: Route,
    attribute: Option<usize>,
    pub bytes: Range<usize>,
}

impl TextRange {
    pub fn element<'a>(&self, root: &'a Element) -> &'a Element {
        self.route.iter().fold(root, |element, child| &element.children[*child])
    }

    pub fn is_attribute(&self) -> bool {
        self.attribute.is_some()
    }

    /// The whole text that the range is part of.
    pub fn text<'a>(&self, root: &'a Element) -> &'a str {
        let element = self.element(root);
        self.attribute.map_or(&element.content, |attribute| &element.attributes[attribute].value)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let same_text = self.route == other.route && self.attribute == other.attribute;
        same_text
            && (self.bytes == other.bytes
                || self.bytes.start < other.bytes.end && other.bytes.start < self.bytes.end)
    }

    /// Offsets refer to the original text, so the caller must replace several ranges of one text from right to left.
    pub fn replace(&self, root: &mut Element, value: &str) {
        let mut text = self.text(root).to_owned();
        text.replace_range(self.bytes.clone(), value);
        let element = self.route.iter().fold(root, |element, child| &mut element.children[*child]);
        match self.attribute {
            Some(attribute) => element.attributes[attribute].value = text.into(),
            None => element.content = text.into(),
        }
    }
}

/// Finds the text that a DocumentNode selects. If several nodes match, the first is used.
pub fn find(node: &Element, root: &Element) -> Result<TextRange, Invalid> {
    let Some(expression) = node.child_text("Match") else {
        invalid!("<DocumentNode> needs a Match");
    };
    let search = Search { node, root };
    search
        .place(expression)
        .map_err(|error| error.within(format_args!("the Match \"{}\"", excerpt(expression))))
}

struct Search<'a> {
    node: &'a Element,
    root: &'a Element,
}

/// Splits at a separator, except inside a predicate.
fn split(text: &str, separator: char) -> Vec<&str> {
    let mut depth = 0;
    text.split(|c| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        c == separator && depth == 0
    })
    .map(str::trim)
    .collect()
}

impl<'a> Search<'a> {
    fn place(&self, expression: &str) -> Result<TextRange, Invalid> {
        let call = expression
            .trim_start_matches("fn:")
            .strip_prefix("substring")
            .and_then(|rest| rest.trim().strip_prefix('(')?.strip_suffix(')'));
        let Some(arguments) = call.map(|arguments| split(arguments, ',')) else {
            return self.select(expression);
        };
        let whole = |text: &str| {
            text.parse::<usize>()
                .map_err(|_| Invalid(format!("substring needs whole numbers, not \"{}\"", excerpt(text))))
        };
        let (path, start, length) = match arguments[..] {
            [path, start] => (path, whole(start)?, None),
            [path, start, length] => (path, whole(start)?, Some(whole(length)?)),
            _ => invalid!("substring takes a path, a start and perhaps a length"),
        };
        let mut place = self.select(path)?;
        let text = place.text(self.root);
        let offset = |characters: usize| {
            text.char_indices().map(|(offset, _)| offset).chain([text.len()]).nth(characters)
        };
        let first = start.checked_sub(1);
        let end = length.map_or(Some(text.len()), |length| offset(first?.checked_add(length)?));
        match (first.and_then(offset), end) {
            (Some(start), Some(end)) => place.bytes = start..end,
            _ => {
                invalid!("the substring lies outside the text, which has {} characters", text.chars().count())
            }
        }
        Ok(place)
    }

    fn select(&self, path: &str) -> Result<TextRange, Invalid> {
        let mut steps = split(path.trim_end_matches("/text()"), '/');
        let attribute = steps.pop_if(|last| last.starts_with('@')).map(|last| &last[1..]);
        // The empty route is the document node, whose only child is the root element.
        let mut context: BTreeMap<Route, &[Element]> = [(vec![], std::slice::from_ref(self.root))].into();
        let mut selected = BTreeMap::new();
        for (number, step) in steps.iter().enumerate() {
            if step.is_empty() && number == 0 {
                continue;
            } else if step.is_empty() {
                context = with_descendants(context);
                continue;
            }
            selected = self.step(step, &context)?;
            context =
                selected.iter().map(|(route, element)| (route.clone(), &element.children[..])).collect();
        }
        // Skip matches inside Sweep elements, which are not part of any job.
        let described = selected.iter().filter(|(route, _)| {
            route.get(1).is_some_and(|child| self.root.children[*child].local() != "Sweep")
        });
        for (route, element) in described {
            let position = attribute.map(|name| {
                element.attributes.iter().position(|a| Some(a.name.local.as_str()) == name.rsplit(':').next())
            });
            if position.is_none() && !element.children.is_empty() {
                invalid!(
                    "<{}> holds elements; a sweep can replace only a text or an attribute",
                    element.local()
                );
            } else if position != Some(None) {
                let mut place =
                    TextRange { route: route[1..].to_vec(), attribute: position.flatten(), bytes: 0..0 };
                place.bytes.end = place.text(self.root).len();
                return Ok(place);
            }
        }
        invalid!("it finds nothing in the job's description");
    }

    fn step(
        &self,
        step: &str,
        context: &BTreeMap<Route, &'a [Element]>,
    ) -> Result<BTreeMap<Route, &'a Element>, Invalid> {
        let mut parts = step.split('[').map(|part| part.trim().trim_end_matches(']').trim());
        let test = self.name_test(parts.next().unwrap_or_default())?;
        let mut selected = BTreeMap::new();
        for (route, children) in context {
            let mut found: Vec<(usize, &Element)> =
                children.iter().enumerate().filter(|(_, child)| test(child)).collect();
            for predicate in parts.clone() {
                filter(&mut found, predicate)?;
            }
            selected
                .extend(found.into_iter().map(|(child, element)| ([&route[..], &[child]].concat(), element)));
        }
        Ok(selected)
    }

    fn name_test<'n>(&self, name: &'n str) -> Result<impl Fn(&Element) -> bool + use<'n, 'a>, Invalid> {
        let (prefix, local) =
            name.split_once(':').map_or((None, name), |(prefix, local)| (Some(prefix), local));
        if local != "*" && !crate::xml::is_local_name(local) {
            invalid!(
                "the step \"{}\" is not supported; use names, *, // and simple predicates",
                excerpt(name)
            );
        }
        let namespace = |prefix: &str| {
            let bound =
                self.node.all("NamespaceBinding").find(|binding| binding.attribute("prefix") == Some(prefix));
            let namespace =
                bound.and_then(|binding| binding.attribute("ns")).or_else(|| self.root.declared(prefix));
            namespace
                .map(str::trim)
                .ok_or_else(|| Invalid(format!("the prefix \"{}\" has no NamespaceBinding", excerpt(prefix))))
        };
        let namespace = prefix.filter(|prefix| *prefix != "*").map(namespace).transpose()?;
        Ok(move |element: &Element| {
            (local == "*" || element.local() == local)
                && namespace.is_none_or(|namespace| element.name.namespace == namespace)
        })
    }
}

fn with_descendants(mut pending: BTreeMap<Route, &[Element]>) -> BTreeMap<Route, &[Element]> {
    let mut all = BTreeMap::new();
    while let Some((route, children)) = pending.pop_first() {
        pending.extend(
            children
                .iter()
                .enumerate()
                .map(|(child, element)| ([&route[..], &[child]].concat(), &element.children[..])),
        );
        all.insert(route, children);
    }
    all
}

fn filter(found: &mut Vec<(usize, &Element)>, predicate: &str) -> Result<(), Invalid> {
    if let Some(position) = predicate.parse::<usize>().ok().or((predicate == "last()").then_some(found.len()))
    {
        *found =
            position.checked_sub(1).and_then(|position| found.get(position)).copied().into_iter().collect();
        return Ok(());
    }
    let comparison = predicate.split_once('=').and_then(|(left, right)| {
        let quoted = |quote| {
            right
                .trim()
                .strip_prefix(quote)?
                .strip_suffix(quote)
                .filter(|value: &&str| !value.contains(quote))
        };
        Some((left.trim(), quoted('\'').or_else(|| quoted('"'))?))
    });
    let Some((left, wanted)) = comparison else {
        invalid!(
            "the predicate [{}] is not supported; use [2], [@name='x'] or [child='x']",
            excerpt(predicate)
        );
    };
    let local = left.rsplit([':', '@']).next().unwrap_or_default();
    found.retain(|(_, element)| match left {
        "." | "text()" => element.text() == wanted,
        _ if left.starts_with('@') => element.attribute(local) == Some(wanted),
        _ => element.all(local).any(|child| child.text() == wanted),
    });
    Ok(())
}
