//! The JSON that both the CLI and the servers give.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::Error;
use crate::config::{Profile, Resources};

/// An error as JSON. With no ID from the caller, it gets one of its own.
pub fn failure(error: &Error, correlation_id: Option<&str>) -> Value {
    let mut error = json!(error);
    error["correlation_id"] = correlation_id.map_or_else(base::text::random_id, Into::into).into();
    json!({ "ok": false, "error": error })
}

/// `value`, which is an object, with `ok` first.
pub fn success(value: &impl Serialize) -> Value {
    let fields = if let Value::Object(fields) = json!(value) { fields } else { Default::default() };
    [("ok".to_owned(), true.into())].into_iter().chain(fields).collect::<serde_json::Map<_, _>>().into()
}

/// The preset sizes.
#[derive(Serialize, JsonSchema)]
pub struct Profiles {
    profiles: Vec<Preset>,
}

#[derive(Serialize, JsonSchema)]
struct Preset {
    #[serde(flatten)]
    size: Resources,
    name: Profile,
    default: bool,
}

impl Profiles {
    /// Smallest first.
    pub fn all() -> Self {
        let preset =
            |&name: &Profile| Preset { size: name.resources(), name, default: name == Profile::default() };
        Self { profiles: Profile::all().iter().map(preset).collect() }
    }
}
