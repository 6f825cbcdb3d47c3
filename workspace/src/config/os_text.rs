//! Arguments and variables, which need not be UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Bytes, which are stored as a string if they are UTF-8.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(with = "String")]
pub enum Text {
    Plain(String),
    Bytes(Vec<u8>),
}

impl<T: Into<OsString>> From<T> for Text {
    fn from(text: T) -> Self {
        match text.into().into_string() {
            Ok(text) => Self::Plain(text),
            Err(bytes) => Self::Bytes(bytes.into_vec()),
        }
    }
}

impl Text {
    pub fn of(bytes: Vec<u8>) -> Self {
        OsString::from_vec(bytes).into()
    }

    pub fn lossy(&self) -> String {
        String::from_utf8_lossy(&self.bytes()).into()
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Plain(text) if text.is_empty())
    }

    pub fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Plain(text) => text.clone().into(),
            Self::Bytes(bytes) => bytes.clone(),
        }
    }
}
