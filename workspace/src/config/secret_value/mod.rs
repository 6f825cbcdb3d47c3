//! Reads a secret's value from its source. No error here holds any of that value.

mod dotenv;

use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::network_settings::{SecretSource, StoredSecret};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

const MAX_KIB: u64 = 16;

/// Long enough for a person to unlock a vault.
const HELPER_TIMEOUT: Duration = Duration::from_secs(120);

impl StoredSecret {
    /// Reads the value to deliver to the guest. A file's contents are not trimmed.
    pub fn read(&self) -> Result<Vec<u8>> {
        let value = match &self.source {
            SecretSource::Env(name) => std::env::var_os(name).map(OsStringExt::into_vec).ok_or_else(|| {
                // `env:$KEY` puts the value where the name belongs, and names are seldom in lower case.
                let shown = if name.contains(char::is_lowercase) { "that it names" } else { name };
                let remedy = "Export it, and try again. After env: goes a name, with no $.";
                Error::new(ErrorKind::NotFound, format!("the variable {shown} is not set"), remedy)
            }),
            SecretSource::File(path) => std::fs::File::open(path)
                .and_then(read_limited)
                .cannot(format_args!("read {}", path.display())),
            SecretSource::Dotenv { path, key } => dotenv::value_of(path, key),
            SecretSource::Helper { command, folder } => from_helper(command, folder),
        };

        let checked = value.and_then(|value| match value.len() as u64 {
            0 => Err(Error::invalid("it is empty", "Check its source.")),
            len if len > MAX_KIB << 10 => {
                Err(Error::invalid(format!("it is over {MAX_KIB} KiB"), "Check its source."))
            }
            _ => Ok(value),
        });
        checked.map_err(|error| self.add_context(error))
    }

    /// The value to put in a header, without the BOM, blanks and line ending that an editor adds.
    pub fn read_line(&self) -> Result<String> {
        match encoding_rs::UTF_8.decode(&self.read()?) {
            (text, _, false) if !text.trim().is_empty() && !text.trim().contains(char::is_control) => {
                Ok(text.trim().into())
            }
            _ => Err(self.add_context(Error::invalid(
                "it is not one line of text",
                "Check its source, or use --secret-deliver.",
            ))),
        }
    }

    /// Its value as a guest's requests or its file will have it.
    pub fn read_for_use(&self) -> Result<Vec<u8>> {
        if self.placeholder.is_some() { self.read_line().map(Into::into) } else { self.read() }
    }

    fn add_context(&self, error: Error) -> Error {
        error.about(format_args!("the secret {}", self.name))
    }
}

/// Reads at most one byte more than the limit, so that the caller can tell when a value is too long.
fn read_limited(source: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take((MAX_KIB << 10) + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Runs a helper command and returns its stdout. Its stderr could contain the value, so that is discarded.
fn from_helper(line: &str, folder: &Path) -> Result<Vec<u8>> {
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", line])
        .current_dir(folder)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut helper = command.spawn().cannot(format_args!("run its helper in {}", folder.display()))?;

    let stdout = helper.stdout.take();
    let (sender, receiver) = mpsc::channel();
    let deadline = Instant::now() + HELPER_TIMEOUT;
    let reader =
        std::thread::Builder::new().spawn(move || stdout.map(|stdout| sender.send(read_limited(stdout))));
    let printed = reader.ok().and_then(|_| receiver.recv_timeout(HELPER_TIMEOUT).ok()?.ok());
    let is_complete = printed.as_ref().is_some_and(|printed| printed.len() as u64 <= MAX_KIB << 10);

    // The helper may have closed its stdout and kept running.
    while is_complete && matches!(helper.try_wait(), Ok(None)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    let status = helper.try_wait().ok().flatten();
    helper.kill().and_then(|()| helper.wait()).cannot("end its helper")?;

    let remedy = "Run the helper by hand to see why.";
    match (status, printed) {
        // The caller reports that the value is too long.
        (_, Some(printed)) if !is_complete => Ok(printed),
        (Some(status), Some(printed)) if status.success() => Ok(printed.trim_ascii_end().into()),
        (Some(status), Some(_)) => Err(Error::invalid(format!("its helper failed ({status})"), remedy)),
        _ => Err(Error::invalid(
            format!("its helper gave no answer in {} s", HELPER_TIMEOUT.as_secs()),
            remedy,
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(source: SecretSource) -> StoredSecret {
        StoredSecret { name: "KEY".into(), source, hosts: Vec::new(), placeholder: None }
    }

    fn from_file(bytes: impl AsRef<[u8]>, source: fn(std::path::PathBuf) -> SecretSource) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        secret(source(file.path().into())).read_line()
    }

    fn dotenv(path: std::path::PathBuf) -> SecretSource {
        SecretSource::Dotenv { path, key: "K".into() }
    }

    #[test]
    fn a_file_gives_the_same_value_however_it_was_saved() {
        for (clean, source) in [
            ("s3cret\n", SecretSource::File as fn(_) -> _),
            ("# note\nK=old\n\nexport K='s3cret' # why\n", dotenv),
        ] {
            let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
            let saved = [
                clean.into(),
                clean.trim_end().into(),
                format!("\u{feff}\n{}\n", clean.replace('\n', "\r\n")),
            ];
            for bytes in saved.map(String::into_bytes).into_iter().chain([utf16]) {
                assert_eq!(from_file(bytes, source).unwrap(), "s3cret");
            }
        }
    }

    #[test]
    fn a_dollar_sign_is_text_or_a_variable_only_where_the_file_is_plain_about_it() {
        for (text, expected) in [
            ("K='pa$$word'", "pa$$word"),
            ("K=pa\\$word # $5", "pa$word"),
            ("A_B=one\nK=\"${A_B}-two\"", "one-two"),
            ("OTHER=pa$word\nK=plain", "plain"),
        ] {
            assert_eq!(from_file(text, dotenv).unwrap(), expected);
        }
    }

    #[test]
    fn no_failure_shows_the_value() {
        let helper = |command: &str| {
            secret(SecretSource::Helper { command: command.into(), folder: "/".into() }).read_line()
        };
        for (outcome, cause) in [
            (from_file("s3cret\nmore", SecretSource::File), "not one line"),
            (from_file("", SecretSource::File), "is empty"),
            (from_file("K=s3cret and more", dotenv), "line 1 is not NAME=VALUE"),
            (
                from_file("K=s3cret\nA='two\nlines'\n\n# note\nB s3cret\nC=1", dotenv),
                "line 6 is not NAME=VALUE",
            ),
            (from_file("K=s3cret\r\n\r\nA='open\r\nB=1\r\n", dotenv), "line 3 is not NAME=VALUE"),
            (from_file("A=1\nK=s3cret$rest", dotenv), "line 2 has a $"),
            (from_file("K=\"s3cret'$rest'\"", dotenv), "line 1 has a $"),
            (from_file("OTHER=s3cret", dotenv), "has no K"),
            (helper("echo s3cret; echo s3cret >&2; exit 3"), "exit status: 3"),
            (secret(SecretSource::Env("s3cret".into())).read_line(), "is not set"),
            (helper("yes s3cret"), "over 16 KiB"),
        ] {
            let error = format!("{:?}", outcome.unwrap_err());
            assert!(
                error.contains("the secret KEY: ") && error.contains(cause) && !error.contains("s3cret"),
                "{error}"
            );
        }
    }
}
