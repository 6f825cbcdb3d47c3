//! Values that JSON gives in more than one form. A flag gives the same as text.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Deserializer};
use serde::{Deserialize, Serialize, de};
use serde_json::{Map, Number, Value};

use super::units::{parse_cpus, parse_duration, parse_mib, parse_pair};
use crate::{Error, Result};

/// A number, or text that may have a unit.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Quantity {
    Text(String),
    Number(Number),
}

/// A size in MiB.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Quantity")]
pub struct Mib(pub u32);

/// A number of vCPUs.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Quantity")]
pub struct Cpus(pub u32);

/// A length of time.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Quantity")]
pub struct Time(pub Duration);

macro_rules! quantity {
    ($name:ident, $type:ty, $parse:ident) => {
        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                $parse(text).map(Self)
            }
        }

        impl TryFrom<Quantity> for $name {
            type Error = Error;

            fn try_from(quantity: Quantity) -> Result<Self> {
                quantity.into_text().parse()
            }
        }

        impl From<$type> for $name {
            fn from(value: $type) -> Self {
                Self(value)
            }
        }
    };
}

quantity!(Mib, u32, parse_mib);
quantity!(Cpus, u32, parse_cpus);
quantity!(Time, Duration, parse_duration);

impl Quantity {
    fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Number(number) => number.to_string(),
        }
    }
}

/// The text of a quantity, for a field that is checked later.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "Quantity")]
pub struct QuantityText(pub String);

impl From<Quantity> for QuantityText {
    fn from(quantity: Quantity) -> Self {
        Self(quantity.into_text())
    }
}

impl From<String> for QuantityText {
    fn from(text: String) -> Self {
        Self(text)
    }
}

/// Names and values, as an object or as a list of `NAME=VALUE`.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Pairs {
    Map(#[schemars(with = "BTreeMap<String, String>")] Map<String, Value>),
    List(Vec<String>),
}

impl Pairs {
    /// Each as `NAME=VALUE`, in the order given.
    pub fn deserialize_texts<'de, D: Deserializer<'de>>(source: D) -> Result<Vec<String>, D::Error> {
        let join = |(name, value): (String, Value)| match value.as_str() {
            Some(value) if !name.contains('=') => Ok(format!("{name}={value}")),
            _ => Err(de::Error::custom("it should be an object of strings, with no `=` in a key")),
        };
        match Self::deserialize(source)? {
            Self::Map(pairs) => pairs.into_iter().map(join).collect(),
            Self::List(texts) => Ok(texts),
        }
    }
}

pub fn deserialize_pairs<'de, D: Deserializer<'de>>(source: D) -> Result<Vec<(String, String)>, D::Error> {
    let texts = Pairs::deserialize_texts(source)?;
    texts.iter().map(|text| parse_pair(text)).collect::<Result<_>>().map_err(de::Error::custom)
}

/// One value, or a list of them.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum TextOrList {
    Text(String),
    List(Vec<String>),
}

/// A value as its usual text, or as an object of its parts.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum TextOrParts<P> {
    Text(String),
    Parts(P),
}

impl<P: DeserializeOwned> TextOrParts<P> {
    /// Parses text in braces, such as `{src: a, dst: /b}`, as YAML, so that a flag can give the parts.
    pub fn parsed(self) -> Result<Self> {
        match self {
            Self::Text(text) if text.starts_with('{') && text.trim_end().ends_with('}') => {
                let options = serde_saphyr::options! { with_snippet: false };
                serde_saphyr::from_str_with_options(&text, options).map(Self::Parts).map_err(|error| {
                    Error::invalid(error, "Write it as microagent.yaml does, with a space after each colon.")
                })
            }
            given => Ok(given),
        }
    }
}

/// Splits each of `texts` at commas.
pub fn split_commas(texts: &[String]) -> impl Iterator<Item = &str> + Clone {
    texts.iter().flat_map(|text| text.split(','))
}
