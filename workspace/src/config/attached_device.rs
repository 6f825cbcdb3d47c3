//! A device that `--device` attaches to a workspace.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The name of a registered device model, and the options for it. It is stored as its text.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String")]
pub struct AttachedDevice {
    pub model: String,
    pub options: BTreeMap<String, String>,
}

super::from_string!(AttachedDevice);

impl FromStr for AttachedDevice {
    type Err = Error;

    /// Reads `NAME[:KEY=VALUE,…]`.
    fn from_str(text: &str) -> Result<Self> {
        let invalid = |fault: String| Error::invalid(fault, "Give NAME or NAME:KEY=VALUE,KEY=VALUE.");
        let (model, pairs) = text.split_once(':').unwrap_or((text, ""));
        let model = model.trim().to_lowercase();
        if model.starts_with('/') {
            return Err(Error::invalid(
                "a device of the host cannot be passed to a guest",
                "Leave it out, or give the name of a device model that this program has.",
            ));
        }
        if model.is_empty() {
            return Err(invalid("it names no device model".into()));
        }

        let mut options = BTreeMap::new();
        for pair in pairs.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) =
                pair.split_once('=').ok_or_else(|| invalid(format!("\"{pair:.100}\" has no `=`")))?;
            if options.insert(key.trim().into(), value.trim().into()).is_some() {
                return Err(invalid(format!("\"{key:.100}\" is given twice")));
            }
        }
        Ok(Self { model, options })
    }
}

impl fmt::Display for AttachedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.options.iter().map(|(key, value)| format!("{key}={value}")).collect();
        if pairs.is_empty() {
            write!(f, "{}", self.model)
        } else {
            write!(f, "{}:{}", self.model, pairs.join(","))
        }
    }
}

impl From<AttachedDevice> for String {
    fn from(device: AttachedDevice) -> Self {
        device.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_as_people_type_it_and_stored_in_one_form() {
        for (typed, stored) in [("a", "a"), ("A:", "a"), (" a: z = x:y=z , b=,", "a:b=,z=x:y=z")] {
            let device: AttachedDevice = typed.parse().unwrap();
            assert_eq!((device.to_string().as_str(), &stored.parse().unwrap()), (stored, &device));
        }
        for (typed, fault) in
            [("", "names no"), ("a:b", "no `=`"), ("a:b=1,b=2", "twice"), ("/dev/kvm", "host")]
        {
            assert!(typed.parse::<AttachedDevice>().unwrap_err().to_string().contains(fault), "{typed}");
        }
    }
}
