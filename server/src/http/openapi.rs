//! The OpenAPI document, from the routes, their requests and their result types.

use std::sync::LazyLock;

use microagent::ErrorKind;
use microagent::frontend::{Detail, Field, Object};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use super::error_response::STATUSES;
use super::routes::{self, PUBLIC_PATHS, Route};
use crate::operations::Payload;

pub static DOCUMENT: LazyLock<Value> = LazyLock::new(document);

const EVENTS: &str = "`stdout` and `stderr` events, whose data is base64, and then one `result` or `error`, \
    whose data is the JSON body. The result's own stdout and stderr are then empty.";

#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Failure {
    ok: bool,
    error: Fault,
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Fault {
    kind: ErrorKind,
    /// What went wrong.
    message: String,
    /// How to fix it.
    remediation: String,
    /// Whether the same request may succeed later.
    retryable: bool,
    /// The caller's correlation ID, or else a generated one.
    correlation_id: String,
}

fn json_body(schema: impl serde::Serialize) -> Value {
    json!({ "application/json": { "schema": schema } })
}

fn document() -> Value {
    let settings = SchemaSettings::draft2020_12().for_serialize();
    let mut types =
        settings.with(|settings| settings.definitions_path = "/components/schemas".into()).into_generator();

    let mut paths = json!({});
    for (path, summary) in
        PUBLIC_PATHS.into_iter().zip(["Check that the server is up.", "Get this document."])
    {
        let success = json!({ "description": "Success.", "content": json_body(json!({ "type": "object" })) });
        paths[path]["get"] = json!({ "summary": summary, "security": [], "responses": responses(success) });
    }
    for route in routes::all() {
        paths[&route.path][route.method.as_str().to_ascii_lowercase()] = describe(&route, &mut types);
    }

    let failure = json_body(types.subschema_for::<Failure>());
    let mut error_responses: Object = STATUSES
        .iter()
        .map(|(status, meaning)| {
            (status.as_str().into(), json!({ "description": meaning, "content": failure }))
        })
        .collect();
    error_responses["429"]["headers"] =
        json!({ "Retry-After": { "required": true, "schema": { "type": "integer" } } });

    json!({
        "openapi": "3.1.0",
        "info": { "title": "microagent", "version": microagent::VERSION },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "responses": error_responses,
            "schemas": types.take_definitions(true),
        },
    })
}

fn responses(success: Value) -> Object {
    let error_response =
        |status: &str| (status.into(), json!({ "$ref": format!("#/components/responses/{status}") }));
    [("200".into(), success)]
        .into_iter()
        .chain(STATUSES.iter().map(|(status, _)| error_response(status.as_str())))
        .collect()
}

fn describe(route: &Route, types: &mut SchemaGenerator) -> Value {
    let operation = route.operation;
    let arguments = operation.fields();
    let parts: Vec<_> =
        route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')).collect();
    let is_not_in_path = |name: &str| parts.iter().all(|part| route.field_for(part) != name);
    let in_path = |part: &&str| {
        let schema = json!({ "type": "string", "pattern": "^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$" });
        json!({ "name": part, "in": "path", "required": true, "schema": schema })
    };
    let in_query = |field: &Field| {
        let schema = field.schema(Detail::Usual);
        json!({ "name": field.name, "in": "query", "required": field.is_required, "schema": schema })
    };
    let query = arguments.0.iter().filter(|field| !route.takes_json() && is_not_in_path(&field.name));

    let bytes = json!({ "application/octet-stream": { "schema": { "type": "string", "format": "binary" } } });
    let mut content = match route.payload {
        Payload::Download => bytes.clone(),
        _ => {
            let ok = json!({ "type": "object", "properties": { "ok": { "type": "boolean" } }, "required": ["ok"] });
            json_body(json!({ "allOf": [ok, (operation.result_schema)(types)] }))
        }
    };
    if route.payload == Payload::Events {
        content["text/event-stream"] = json!({ "schema": { "description": EVENTS } });
    }

    let mut described = json!({
        "operationId": operation.name.to_owned() + if parts.contains(&"tag") { "_by_tag" } else { "" },
        "description": operation.description,
        "parameters": parts.iter().map(in_path).chain(query.map(in_query)).collect::<Value>(),
        "responses": responses(json!({ "description": "Success.", "content": content })),
    });
    if route.takes_json() {
        let schema = arguments.schema(Detail::Exact, is_not_in_path);
        described["requestBody"] =
            json!({ "required": schema["required"] != json!([]), "content": json_body(schema) });
    } else if route.payload == Payload::Upload {
        described["requestBody"] = json!({ "content": bytes });
    }
    described
}
