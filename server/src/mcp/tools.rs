//! The operations, as MCP lists them.

use std::sync::Arc;

use microagent::frontend::{Detail, Field, Fields};
use rmcp::model::{Tool, ToolAnnotations};

use super::{arguments, continued, results};
use crate::operations::{self, Effect, Operation};

const RUN: &str = "workspace_run";
const DISPATCH: &str = "workspace_dispatch";

/// The fields that the alias lists. Repeating all of `workspace_run`'s would only fill a model's context.
const DISPATCH_FIELDS: &str = "image argv exec env timeout network profile idempotency_key";

/// The tools of a model's daily work, each with the fields that are listed. They take the others too.
const DAILY: [(&str, &str); 12] = [
    (RUN, "image command cwd env stdin timeout volume sync secret no_network profile"),
    ("workspace_create", "name image start cwd env volume setup secret no_network profile"),
    ("workspace_start", "name"),
    ("workspace_exec", "name command cwd env stdin user timeout detach"),
    ("job_logs", "name id offset until_end"),
    ("job_kill", "name id"),
    ("workspace_read_file", "name path offset limit"),
    ("workspace_write_file", "name path content encoding mode"),
    ("workspace_list", ""),
    ("workspace_diff", "name paths patch"),
    ("workspace_sync", "name paths"),
    ("workspace_delete", "name force"),
];

/// Which tools are listed. Any tool can be called.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Listed {
    Default,
    All,
}

pub fn operation(name: &str) -> Option<&'static Operation> {
    operations::named(if name == DISPATCH { RUN } else { name }).filter(|operation| !operation.is_stream())
}

pub fn list(listed: Listed) -> Vec<Tool> {
    let mut tools: Vec<_> = match listed {
        Listed::Default => DAILY
            .iter()
            .filter_map(|(name, fields)| Some(with_fields(name, operation(name)?, fields)))
            .collect(),
        Listed::All => {
            operations::ALL.iter().filter(|operation| !operation.is_stream()).map(in_full).collect()
        }
    };
    if let (Listed::All, Some(run)) = (listed, operation(RUN)) {
        let mut alias = with_fields(DISPATCH, run, DISPATCH_FIELDS)
            .with_raw_output_schema(Arc::new(results::schema(run)));
        alias.description = Some("Another name for workspace_run, with the same fields.".into());
        tools.push(alias);
    }
    let input = Fields::of::<continued::WaitRequest>().schema(Detail::Usual, |_| true);
    tools.push(
        Tool::new(continued::TOOL, continued::DESCRIPTION, input).with_annotations(hints(Effect::Adds)),
    );
    tools
}

fn hints(effect: Effect) -> ToolAnnotations {
    ToolAnnotations::new().read_only(effect == Effect::Reads).destructive(effect == Effect::Destroys)
}

fn in_full(operation: &Operation) -> Tool {
    Tool::new(operation.name, operation.description, operation.fields().schema(Detail::Usual, |_| true))
        .with_raw_output_schema(Arc::new(results::schema(operation)))
        .with_annotations(hints(operation.effect))
}

/// `names` has spaces between them.
fn with_fields(name: &'static str, operation: &Operation, names: &str) -> Tool {
    let field = |name: &str| {
        let field = operation.fields().get(arguments::field_for(operation.name, name)).ok()?;
        // A model that left `start` out would need a second call.
        Some(Field { name: name.into(), is_required: field.is_required || name == "start", ..field.clone() })
    };
    let mut input =
        Fields(names.split_whitespace().filter_map(field).collect()).schema(Detail::Usual, |_| true);
    input["additionalProperties"] = true.into();
    Tool::new(name, operation.description, input).with_annotations(hints(operation.effect))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_of_the_default_tools_exists() {
        for ((name, fields), tool) in DAILY.iter().zip(list(Listed::Default)) {
            let listed = tool.input_schema["properties"].as_object().unwrap();
            assert!(
                tool.name == *name && listed.keys().eq(fields.split_whitespace()),
                "{name} has {listed:?}"
            );
        }
    }
}
