//! A tool's result, kept to a size that a model can read.

use microagent::frontend::Object;
use rmcp::model::{CallToolResult, ContentBlock};
use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use serde_json::{Value, json};

use crate::operations::Operation;

const MAX_LEN: usize = 48 << 10;

/// Strings up to this long are never truncated, which protects names, digests and times.
const MIN_TRUNCATED_LEN: usize = 256;

/// A picture's bytes go in a block of their own, and not in the JSON.
pub fn success(operation: &Operation, mut result: Value, mut notices: Vec<String>) -> CallToolResult {
    let mime_type = result.get("mime_type").and_then(Value::as_str).map(str::to_owned);
    let picture = mime_type.map(|kind| {
        let content = std::mem::replace(&mut result["content"], "".into());
        ContentBlock::image(content.as_str().unwrap_or_default(), kind)
    });
    if !operation.limits_own_output && fit(&mut result) {
        notices.push(format!(
            "Long texts and lists in this result were cut to fit {} KiB. Ask for less.",
            MAX_LEN >> 10
        ));
    }
    let mut envelope = json!({ "ok": result.get("ok") != Some(&json!(false)), "result": result });
    if !notices.is_empty() {
        envelope["notices"] = notices.into();
    }
    let mut answer = CallToolResult::structured(envelope);
    answer.content.extend(picture);
    answer
}

/// Truncates strings and lists until `value` fits in [`MAX_LEN`] bytes. Returns whether anything was truncated.
fn fit(value: &mut Value) -> bool {
    let mut len = MAX_LEN;
    while value.to_string().len() > MAX_LEN && len > 0 {
        len /= 2;
        truncate(value, len.max(MIN_TRUNCATED_LEN), len / 64);
    }
    len < MAX_LEN
}

fn truncate(value: &mut Value, max_bytes: usize, max_items: usize) {
    match value {
        Value::String(text) if text.len() > max_bytes => {
            text.replace_range(
                text.floor_char_boundary(max_bytes / 2)..text.ceil_char_boundary(text.len() - max_bytes / 2),
                "[cut]",
            );
        }
        Value::Array(items) => {
            items.truncate(max_items);
            for item in items {
                truncate(item, max_bytes, max_items);
            }
        }
        Value::Object(fields) => {
            for field in fields.values_mut() {
                truncate(field, max_bytes, max_items);
            }
        }
        _ => {}
    }
}

pub fn schema(operation: &Operation) -> Object {
    let settings =
        SchemaSettings::draft2020_12().for_serialize().with(|settings| settings.inline_subschemas = true);
    let mut result = (operation.result_schema)(&mut settings.into_generator());

    // Some clients complain of formats that they do not know.
    let strip_annotations = |schema: &mut Schema| {
        schema.remove("description");
        schema.remove("format");
    };
    RecursiveTransform(strip_annotations).transform(&mut result);
    // A command that carries on as a job has none yet.
    if let Some(exit_code) = result.pointer_mut("/properties/exit_code") {
        exit_code["type"] = json!(["integer", "null"]);
    }

    let properties = json!({
        "ok": { "type": "boolean" },
        "result": result,
        "running": { "type": "object" },
        "notices": { "type": "array", "items": { "type": "string" } },
        "error": { "type": "object" },
    });
    [("type", json!("object")), ("properties", properties), ("required", json!(["ok"]))]
        .into_iter()
        .map(|(key, value)| (key.into(), value))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_result_is_cut_and_keeps_its_shape() {
        let digest = "0".repeat(71);
        let mut small = json!({ "items": vec![1; 5000] });
        let mut large = json!({ "digest": digest, "text": "é".repeat(1 << 20), "items": vec![json!({ "a": 1 }); 100_000] });
        assert!(fit(&mut large) && !fit(&mut small));
        assert!((MAX_LEN / 4..=MAX_LEN).contains(&large.to_string().len()));
        assert!(large["digest"] == digest && large["items"][0]["a"] == 1);
        assert!(large["text"].as_str().unwrap().contains("é[cut]é"));
    }
}
