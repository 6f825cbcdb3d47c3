//! The JSON that both the CLI and the servers give.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Status, Workspace};
use crate::config::{Profile, Resources};
use crate::{Error, ErrorKind, Result};

/// An error as JSON. Without a `correlation_id`, a random one is generated.
pub fn failure(error: &Error, correlation_id: Option<&str>) -> Value {
    let mut error = json!(error);
    error["correlation_id"] = correlation_id.map_or_else(base::text::random_id, Into::into).into();
    json!({ "ok": false, "error": error })
}

/// `value`, which must be an object, as JSON with `"ok": true` as its first field.
pub fn success(value: &impl Serialize) -> Value {
    let mut document = serde_json::Map::new();
    document.insert("ok".to_owned(), true.into());
    if let Value::Object(fields) = json!(value) {
        document.extend(fields);
    }
    document.into()
}

/// What a detached run gives: its status, or only its name if it has already ended and removed itself.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
#[expect(missing_docs, reason = "the type says it")]
pub enum Detached {
    Present(Box<Status>),
    Removed { ok: bool, name: String },
}

impl Detached {
    /// Describes the workspace of a run that has just been started.
    pub fn of(workspace: &Workspace) -> Result<Self> {
        match workspace.status() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok(Self::Removed { ok: true, name: workspace.name().into() })
            }
            status => Ok(Self::Present(status?.into())),
        }
    }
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
    /// Every preset, smallest first.
    pub fn all() -> Self {
        let preset =
            |&name: &Profile| Preset { size: name.resources(), name, default: name == Profile::default() };
        Self { profiles: Profile::all().iter().map(preset).collect() }
    }
}
