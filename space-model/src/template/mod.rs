//! Parses templates, which select documents by example. `docs/reference/tuple-space.md` gives the rules.

mod matching;
mod path;

pub use path::{Path, visit_values};

use crate::xml::{self, Document, Element, Name};
use crate::{Invalid, NAMESPACE, invalid, limits, text::excerpt};
use smol_str::SmolStr;

/// What one text or attribute must satisfy.
#[derive(Debug, Clone, PartialEq)]
pub enum Test {
    /// One of these values. A test for equality has just one.
    OneOf(Vec<SmolStr>),
    Prefix(SmolStr),
    /// A number within these bounds, which are included.
    Between(f64, f64),
}

impl Test {
    pub fn admits(&self, value: &str) -> bool {
        match self {
            Self::OneOf(choices) => choices.iter().any(|choice| choice == value),
            Self::Prefix(prefix) => value.starts_with(prefix.as_str()),
            Self::Between(low, high) => number(value).is_some_and(|number| (*low..=*high).contains(&number)),
        }
    }
}

/// Parses a text as a finite number, for comparisons. Negative zero becomes zero.
pub fn number(text: &str) -> Option<f64> {
    text.parse::<f64>().ok().filter(|number| number.is_finite()).map(|number| number + 0.0)
}

/// A necessary condition for a match: the document has a value at `path` that passes `test`. Indexes use
/// these to exclude documents. A document that meets them must still be matched against the template.
#[derive(Debug, Clone, PartialEq)]
pub struct Requirement {
    pub path: Path,
    pub test: Option<Test>,
}

#[derive(Debug, Clone, Default)]
pub struct Template {
    root: Option<Pattern>,
    requirements: Vec<Requirement>,
    text: String,
}

#[derive(Debug, Clone, Default)]
struct Pattern {
    name: Name,
    tests: Vec<Test>,
    attributes: Vec<AttributePattern>,
    children: Vec<Pattern>,
    /// No child of the document may match one of these.
    absent: Vec<Pattern>,
}

#[derive(Debug, Clone)]
struct AttributePattern {
    name: Name,
    tests: Vec<Test>,
    absent: bool,
}

impl Template {
    /// Reads a template. An empty one matches everything.
    pub fn read(bytes: &[u8]) -> Result<Self, Invalid> {
        if bytes.len() > limits::TEMPLATE_BYTES {
            invalid!("the template has {} bytes and the limit is {}", bytes.len(), limits::TEMPLATE_BYTES);
        }
        let text = xml::decode(bytes)?;
        if xml::trim(&text).is_empty() {
            return Ok(Self::default());
        }
        let document = Document::parse(&text)?;
        let mut parts = 0;
        let (root, absent) = compile(document.root(), &mut parts)?;
        if parts > limits::TEMPLATE_PARTS {
            invalid!(
                "the template has {parts} elements, attributes and choices, and the limit is {}",
                limits::TEMPLATE_PARTS
            );
        } else if absent {
            invalid!("the root of a template cannot be absent");
        }
        let mut requirements = Vec::new();
        root.require(Path::ROOT, &mut requirements);
        Ok(Self { root: Some(root), requirements, text: document.text().into() })
    }

    /// The template as it was written. Equal texts match the same documents.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn matches(&self, document: &Element) -> bool {
        self.root.as_ref().is_none_or(|root| root.matches(document))
    }

    /// The name that the root element must have, or `None` for the empty template.
    pub fn root_name(&self) -> Option<&Name> {
        self.root.as_ref().map(|root| &root.name)
    }

    /// Whether a document with this root could match.
    pub fn admits_root(&self, namespace: &str, local: &str) -> bool {
        self.root.as_ref().is_none_or(|root| matching::admits_name(&root.name, namespace, local))
    }

    /// Whether a document whose root has this local name, in some namespace, could match.
    pub fn may_have_root(&self, local: &str) -> bool {
        self.root_name().is_none_or(|name| name.local == local)
    }

    pub fn requirements(&self) -> &[Requirement] {
        &self.requirements
    }

    /// Whether the template only tests some of `fields` against lists of values, where each field is a child of the root in
    /// `namespace` and occurs once. If so, its requirements alone decide whether a document matches.
    pub fn asks_only_for(&self, namespace: &str, fields: &[&str]) -> bool {
        let bare = |pattern: &Pattern| pattern.attributes.is_empty() && pattern.absent.is_empty();
        self.root.as_ref().is_none_or(|root| {
            let asked = |field: &&str| {
                root.children.iter().any(|child| {
                    matching::admits_name(&child.name, namespace, field)
                        && bare(child)
                        && child.children.is_empty()
                        && matches!(child.tests[..], [Test::OneOf(_)])
                })
            };
            bare(root)
                && root.tests.is_empty()
                && fields.iter().copied().filter(asked).count() == root.children.len()
        })
    }
}

impl Pattern {
    fn require(&self, parent: Path, requirements: &mut Vec<Requirement>) {
        let path = parent.child(&self.name.local);
        let mut add = |path, tests: &[Test]| match tests {
            [] => requirements.push(Requirement { path, test: None }),
            _ => requirements.extend(tests.iter().map(|test| Requirement { path, test: Some(test.clone()) })),
        };
        add(path, &self.tests);
        for attribute in self.attributes.iter().filter(|attribute| !attribute.absent) {
            add(path.attribute(&attribute.name.local), &attribute.tests);
        }
        for child in &self.children {
            child.require(path, requirements);
        }
    }
}

/// Compiles a template's element into a pattern. The flag is true if the element must be absent.
fn compile(element: &Element, parts: &mut usize) -> Result<(Pattern, bool), Invalid> {
    let equals = |value: &str| vec![Test::OneOf(vec![value.into()])];
    let mut pattern = Pattern { name: element.name.clone(), ..Pattern::default() };
    let mut conditions = Conditions::default();
    *parts += 1 + element.attributes.len();
    if !element.text().is_empty() {
        pattern.tests = equals(element.text());
    }
    for attribute in &element.attributes {
        let value = xml::trim(&attribute.value);
        if attribute.name.namespace == NAMESPACE {
            conditions.add(&attribute.name.local, value, parts)?;
        } else {
            pattern.attributes.push(AttributePattern {
                name: attribute.name.clone(),
                tests: equals(value),
                absent: false,
            });
        }
    }
    for child in &element.children {
        match compile(child, parts)? {
            (child, true) => pattern.absent.push(child),
            (child, false) => pattern.children.push(child),
        }
    }
    let Conditions { tests, absent, attribute } = conditions;
    let Some(local) = attribute else {
        pattern.tests.extend(tests);
        return Ok((pattern, absent));
    };
    pattern.attributes.push(AttributePattern { name: Name { local, ..Name::default() }, tests, absent });
    Ok((pattern, false))
}

/// The attributes in our namespace on one element of a template.
#[derive(Default)]
struct Conditions {
    tests: Vec<Test>,
    absent: bool,
    /// If set, the conditions apply to this attribute instead of the element.
    attribute: Option<SmolStr>,
}

impl Conditions {
    fn add(&mut self, name: &str, value: &str, parts: &mut usize) -> Result<(), Invalid> {
        let bound = || {
            number(value)
                .ok_or_else(|| Invalid(format!("the condition {name}=\"{}\" needs a number", excerpt(value))))
        };
        match (name, value) {
            ("lt", _) => self.narrow(f64::NEG_INFINITY, bound()?.next_down()),
            ("le", _) => self.narrow(f64::NEG_INFINITY, bound()?),
            ("gt", _) => self.narrow(bound()?.next_up(), f64::INFINITY),
            ("ge", _) => self.narrow(bound()?, f64::INFINITY),
            ("prefix", _) => self.tests.push(Test::Prefix(value.into())),
            ("one-of", _) => {
                let choices: Vec<SmolStr> = value.split('|').map(|choice| xml::trim(choice).into()).collect();
                *parts += choices.len();
                self.tests.push(Test::OneOf(choices));
            }
            ("absent", "true" | "1") => self.absent = true,
            ("absent", "false" | "0") => {}
            ("absent", _) => invalid!("the condition absent=\"{}\" needs true or false", excerpt(value)),
            ("attribute", _) if xml::is_local_name(value) => self.attribute = Some(value.into()),
            ("attribute", _) => {
                invalid!("attribute=\"{}\" needs an attribute's name without a prefix", excerpt(value))
            }
            _ => invalid!(
                "\"{}\" is not a condition in {NAMESPACE}; use lt, le, gt, ge, prefix, one-of, absent or attribute",
                excerpt(name)
            ),
        }
        Ok(())
    }

    fn narrow(&mut self, mut low: f64, mut high: f64) {
        self.tests.retain(|test| match test {
            Test::Between(earlier_low, earlier_high) => {
                (low, high) = (low.max(*earlier_low), high.min(*earlier_high));
                false
            }
            _ => true,
        });
        self.tests.push(Test::Between(low + 0.0, high + 0.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(text: &str) -> Result<Template, Invalid> {
        Template::read(text.as_bytes())
    }

    #[test]
    fn a_mistyped_condition_is_refused_by_name() {
        for (condition, word) in [
            ("less='3'", "less"),
            ("lt='many'", "number"),
            ("absent='true'", "root"),
            ("attribute='a:b'", "prefix"),
        ] {
            let error = template(&format!("<a xmlns:s='urn:jobspace:1' s:{condition}/>")).unwrap_err();
            assert!(error.0.contains(word), "{error}");
        }
    }

    #[test]
    fn size_is_limited() {
        let wide = |children| template(&format!("<a>{}</a>", "<b/>".repeat(children)));
        assert!(wide(limits::TEMPLATE_PARTS - 1).is_ok());
        assert!(wide(limits::TEMPLATE_PARTS).unwrap_err().0.contains("limit"));
    }

    /// Backtracking would try 119! assignments here, and the test would never end.
    #[test]
    fn a_pigeonhole_template_is_answered() {
        let pigeons = template(&format!("<a>{}</a>", "<b><c/></b>".repeat(120))).unwrap();
        let holes = |count| format!("<a>{}{}</a>", "<b><c/></b>".repeat(count), "<b/>".repeat(200));
        assert!(!pigeons.matches(Document::parse(&holes(119)).unwrap().root()));
        assert!(pigeons.matches(Document::parse(&holes(120)).unwrap().root()));
    }
}
