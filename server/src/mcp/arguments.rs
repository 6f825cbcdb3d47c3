//! One name for one thing. The CLI's flags differ between `run` and `exec`, and each tool takes the other's names too.

use microagent::Result;
use microagent::frontend::Object;
use serde_json::Value;

use crate::invalid;

/// Gemini CLI adds this to every tool's fields, uses it to order its calls, and then sends it with the rest.
const CLIENT_FIELD: &str = "wait_for_previous";

/// A tool, another name that it takes, and the field that this stands for.
const ALIASES: [(&str, &str, &str); 6] = [
    ("workspace_run", "command", "exec"),
    ("workspace_run", "cwd", "workdir"),
    ("workspace_run", "timeout_ms", "timeout"),
    ("workspace_create", "cwd", "workdir"),
    ("workspace_exec", "exec", "command"),
    ("workspace_exec", "workdir", "cwd"),
];

/// The field of `tool` that `name` stands for.
pub fn field_for<'a>(tool: &str, name: &'a str) -> &'a str {
    ALIASES
        .iter()
        .find(|(owner, alias, _)| *owner == tool && *alias == name)
        .map_or(name, |(.., field)| field)
}

pub fn normalize(tool: &str, arguments: &mut Object) -> Result<()> {
    arguments.remove(CLIENT_FIELD);
    for (_, alias, field) in ALIASES.into_iter().filter(|(owner, ..)| *owner == tool) {
        let Some(value) = arguments.remove(alias).filter(|value| !value.is_null()) else { continue };
        let value = match value {
            Value::Number(count) if alias == "timeout_ms" => format!("{count}ms").into(),
            _ if alias == "timeout_ms" => {
                return Err(invalid("timeout_ms should be a whole number", "Give it in that form."));
            }
            value => value,
        };
        if arguments.insert(field.into(), value).is_some_and(|other| !other.is_null()) {
            return Err(invalid(
                format!("both {alias} and {field} were given"),
                "They are one thing: give only one.",
            ));
        }
    }
    Ok(())
}
