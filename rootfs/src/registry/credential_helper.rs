//! Asks a Docker credential helper for a login. The `docker_credential` crate would wait for it with no
//! timeout.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use docker_credential::DockerCredential;
use serde::Deserialize;

/// A helper may be waiting for someone to unlock a keychain.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ANSWER: u64 = 1 << 20;
const FAILED: &str = "is missing or failed";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    username: String,
    secret: String,
}

/// The error never quotes the helper's output, which holds secrets.
pub fn ask(name: &str, server: &str) -> Result<Option<DockerCredential>, String> {
    let program = format!("docker-credential-{name}");
    run(Command::new(&program).arg("get"), server, TIMEOUT).map_err(|fault| format!("{program} {fault}"))
}

fn run(command: &mut Command, server: &str, timeout: Duration) -> Result<Option<DockerCredential>, String> {
    let deadline = Instant::now() + timeout;
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut helper = command.spawn().map_err(|_| FAILED)?;
    if let Some(mut stdin) = helper.stdin.take() {
        // A helper need not read this.
        let _ = stdin.write_all(server.as_bytes());
    }

    let stdout = helper.stdout.take();
    let (sender, receiver) = mpsc::channel();
    let reader = std::thread::Builder::new().spawn(move || {
        let mut output = Vec::new();
        stdout?.take(MAX_ANSWER).read_to_end(&mut output).ok()?;
        sender.send(output).ok()
    });
    let output = reader.ok().and_then(|_| receiver.recv_timeout(timeout).ok());

    // It may have closed its output and gone on running.
    while matches!(helper.try_wait(), Ok(None)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    let status = helper.try_wait().ok().flatten();
    helper.kill().and_then(|()| helper.wait()).map_err(|_| FAILED)?;

    let (status, output) =
        status.zip(output).ok_or_else(|| format!("gave no answer in {} s", timeout.as_secs()))?;
    if !status.success() {
        // These words are how the helper protocol says that it has no entry.
        let is_absent = String::from_utf8_lossy(&output).contains("credentials not found");
        return if is_absent { Ok(None) } else { Err(FAILED.into()) };
    }
    let Answer { username, secret } = serde_json::from_slice(&output).map_err(|_| FAILED)?;
    Ok(Some(match username.as_str() {
        "<token>" => DockerCredential::IdentityToken(secret),
        _ => DockerCredential::UsernamePassword(username, secret),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_script(script: &str, seconds: u64) -> Result<Option<DockerCredential>, String> {
        run(Command::new("sh").args(["-c", script]), "a.example", Duration::from_secs(seconds))
    }

    #[test]
    fn a_helper_that_hangs_is_ended() {
        for script in ["exec sleep 1000", "exec sleep 1000 >&-"] {
            assert_eq!(run_script(script, 1).unwrap_err(), "gave no answer in 1 s");
        }
    }

    #[test]
    fn a_helper_can_give_an_identity_token() {
        let found = run_script(r#"printf '{"Username": "<token>", "Secret": "%s"}' "$(cat)""#, 60);
        assert_eq!(found.unwrap(), Some(DockerCredential::IdentityToken("a.example".into())));
    }
}
