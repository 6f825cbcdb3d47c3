//! The Model Context Protocol, on stdin and stdout. Only this module knows rmcp.

mod environment;
mod results;
mod tools;
mod transport;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use microagent::frontend::{Object, failure};
use microagent::{Error, ErrorKind, Result};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use self::transport::LineTransport;
use super::call_progress::CallProgress;
use super::operations::{Encoding, Operation, Transport};
use super::request_size::{MAX_REQUEST_LEN, too_large};
use super::service::Service;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// Calls that are still running this long after the client has closed its end are cancelled. A script that
/// writes a few requests and closes still gets the answers to quick ones.
const CLOSE_GRACE: Duration = Duration::from_millis(500);

const INSTRUCTIONS: &str = "These tools run commands in Linux microVMs, apart from the host. For one command, \
    use workspace_run. For more, use workspace_create, workspace_start and workspace_exec, and workspace_delete \
    when you are done. A command that fails is still a result: read its exit_code. A remediation may name \
    a flag such as --size-mib, which is the field size_mib here.";

/// Gemini CLI adds this to every tool's fields, uses it to order its calls, and then sends it with the rest.
const CLIENT_FIELD: &str = "wait_for_previous";

struct Server(Arc<Service>);

pub async fn serve(service: Arc<Service>, interrupt: impl Future<Output = ()>) -> Result<()> {
    let closed = CancellationToken::new();
    let session = async {
        match Server(service.clone()).serve(LineTransport::new(closed.clone())).await {
            Ok(session) => _ = session.waiting().await,
            Err(ServerInitializeError::ConnectionClosed(_)) => {}
            Err(error) => {
                let message = format!("the client did not begin as MCP requires: {error:.500}");
                return Err(Error::new(ErrorKind::Permanent, message, "Start this from an MCP client."));
            }
        }
        Ok(())
    };
    let cancel_after_close = async {
        closed.cancelled().await;
        tokio::time::sleep(CLOSE_GRACE).await;
        service.cancel_all();
        std::future::pending().await
    };
    tokio::select! {
        ended = session => ended,
        () = interrupt => Ok(()),
        never = cancel_after_close => never,
    }
}

impl Server {
    async fn perform(
        &self,
        operation: &'static Operation,
        arguments: Object,
        progress: &CallProgress,
        context: &RequestContext<RoleServer>,
    ) -> Result<Value> {
        if json!(arguments).to_string().len() > MAX_REQUEST_LEN {
            return Err(too_large());
        }

        // The limits are small, since a model pays for every byte that it reads.
        let transport = Transport {
            default_limit: 64 << 10,
            max_limit: 1 << 20,
            encoding: Encoding::Utf8,
            live: None,
            upload: None,
        };
        let mut call =
            pin!(self.0.clone().call(self.0.admit()?, operation, arguments, (transport, progress.clone())));
        let Some(token) = context.meta.get_progress_token() else { return Ok(call.await?) };

        let mut seconds = 0.0;
        loop {
            if let Ok(answer) = tokio::time::timeout(PROGRESS_INTERVAL, &mut call).await {
                return Ok(answer?);
            }
            seconds += PROGRESS_INTERVAL.as_secs_f64();
            let activity = progress.activity().unwrap_or_else(|| format!("{} is running", operation.name));
            let progress = ProgressNotificationParam::new(token.clone(), seconds).with_message(activity);
            let _ = context.peer.notify_progress(progress).await;
        }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("microagent", microagent::VERSION))
            .with_instructions(format!("{INSTRUCTIONS} {}", self.0.host.describe_limits()).trim_end())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::all()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let Some(operation) = tools::operation(&request.name) else {
            let message = format!("there is no tool named \"{:.100}\"", request.name);
            return Err(transport::rpc_error(
                ErrorData::invalid_params,
                Error::new(ErrorKind::NotFound, message, "List the tools."),
            ));
        };

        let mut arguments = request.arguments.unwrap_or_default();
        let progress = self.0.progress();
        arguments.remove(CLIENT_FIELD);
        let correlation_id =
            arguments.get("correlation_id").and_then(Value::as_str).map(|id| format!("{id:.1024}"));

        let answer =
            context.ct.run_until_cancelled(self.perform(operation, arguments, &progress, &context)).await;
        Ok(match answer.ok_or(ErrorData::internal_error("it was cancelled", None))? {
            Ok(result) => {
                CallToolResult::structured(results::envelope(operation, result, progress.notices()))
            }
            Err(error) => {
                let error = environment::explain(error, operation.name, &self.0.host);
                CallToolResult::structured_error(failure(&error, correlation_id.as_deref()))
            }
        }
        .into())
    }
}
