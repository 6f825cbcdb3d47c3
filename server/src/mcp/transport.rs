//! The stdio transport, with one JSON message on each line. rmcp's own transport silently skips a line that is
//! not JSON, which leaves the client waiting.

use std::io;

use microagent::Error;
use microagent::frontend::failure;
use rmcp::model::{ClientJsonRpcMessage, RequestId, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::transport::io::{StdioReader, stdio_pipes};
use rmcp::{ErrorData, RoleServer};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::invalid;
use crate::request_size::{MAX_REQUEST_LEN, check_value_count, too_large};

/// A request that is somewhat too large is still read, so that the error response can have its ID.
const MAX_LINE_LEN: usize = 4 * MAX_REQUEST_LEN;

pub struct LineTransport {
    input: BufReader<StdioReader>,
    /// What has been read of the next line. It is kept here, since a read can be cancelled at any point.
    line: Vec<u8>,
    is_too_long: bool,
    closed: CancellationToken,
    output: Option<(mpsc::Sender<ServerJsonRpcMessage>, JoinHandle<io::Result<()>>)>,
}

/// A JSON-RPC error of the given `class`, with our error document as its data.
pub fn rpc_error(class: fn(String, Option<Value>) -> ErrorData, error: Error) -> ErrorData {
    class(error.to_string(), Some(failure(&error, None)))
}

impl LineTransport {
    /// `closed` is cancelled when the input ends.
    pub fn new(closed: CancellationToken) -> Self {
        let (input, mut stdout) = stdio_pipes();
        let (sender, mut messages) = mpsc::channel(16);
        let writer = tokio::spawn(async move {
            while let Some(message) = messages.recv().await {
                let mut line = serde_json::to_vec(&message)?;
                line.push(b'\n');
                stdout.write_all(&line).await?;
                stdout.flush().await?;
            }
            Ok(())
        });
        Self {
            input: BufReader::new(input),
            line: Vec::new(),
            is_too_long: false,
            closed,
            output: Some((sender, writer)),
        }
    }

    /// Returns `None` at the end of the input.
    async fn next_line(&mut self) -> Option<Result<Vec<u8>, ErrorData>> {
        loop {
            let remaining = (MAX_LINE_LEN - self.line.len()) as u64;
            (&mut self.input).take(remaining).read_until(b'\n', &mut self.line).await.ok()?;

            let line = std::mem::take(&mut self.line);
            if line.len() == MAX_LINE_LEN && !line.ends_with(b"\n") {
                // Discard the rest of the line before reporting it.
                self.is_too_long = true;
                continue;
            }
            if std::mem::take(&mut self.is_too_long) {
                return Some(Err(rpc_error(ErrorData::invalid_request, too_large())));
            }
            return if line.is_empty() { None } else { Some(Ok(line)) };
        }
    }
}

/// A message's ID, found without building the rest of the message.
fn request_id(line: &[u8]) -> Option<RequestId> {
    #[derive(serde::Deserialize)]
    struct Head<'a> {
        #[serde(borrow)]
        id: &'a RawValue,
    }

    let id = serde_json::from_slice::<Head>(line).ok()?.id.get();
    check_value_count(id.as_bytes()).ok()?;
    serde_json::from_str(id).ok()
}

/// Returns the message, or the error response to send. A blank line or an invalid notification gives `None`.
fn parse(line: &[u8]) -> Option<Result<ClientJsonRpcMessage, ServerJsonRpcMessage>> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    if let Err(error) = check_value_count(line) {
        return Some(Err(ServerJsonRpcMessage::error(
            rpc_error(ErrorData::invalid_params, error),
            request_id(line),
        )));
    }

    let fault = match serde_json::from_slice(line) {
        Err(_) if line.is_empty() => return None,
        Err(fault) => fault,
        Ok(message) => return Some(Ok(message)),
    };

    let (error, id) = match serde_json::from_slice::<Value>(line) {
        Ok(message) if message.get("method").is_some() && message.get("id").is_none() => return None,
        Ok(message) => {
            let error = invalid("it is not a valid MCP request", "Check its method and params.");
            let id = serde_json::from_value(message.get("id").cloned().into()).ok();
            (rpc_error(ErrorData::invalid_request, error), id)
        }
        Err(_) => {
            let error = invalid(format!("the line is not JSON: {fault}"), "Send one message on each line.");
            (rpc_error(ErrorData::parse_error, error), None)
        }
    };
    Some(Err(ServerJsonRpcMessage::error(error, id)))
}

impl Transport<RoleServer> for LineTransport {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let sender = self.output.as_ref().map(|(sender, _)| sender.clone());
        async move {
            let sender = sender.ok_or(io::ErrorKind::NotConnected)?;
            sender.send(message).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        // Reserve space for an error response first, so a client that reads nothing is not read from.
        while let Ok(permit) = self.output.as_ref()?.0.clone().reserve_owned().await {
            let response = match self.next_line().await {
                Some(Ok(line)) => match parse(&line) {
                    Some(Ok(message)) => return Some(message),
                    Some(Err(response)) => response,
                    None => continue,
                },
                Some(Err(error)) => ServerJsonRpcMessage::error(error, None),
                None => break,
            };
            permit.send(response);
        }
        self.closed.cancel();
        None
    }

    async fn close(&mut self) -> io::Result<()> {
        match self.output.take().map(|(_, writer)| writer) {
            Some(writer) => tokio::time::timeout(super::CLOSE_GRACE, writer).await??,
            None => Ok(()),
        }
    }
}
