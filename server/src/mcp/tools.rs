//! The operations, as MCP lists them.

use std::sync::Arc;

use microagent::frontend::Detail;
use rmcp::model::{Tool, ToolAnnotations};

use super::results;
use crate::operations::{self, Effect, Operation};

const RUN: &str = "workspace_run";
const DISPATCH: &str = "workspace_dispatch";

/// The fields that the alias lists. Repeating all of `workspace_run`'s would only fill a model's context.
const DISPATCH_FIELDS: [&str; 8] =
    ["image", "argv", "exec", "env", "timeout", "network", "profile", "idempotency_key"];

pub fn operation(name: &str) -> Option<&'static Operation> {
    operations::named(if name == DISPATCH { RUN } else { name }).filter(|operation| !operation.is_stream())
}

pub fn all() -> Vec<Tool> {
    let names = operations::ALL.iter().map(|operation| operation.name).chain([DISPATCH]);
    names.filter_map(|name| Some(describe(name, operation(name)?))).collect()
}

fn describe(name: &'static str, operation: &Operation) -> Tool {
    let is_alias = name != operation.name;
    let mut input =
        operation.fields().schema(Detail::Usual, |field| !is_alias || DISPATCH_FIELDS.contains(&field));
    input["additionalProperties"] = is_alias.into();
    let description = if is_alias {
        "Another name for workspace_run, with the same fields."
    } else {
        operation.description
    };
    let hints = ToolAnnotations::new()
        .read_only(operation.effect == Effect::Reads)
        .destructive(operation.effect == Effect::Destroys);
    Tool::new(name, description, input)
        .with_raw_output_schema(Arc::new(results::schema(operation)))
        .with_annotations(hints)
}
