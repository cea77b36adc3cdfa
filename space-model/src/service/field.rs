//! One typed input or output of a service, and the checking of its values.

use crate::spec::is_default;
use crate::text::excerpt;
use crate::wire::message;
use crate::{Invalid, invalid};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Above this, a float no longer tells which whole number was meant.
const EXACT: f64 = (1u64 << 53) as f64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = FieldType))]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub enum Type {
    Int,
    Float,
    Bool,
    #[default]
    String,
    /// A file or a folder.
    File,
}

message! {
    /// An input or an output of a service.
    pub struct Field {
        pub name: String,
        #[serde(rename = "type")]
        pub kind: Type,
        /// The value is a list, and the type, the choices and the bounds are those of its items.
        #[serde(skip_serializing_if = "is_default")]
        pub list: bool,
        #[serde(skip_serializing_if = "is_default")]
        pub default: Option<Value>,
        #[serde(skip_serializing_if = "is_default")]
        pub choices: Vec<Value>,
        #[serde(skip_serializing_if = "is_default")]
        pub min: Option<f64>,
        #[serde(skip_serializing_if = "is_default")]
        pub max: Option<f64>,
        #[serde(skip_serializing_if = "is_default")]
        pub help: Option<String>,
    }
}

impl Type {
    pub fn name(self) -> &'static str {
        match self {
            Self::Int => "int",
            Self::Float => "float",
            Self::Bool => "bool",
            Self::String => "string",
            Self::File => "file",
        }
    }

    /// The value in this type's own form, so that equal values compare equal.
    fn convert(self, value: &Value) -> Option<Value> {
        let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < EXACT;
        match self {
            Self::Int => {
                value.as_i64().or(value.as_f64().filter(is_whole).map(|whole| whole as i64)).map(Value::from)
            }
            Self::Float => value.as_f64().map(Value::from),
            Self::Bool => value.as_bool().map(Value::from),
            Self::String | Self::File => value.as_str().map(Value::from),
        }
    }

    /// A text that is not of this type stays a string, which then fails the check.
    fn read(self, text: &str) -> Value {
        let word = text.trim();
        let value = match self {
            Self::Int => word
                .parse::<i64>()
                .map(Value::from)
                .ok()
                .or_else(|| word.parse().ok().and_then(serde_json::Number::from_f64).map(Value::Number)),
            Self::Float => word.parse().ok().and_then(serde_json::Number::from_f64).map(Value::Number),
            Self::Bool => match &*word.to_ascii_lowercase() {
                "true" | "yes" | "1" => Some(true.into()),
                "false" | "no" | "0" => Some(false.into()),
                _ => None,
            },
            Self::String | Self::File => None,
        };
        value.unwrap_or_else(|| text.into())
    }
}

impl Field {
    /// Its type as a site file writes it, without the quotes: `float` or `[float]`.
    pub fn type_name(&self) -> String {
        if self.list { format!("[{}]", self.kind.name()) } else { self.kind.name().into() }
    }

    /// Its choices or bounds in words, or nothing.
    pub fn constraint(&self) -> Option<String> {
        let choices: Vec<_> = self.choices.iter().map(Self::text_of).collect();
        match (self.min, self.max) {
            _ if !choices.is_empty() => Some(format!("one of {}", choices.join(", "))),
            (Some(min), Some(max)) => Some(format!("from {min} to {max}")),
            (Some(min), None) => Some(format!("at least {min}")),
            (None, Some(max)) => Some(format!("at most {max}")),
            (None, None) => None,
        }
    }

    fn expected_item(&self) -> String {
        let kind = match self.kind {
            Type::Int => "a whole number",
            Type::Float => "a number",
            Type::Bool => "true or false",
            Type::String => "a text",
            Type::File => "a file",
        };
        self.constraint().map_or(kind.into(), |constraint| format!("{kind} that is {constraint}"))
    }

    pub(super) fn expected(&self) -> String {
        if self.list { format!("a list, each item {}", self.expected_item()) } else { self.expected_item() }
    }

    /// The text from which [`Self::parse`] gives this value.
    pub fn text_of(value: &Value) -> String {
        value.as_str().map_or_else(|| value.to_string(), String::from)
    }

    fn check_item(&self, value: &Value) -> Result<Value, Invalid> {
        let is_allowed = |value: &Value| {
            let is_within =
                |number| self.min.is_none_or(|min| number >= min) && self.max.is_none_or(|max| number <= max);
            value.as_f64().is_none_or(is_within)
                && (self.choices.is_empty()
                    || self.choices.iter().any(|choice| self.kind.convert(choice).as_ref() == Some(value)))
                && (self.kind != Type::File || value != "" || self.default.as_ref() == Some(value))
        };
        let refusal = || Invalid(format!("{} is not {}", excerpt(&value.to_string()), self.expected_item()));
        self.kind.convert(value).filter(is_allowed).ok_or_else(refusal)
    }

    /// Checks a JSON value, and returns it in this type's form.
    pub fn check(&self, value: Value) -> Result<Value, Invalid> {
        match &value {
            _ if !self.list => self.check_item(&value),
            Value::Array(items) => (items.iter().zip(1..))
                .map(|(item, number)| {
                    self.check_item(item).map_err(|error| error.within(format_args!("item {number}")))
                })
                .collect(),
            _ => invalid!("{} is not {}", excerpt(&value.to_string()), self.expected()),
        }
    }

    /// Reads a value as it is typed, without checking it. A list is JSON, or has commas between its items. Blank text, such as an
    /// empty cell, stands for the default.
    pub fn read(&self, text: &str) -> Result<Value, Invalid> {
        Ok(match text.trim() {
            _ if self.kind == Type::String && !self.list => text.into(),
            "" => match &self.default {
                Some(default) => default.clone(),
                None => invalid!("it is empty, and must be {}", self.expected()),
            },
            _ if !self.list => self.kind.read(text),
            list if list.starts_with('[') => serde_json::from_str(list)
                .map_err(|error| Invalid(format!("{:?} is not a list in JSON: {error}", excerpt(list))))?,
            list => list.split(',').map(|item| self.kind.read(item.trim())).collect(),
        })
    }

    /// Reads and checks a value as it is typed.
    pub fn parse(&self, text: &str) -> Result<Value, Invalid> {
        self.check(self.read(text)?)
    }

    pub(super) fn check_declaration(&self) -> Result<(), Invalid> {
        let is_name = self.name.starts_with(|c: char| c.is_ascii_alphabetic())
            && self.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let is_none = |default: &Value| default == "" || default.as_array().is_some_and(Vec::is_empty);
        if !is_name || self.name.len() > 64 {
            invalid!("a name starts with a letter, and has up to 64 letters, digits and _");
        } else if self.min.or(self.max).is_some() && !matches!(self.kind, Type::Int | Type::Float) {
            invalid!("only a number has min and max");
        } else if self.min.zip(self.max).is_some_and(|(min, max)| min > max) {
            invalid!("min is above max");
        } else if self.kind == Type::File && (!self.choices.is_empty() || !self.default.iter().all(is_none)) {
            invalid!("a file has no choices, and its only default is \"\" or [], which makes it optional");
        }
        self.choices.iter().try_for_each(|choice| {
            self.check_item(choice).map(drop).map_err(|error| error.within("choices"))
        })?;
        self.default.iter().try_for_each(|default| {
            self.check(default.clone()).map(drop).map_err(|error| error.within("default"))
        })
    }
}
