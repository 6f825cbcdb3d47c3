//! The Model Context Protocol, on stdin and stdout or over HTTP. Only this module knows rmcp.

mod arguments;
mod continued;
mod environment;
mod results;
mod streamable_http;
mod tools;
mod transport;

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

use self::continued::ContinuedCalls;
pub use self::streamable_http::{Endpoint, PATH};
use self::transport::LineTransport;
use super::call_progress::CallProgress;
use super::operations::{Encoding, IDEMPOTENCY_KEY, Operation, Transport};
use super::request_size::{MAX_REQUEST_LEN, too_large};
use super::service::Service;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// Calls that are still running this long after the client has closed its end are cancelled. A script that
/// writes a few requests and closes still gets the answers to quick ones.
const CLOSE_GRACE: Duration = Duration::from_millis(500);

/// How much longer than `--job-after` a call may take. One that waits for that long still answers for itself.
const ANSWER_GRACE: Duration = Duration::from_secs(5);

const INSTRUCTIONS: &str = "These tools run commands in Linux microVMs, apart from the host. For one command, \
    use workspace_run. For more, use workspace_create and workspace_exec, and workspace_delete \
    when you are done. A command that fails is still a result: read its exit_code. A remediation may name \
    a flag such as --size-mib, which is the field size_mib here, even if it is not listed.";

#[derive(Clone, Copy, clap::Args)]
#[group(id = "mcp")]
#[command(about = None, long_about = None)]
pub struct Options {
    /// The MCP tools to list; any can be called
    #[arg(long, value_name = "WHICH", default_value = "default", ignore_case = true)]
    tools: tools::Listed,

    /// Answer an MCP call after this long, and let its work go on in the background; 0 is never
    #[arg(long, value_name = "SECONDS", default_value = "45")]
    job_after: u32,
}

#[derive(Clone)]
pub struct Server {
    service: Arc<Service>,
    listed: tools::Listed,
    job_after: Option<Duration>,
    /// Whether a client started this process, and so chose its environment.
    is_clients_child: bool,
    continued: Arc<ContinuedCalls>,
}

pub async fn serve(
    service: Arc<Service>,
    options: Options,
    interrupt: impl Future<Output = ()>,
) -> Result<()> {
    let closed = CancellationToken::new();
    let session = async {
        match Server::new(service.clone(), options, true).serve(LineTransport::new(closed.clone())).await {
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
    fn new(service: Arc<Service>, options: Options, is_clients_child: bool) -> Self {
        let job_after = Some(Duration::from_secs(options.job_after.into())).filter(|time| !time.is_zero());
        Self { service, listed: options.tools, job_after, is_clients_child, continued: Arc::default() }
    }

    async fn perform(
        &self,
        operation: &'static Operation,
        mut arguments: Object,
        progress: CallProgress,
    ) -> Result<Value> {
        if json!(arguments).to_string().len() > MAX_REQUEST_LEN {
            return Err(too_large());
        }
        arguments::normalize(operation.name, &mut arguments)?;

        // Clients refuse a result of about 25,000 tokens, and a model pays for every byte that it reads.
        let transport = Transport {
            default_limit: 16 << 10,
            max_limit: 1 << 20,
            encoding: Encoding::Utf8,
            is_for_model: true,
            job_after: self.job_after,
            live: None,
            upload: None,
        };
        Ok(self
            .service
            .clone()
            .call(self.service.admit()?, operation, arguments, (transport, progress))
            .await?)
    }

    async fn answer(
        self,
        operation: &'static Operation,
        arguments: Object,
        progress: CallProgress,
    ) -> CallToolResult {
        let correlation_id =
            arguments.get("correlation_id").and_then(Value::as_str).map(|id| format!("{id:.1024}"));
        match self.perform(operation, arguments, progress.clone()).await {
            Ok(result) => results::success(operation, result, progress.notices()),
            Err(error) => {
                let error = if self.is_clients_child {
                    environment::explain(error, operation.name, &self.service.host)
                } else {
                    error
                };
                CallToolResult::structured_error(failure(&error, correlation_id.as_deref()))
            }
        }
    }

    /// Answers in time for the client, with the call's result or with how to get that later.
    async fn answer_in_time(
        &self,
        operation: Option<&'static Operation>,
        arguments: Object,
        progress: &CallProgress,
    ) -> CallToolResult {
        let limit = self.job_after.unwrap_or(Duration::MAX);
        let Some(operation) = operation else {
            let waited = self.continued.wait(arguments, limit).await;
            return waited.unwrap_or_else(|error| CallToolResult::structured_error(failure(&error, None)));
        };
        let can_be_cancelled = arguments.get(IDEMPOTENCY_KEY).is_none_or(Value::is_null);
        let mut call = Box::pin(self.clone().answer(operation, arguments, progress.clone()));
        let answer = tokio::time::timeout(limit.saturating_add(ANSWER_GRACE), &mut call).await;
        answer.unwrap_or_else(|_| self.continued.add(progress.clone(), can_be_cancelled, call))
    }
}

/// Reports once a second, if the client asked for that. It never returns.
async fn report_progress(
    tool: &str,
    progress: &CallProgress,
    context: &RequestContext<RoleServer>,
) -> CallToolResult {
    let mut seconds = 0.0;
    while let Some(token) = context.meta.get_progress_token() {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        seconds += PROGRESS_INTERVAL.as_secs_f64();
        let activity = progress.activity().unwrap_or_else(|| format!("{tool} is running"));
        let _ = context
            .peer
            .notify_progress(ProgressNotificationParam::new(token, seconds).with_message(activity))
            .await;
    }
    std::future::pending().await
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("microagent", microagent::VERSION))
            .with_instructions(format!("{INSTRUCTIONS} {}", self.service.host.describe_limits()).trim_end())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list(self.listed)))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let operation = tools::operation(&request.name);
        if operation.is_none() && request.name != continued::TOOL {
            let message = format!("there is no tool named \"{:.100}\"", request.name);
            return Err(transport::rpc_error(
                ErrorData::invalid_params,
                Error::new(ErrorKind::NotFound, message, "List the tools."),
            ));
        }

        let progress = self.service.progress();
        tokio::select! {
            answer = self.answer_in_time(operation, request.arguments.unwrap_or_default(), &progress) => Ok(answer.into()),
            never = report_progress(&request.name, &progress, &context) => Ok(never.into()),
            () = context.ct.cancelled() => Err(ErrorData::internal_error("it was cancelled", None)),
        }
    }
}
