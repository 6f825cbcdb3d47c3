//! One message on each line. rmcp's own transport passes over a line that is not JSON in silence, which
//! leaves its sender waiting.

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

/// A request that is somewhat too large is still read, so that its refusal can have its ID.
const MAX_LINE_LEN: usize = 4 * MAX_REQUEST_LEN;

pub struct Lines {
    input: BufReader<StdioReader>,
    /// What has been read of the next line. It is kept here, since a read can be given up at any point.
    line: Vec<u8>,
    is_too_long: bool,
    closed: CancellationToken,
    output: Option<(mpsc::Sender<ServerJsonRpcMessage>, JoinHandle<io::Result<()>>)>,
}

/// A protocol error, with ours as its data.
pub fn refusal(class: fn(String, Option<Value>) -> ErrorData, error: Error) -> ErrorData {
    class(error.to_string(), Some(failure(&error, None)))
}

impl Lines {
    /// `closed` is cancelled when the input ends.
    pub fn new(closed: CancellationToken) -> Self {
        let ((input, mut stdout), (sender, mut messages)) = (stdio_pipes(), mpsc::channel(16));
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

    /// Nothing at the end of the input.
    async fn next_line(&mut self) -> Option<Result<Vec<u8>, ErrorData>> {
        loop {
            let room = (MAX_LINE_LEN - self.line.len()) as u64;
            (&mut self.input).take(room).read_until(b'\n', &mut self.line).await.ok()?;
            match std::mem::take(&mut self.line) {
                line if line.len() == MAX_LINE_LEN && !line.ends_with(b"\n") => self.is_too_long = true,
                _ if std::mem::take(&mut self.is_too_long) => {
                    return Some(Err(refusal(ErrorData::invalid_request, too_large())));
                }
                line => return (!line.is_empty()).then_some(Ok(line)),
            }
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

/// Nothing for a blank line, or a notification that cannot be read.
fn parse(line: &[u8]) -> Option<Result<ClientJsonRpcMessage, ServerJsonRpcMessage>> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    if let Err(error) = check_value_count(line) {
        return Some(Err(ServerJsonRpcMessage::error(
            refusal(ErrorData::invalid_params, error),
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
            let error = invalid("it is not a request that MCP has", "Check its method and params.");
            (
                refusal(ErrorData::invalid_request, error),
                serde_json::from_value(message.get("id").cloned().into()).ok(),
            )
        }
        Err(_) => {
            let error = invalid(format!("the line is not JSON: {fault}"), "Send one message on each line.");
            (refusal(ErrorData::parse_error, error), None)
        }
    };
    Some(Err(ServerJsonRpcMessage::error(error, id)))
}

impl Transport<RoleServer> for Lines {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let sender = self.output.as_ref().map(|(sender, _)| sender.clone());
        async move {
            sender
                .ok_or(io::ErrorKind::NotConnected)?
                .send(message)
                .await
                .map_err(|_| io::ErrorKind::BrokenPipe.into())
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        // Room for a refusal is found first, so a client that reads nothing is not read from.
        while let Ok(room) = self.output.as_ref()?.0.clone().reserve_owned().await {
            match self.next_line().await.map(|line| line.map(|line| parse(&line))) {
                Some(Ok(Some(Ok(message)))) => return Some(message),
                Some(Ok(Some(Err(refusal)))) => drop(room.send(refusal)),
                Some(Err(error)) => drop(room.send(ServerJsonRpcMessage::error(error, None))),
                Some(Ok(None)) => {}
                None => break,
            }
        }
        self.closed.cancel();
        None
    }

    async fn close(&mut self) -> io::Result<()> {
        match self.output.take().map(|(_, writer)| writer) {
            Some(writer) => tokio::time::timeout(super::LAST_CALLS, writer).await??,
            None => Ok(()),
        }
    }
}
