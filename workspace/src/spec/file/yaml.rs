//! A YAML document whose every value knows its field and line, so that any fault can name them.
//!
//! Values are taken as they were typed: `1.10` and `0644` stay text until a field says what they are.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use crate::config::read_text;
use crate::policy::{Access, Policy};
use crate::spec::fields::{Object, Shape};
use crate::{Error, Result};

const MAX_DEPTH: usize = 32;

pub struct Document<'a> {
    path: &'a Path,
    /// Says which paths it may name.
    policy: &'a Policy,
    text: String,
    root: Spanned<Value>,
}

enum Value {
    Null,
    Text(String),
    /// A number or a boolean, which is read again from the source.
    Literal,
    List(Vec<Spanned<Value>>),
    Map(Vec<(Spanned<String>, Spanned<Value>)>),
}

/// One value of a document.
#[derive(Clone)]
pub struct Node<'a> {
    document: &'a Document<'a>,
    node: &'a Spanned<Value>,
    /// Such as `disks[0].mode`.
    pub name: String,
    line: u64,
}

/// A map whose keys are taken one by one, in any letter case and with or without `_` and `-`.
pub struct Section<'a> {
    whole: Node<'a>,
    entries: Vec<(&'a str, Node<'a>)>,
    known: Vec<String>,
}

impl<'a> Document<'a> {
    pub fn read(path: &'a Path, policy: &'a Policy) -> Result<Self> {
        policy.check_path(path, Access::Read)?;
        let text = read_text("the spec file", path, 1024)?;
        let options = serde_saphyr::options! {
            with_snippet: false,
            leading_zero_numbers_as_strings: true,
            non_finite_float_policy: serde_saphyr::options::NonFiniteFloatPolicy::PassThrough,
            budget: serde_saphyr::budget! { max_depth: MAX_DEPTH },
        };
        let root = serde_saphyr::from_str_with_options(&text, options).map_err(|error| {
            let reason = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            Error::invalid(
                format!("{} is not valid YAML: {reason}", path.display()),
                "Correct it. It must be one document.",
            )
        })?;
        Ok(Self { path, policy, text, root })
    }

    pub fn root(&'a self) -> Node<'a> {
        Node { document: self, node: &self.root, name: String::new(), line: 1 }
    }
}

impl<'a> Node<'a> {
    /// `error`, with the place that it is about.
    pub fn blame(&self, error: Error) -> Error {
        let (file, name) =
            (self.document.path.display(), if self.name.is_empty() { "the file" } else { &self.name });
        let subject = if error.to_string().starts_with(name) { String::new() } else { format!("{name}: ") };
        Error::new(error.kind(), format!("{file}, line {}: {subject}{error}", self.line), error.remediation())
    }

    fn expected(&self, shape: &str) -> Error {
        self.blame(Error::invalid(format!("it should be {shape}"), "Give it in that form."))
    }

    /// One of this section's fields that it must have.
    pub fn needs(&self, key: &str, field: Option<Self>) -> Result<Self> {
        field.ok_or_else(|| self.blame(Error::invalid(format!("it has no `{key}`"), "Add one.")))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.node.value, Value::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.node.value, Value::Map(_))
    }

    pub fn is_list(&self) -> bool {
        matches!(self.node.value, Value::List(_))
    }

    pub fn text(&self) -> Result<String> {
        let span = self.node.defined.span();
        let typed =
            || self.document.text.get(span.byte_offset()? as usize..)?.get(..span.byte_len()? as usize);
        let text = match &self.node.value {
            Value::Text(text) => Some(text.as_str()),
            Value::Literal => typed(),
            _ => None,
        };
        text.map(Into::into).ok_or_else(|| self.expected("one value"))
    }

    /// What `parse` makes of this field's name and text.
    pub fn with<T>(&self, parse: impl FnOnce(&str, &str) -> Result<T>) -> Result<T> {
        parse(&self.name, &self.text()?).map_err(|error| self.blame(error))
    }

    pub fn number<T: std::str::FromStr>(&self) -> Result<T> {
        self.text()?.parse().map_err(|_| self.expected("a whole number, within its range"))
    }

    pub fn flag(&self) -> Result<bool> {
        match self.text()?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err(self.expected("true or false")),
        }
    }

    /// As the JSON that `shape` takes. Keys may be in any letter case, and a lone value counts as a list of one.
    pub fn to_json(&self, shape: &Shape) -> Result<serde_json::Value> {
        let fits = |shape: &&Shape| match shape {
            Shape::Array(_) => self.is_list(),
            Shape::Map | Shape::Object(_) => self.is_map(),
            _ => !self.is_list() && !self.is_map(),
        };
        let choices = shape.choices();
        Ok(match choices.iter().find(fits).unwrap_or(&choices[choices.len() - 1]) {
            Shape::Boolean => self.flag()?.into(),
            Shape::Integer(_) => self.number::<u64>()?.into(),
            Shape::Array(item) => {
                self.clone().list().iter().map(|node| node.to_json(item)).collect::<Result<_>>()?
            }
            Shape::Map => {
                let pair = |(key, node): (&str, Self)| {
                    Ok((key.to_owned(), if node.is_null() { String::new() } else { node.text()? }))
                };
                self.entries()?.into_iter().map(pair).collect::<Result<_>>()?
            }
            Shape::Object(fields) => {
                let (mut section, mut object) = (self.clone().section()?, Object::new());
                for field in &fields.0 {
                    let node = section.take(&field.name);
                    let node = if field.is_required { Some(self.needs(&field.name, node)?) } else { node };
                    if let Some(node) = node {
                        object.insert(field.name.clone(), node.to_json(&field.shape)?);
                    }
                }
                section.finish().map(|_| object.into())?
            }
            Shape::Number | Shape::String | Shape::AnyOf(_) => self.text()?.into(),
        })
    }

    /// The path that it gives, which is about to be opened.
    pub fn path(&self, access: Access) -> Result<PathBuf> {
        self.with(|_, text| {
            let path = self.beside(text);
            self.document.policy.check_path(&path, access).map(|()| path)
        })
    }

    /// A relative path starts at the document.
    pub fn beside(&self, path: &str) -> PathBuf {
        self.document.path.with_file_name("").join(path)
    }

    /// A lone value counts as a list of one.
    pub fn list(self) -> Vec<Self> {
        let Value::List(items) = &self.node.value else { return vec![self] };
        let item = |(index, node): (usize, &'a Spanned<Value>)| {
            self.child(format!("{}[{index}]", self.name), node, node.referenced.line())
        };
        items.iter().enumerate().map(item).collect()
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        let Value::Map(entries) = &self.node.value else {
            return Err(self.expected("a map of `key: value` lines"));
        };
        let name = |key: &str| if self.name.is_empty() { key.into() } else { format!("{}.{key}", self.name) };
        Ok(entries
            .iter()
            .map(|(key, node)| {
                (key.value.as_str(), self.child(name(&key.value), node, key.referenced.line()))
            })
            .collect())
    }

    pub fn section(self) -> Result<Section<'a>> {
        Ok(Section { entries: self.entries()?, whole: self, known: Vec::new() })
    }

    fn child(&self, name: String, node: &'a Spanned<Value>, line: u64) -> Self {
        Self { document: self.document, node, name, line }
    }
}

impl<'a> Section<'a> {
    /// A key with no value counts as absent.
    pub fn take(&mut self, key: &str) -> Option<Node<'a>> {
        self.known.push(key.into());
        let index = self.entries.iter().position(|(name, _)| is_same_key(name, key))?;
        Some(self.entries.remove(index).1).filter(|field| !field.is_null())
    }

    pub fn has_taken(&self, key: &str) -> bool {
        self.known.iter().any(|known| known == key)
    }

    pub fn read<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(Node<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.take(key).map(read).transpose()
    }

    pub fn read_all<T>(
        &mut self,
        key: &'static str,
        read: impl FnMut(Node<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.take(key).map(Node::list).unwrap_or_default().into_iter().map(read).collect()
    }

    /// Takes all the keys that the section may have, and returns them with the section itself.
    pub fn exactly<const N: usize>(
        mut self,
        keys: [&'static str; N],
    ) -> Result<([Option<Node<'a>>; N], Node<'a>)> {
        Ok((keys.map(|key| self.take(key)), self.finish()?))
    }

    /// Refuses any key that was not taken.
    pub fn finish(self) -> Result<Node<'a>> {
        let Some((name, field)) = self.entries.first() else { return Ok(self.whole) };
        let error = match self.known.iter().any(|key| is_same_key(name, key)) {
            true => Error::invalid("it is given twice", "Remove one."),
            false => Error::invalid(
                "there is no such field",
                format!("The fields here are {}.", self.known.join(", ")),
            ),
        };
        Err(field.blame(error))
    }
}

fn is_same_key(one: &str, other: &str) -> bool {
    fn letters(key: &str) -> impl Iterator<Item = u8> {
        key.bytes().filter(|byte| !b"_-".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    letters(one).eq(letters(other))
}

struct AnyValue;

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

macro_rules! literals {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, _: $type) -> Result<Value, E> {
            Ok(Value::Literal)
        })*
    };
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    literals!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Value::Map)
    }
}
