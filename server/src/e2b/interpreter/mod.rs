//! What `e2b-code-interpreter` asks of a sandbox. Each context is a job that runs `kernel.py`, so its variables carry
//! on after a pause and in a fork, and any template that has IPython will do.

mod context;

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::json;

pub use self::context::Contexts;
use self::context::{Context, DEFAULT_ID, LANGUAGE};
use super::call::Call;
use super::error::{ApiError, Result};
use super::new_id;
use super::sandbox::Entered;

#[derive(Deserialize)]
struct Cell {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

pub fn answer(entered: &Entered, call: &mut Call) -> Result<()> {
    let (method, path) = (call.head.method.clone(), call.head.uri.path().to_owned());
    match (method.as_str(), &Vec::from_iter(path.split('/').skip(1))[..]) {
        ("POST", ["execute"]) => execute(entered, call),
        ("GET", ["contexts"]) => call.respond_json(StatusCode::OK, json!(Context::all(entered)?)),
        ("POST", ["contexts"]) => {
            let request: NewContext = call.json()?;
            check_language(request.language.as_deref())?;
            let context = Context::new(entered, new_id(), request.cwd.as_deref())?;
            context.start(entered)?;
            call.respond_json(StatusCode::OK, json!(context))
        }
        ("DELETE", ["contexts", id]) => {
            Context::find(entered, id)?.end(entered).and_then(|()| call.respond(StatusCode::OK))
        }
        ("POST", ["contexts", id, "restart"]) => {
            let context = Context::find(entered, id)?;
            context.end(entered)?;
            context.start(entered).and_then(|_| call.respond(StatusCode::OK))
        }
        _ => Err(ApiError::unsupported(format_args!("{method} {path:.200} in the code interpreter"), "")),
    }
}

fn check_language(language: Option<&str>) -> Result<()> {
    match language.filter(|language| !language.eq_ignore_ascii_case(LANGUAGE)) {
        Some(other) => Err(ApiError::unsupported(
            format_args!("cells in {other:.50}"),
            "Use Python, or run it as a command.",
        )),
        None => Ok(()),
    }
}

fn execute(entered: &Entered, call: &mut Call) -> Result<()> {
    let cell: Cell = call.json()?;
    check_language(cell.language.as_deref())?;
    let context = Context::find(entered, cell.context_id.as_deref().unwrap_or(DEFAULT_ID))?;
    context.execute(entered, call, &cell.code, &cell.env_vars.unwrap_or_default())
}
