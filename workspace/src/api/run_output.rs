//! A finished run, and its JSON form.

use base::text::timestamp;
use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::Serialize;

use super::run::Summary;
use crate::assets::ImageInfo;
use crate::config::{Backend, Isolation, Resources};
use crate::guest::{Captured, Collected, ExitDocument};
use crate::state::{Decision, State};
use crate::sync::Diff;

/// A finished run with what it printed. It serialises as `microagent run --json` prints it.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[schemars(with = "RunDocument")]
#[serde(into = "RunDocument")]
#[non_exhaustive]
pub struct Output {
    /// What ran, and how it ended.
    pub summary: Summary,
    /// The command's stdout.
    pub stdout: Captured,
    /// The command's stderr.
    pub stderr: Captured,
}

#[derive(Serialize, JsonSchema)]
struct RunResult {
    #[serde(flatten)]
    ending: ExitDocument,
    exited_at: String,
    stdout: String,
    stderr: String,
    /// The bytes of stdout, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    /// The bytes of stderr, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct RunDocument {
    workspace: String,
    backend: Backend,
    isolation: Isolation,
    final_state: State,
    image: ImageInfo,
    resources: Resources,
    result: RunResult,
    artifacts: Vec<Collected>,
    denials: Vec<Decision>,
    kept: bool,
    synced: Option<Diff>,
}

impl From<Output> for RunDocument {
    fn from(Output { summary: run, stdout, stderr }: Output) -> Self {
        let base64_if_binary =
            |bytes: &[u8]| str::from_utf8(bytes).is_err().then(|| BASE64_STANDARD.encode(bytes));
        let result = RunResult {
            ending: ExitDocument::of(&run.exit, &stdout, &stderr),
            exited_at: timestamp(run.exit.completed_at),
            stdout: stdout.text().into(),
            stderr: stderr.text().into(),
            stdout_base64: base64_if_binary(&stdout.bytes),
            stderr_base64: base64_if_binary(&stderr.bytes),
        };
        let Summary { workspace, backend, isolation, final_state, image, resources, .. } = run;
        let Summary { artifacts, denials, kept, synced, .. } = run;
        Self {
            workspace,
            backend,
            isolation,
            final_state,
            image,
            resources,
            result,
            artifacts,
            denials,
            kept,
            synced,
        }
    }
}
