//! A Bloom filter of a document's values. It spares a scan from reading most documents.

use serde::{Deserialize, Serialize};
use space_model::template::{Path, Template, Test, visit_values};
use space_model::xml::Element;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sketch([u64; 3]);

impl Sketch {
    pub fn of(root: &Element) -> Self {
        let mut sketch = Self::default();
        visit_values(root, &mut |path, value| sketch.add(path, value));
        sketch
    }

    /// What the sketch of every document that matches must cover.
    pub fn wanted_by(template: &Template) -> Self {
        let mut sketch = Self::default();
        for requirement in template.requirements() {
            if let Some(Test::OneOf(choices)) = &requirement.test
                && let [value] = &choices[..]
            {
                sketch.add(requirement.path, value);
            }
        }
        sketch
    }

    fn add(&mut self, path: Path, value: &str) {
        // Every element that only holds others has an empty value, and they would fill the filter.
        if !value.is_empty() {
            let hash = path.holding(value);
            for (shift, word) in (0..).step_by(6).zip(&mut self.0) {
                *word |= 1 << (hash >> shift & 63);
            }
        }
    }

    pub fn covers(&self, wanted: &Self) -> bool {
        self.0.iter().zip(wanted.0).all(|(has, wanted)| has & wanted == wanted)
    }
}
