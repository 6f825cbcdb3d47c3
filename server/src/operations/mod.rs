//! The table of operations. Each has a typed request, a handler, a result type and its HTTP routes.

mod access;
mod changes;
mod commands;
mod excerpt;
mod files;
mod host;
mod inspect;
mod jobs;
mod lifecycle;
mod payload;
mod picture;

use std::sync::{LazyLock, OnceLock};

use axum::http::Method;
use microagent::frontend::{Field, Fields, Object, Shape};
use microagent::{Cancel, Host, Result};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::call_progress::CallProgress;
use crate::invalid;

pub use self::excerpt::Excerpt;
pub use self::payload::{Chunk, Encoding, Transport};

pub const IDEMPOTENCY_KEY: &str = "idempotency_key";

pub static ALL: LazyLock<Vec<Operation>> = LazyLock::new(|| {
    [commands::all, jobs::all, lifecycle::all, files::all, changes::all, access::all, inspect::all, host::all]
        .iter()
        .flat_map(|all| all())
        .collect()
});

pub fn named(name: &str) -> Option<&'static Operation> {
    ALL.iter().find(|operation| operation.name == name)
}

/// What an operation is given besides its arguments.
pub struct Call {
    pub host: Host,
    pub cancel: Cancel,
    pub transport: Transport,
    pub progress: CallProgress,
    /// Once this is set, a repeat with the same idempotency key never runs the command again.
    pub has_started_command: bool,
}

/// The most destructive effect that an operation can have.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Reads,
    Adds,
    Destroys,
}

type Handler = dyn Fn(&mut Call, &Fields, &Object) -> Result<Value> + Send + Sync;

pub struct Operation {
    pub name: &'static str,
    pub effect: Effect,
    /// The MCP tool description, which a model reads.
    pub description: &'static str,
    /// Whether the handler limits the size of its result, so that MCP need not truncate it.
    pub limits_own_output: bool,
    pub result_schema: fn(&mut SchemaGenerator) -> Schema,
    /// Its method and path under `/v1`. `~` stands for `/workspaces/{name}`.
    pub routes: Vec<(Method, &'static str, Payload)>,
    /// Pairs of fields that cannot both be given.
    conflicts: &'static [[&'static str; 2]],
    fields_of_request: fn() -> Fields,
    fields: OnceLock<Fields>,
    handler: Box<Handler>,
}

/// What a route carries besides JSON.
#[derive(Clone, Copy, PartialEq)]
pub enum Payload {
    Json,
    /// Server-sent events, if they are asked for.
    Events,
    Download,
    Upload,
}

/// The request of an operation that takes no arguments.
#[derive(Deserialize, JsonSchema)]
pub struct Nothing {}

pub fn operation<Request, Response>(
    name: &'static str,
    effect: Effect,
    description: &'static str,
    handler: fn(&mut Call, Request) -> Result<Response>,
) -> Operation
where
    Request: DeserializeOwned + JsonSchema + 'static,
    Response: Serialize + JsonSchema + 'static,
{
    Operation {
        name,
        effect,
        description,
        limits_own_output: false,
        result_schema: SchemaGenerator::subschema_for::<Response>,
        routes: Vec::new(),
        conflicts: &[],
        fields_of_request: Fields::of::<Request>,
        fields: OnceLock::new(),
        handler: Box::new(move |call, fields, given| Ok(json!(handler(call, fields.parse(given)?)?))),
    }
}

impl Operation {
    fn route(mut self, method: Method, path: &'static str, payload: Payload) -> Self {
        self.routes.push((method, path, payload));
        self
    }

    fn get(self, path: &'static str) -> Self {
        self.route(Method::GET, path, Payload::Json)
    }

    fn post(self, path: &'static str) -> Self {
        self.route(Method::POST, path, Payload::Json)
    }

    fn delete(self, path: &'static str) -> Self {
        self.route(Method::DELETE, path, Payload::Json)
    }

    fn limits_own_output(self) -> Self {
        Self { limits_own_output: true, ..self }
    }

    fn conflicts(self, conflicts: &'static [[&'static str; 2]]) -> Self {
        Self { conflicts, ..self }
    }

    /// Whether it uploads or downloads raw bytes, and so is not offered as an MCP tool.
    pub fn is_stream(&self) -> bool {
        self.routes.iter().any(|(.., payload)| matches!(payload, Payload::Download | Payload::Upload))
    }

    pub fn fields(&self) -> &Fields {
        self.fields.get_or_init(|| {
            let mut fields = (self.fields_of_request)();
            if self.effect != Effect::Reads && !self.is_stream() {
                fields.0.push(Field {
                    name: IDEMPOTENCY_KEY.into(),
                    description: "A repeat with this key gives the first call's result".into(),
                    is_required: false,
                    shape: Shape::String,
                });
            }
            fields
        })
    }

    /// Checks the names and shapes of its arguments.
    pub fn check(&self, given: &Object) -> Result<()> {
        self.fields().check("", given)?;
        let is_given = |name: &&str| {
            given.get(*name).is_some_and(|value| ![json!(null), json!(false), json!([])].contains(value))
        };
        match self.conflicts.iter().find(|pair| pair.iter().all(is_given)) {
            Some([one, other]) => {
                Err(invalid(format!("both {one} and {other} were given"), "Give one or the other."))
            }
            None => Ok(()),
        }
    }

    /// Runs the handler. Flag names in its errors are rewritten as the field names that the caller knows.
    pub fn run(&self, call: &mut Call, given: &Object) -> Result<Value> {
        (self.handler)(call, self.fields(), given)
            .map_err(|error| self.fields().rename_flags(&error, str::to_owned))
    }
}
