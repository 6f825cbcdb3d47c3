//! Environment variables from flags and files, by Docker's rules: a value is taken as it stands,
//! quotes and all, and a name alone takes the caller's value if it has one.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::error::Cannot;
use crate::{Error, Progress, Result, Spec};

const MAX_FILE_LEN: u64 = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Variable {
    pub name: OsString,
    pub value: Option<OsString>,
}

impl Variable {
    fn parse(text: &OsStr) -> Self {
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().unwrap_or_default();
        Self { name: name.into(), value: parts.next().map(OsString::from).or_else(|| std::env::var_os(name)) }
    }

    #[cfg(feature = "clap")]
    pub fn parser() -> impl clap::builder::TypedValueParser<Value = Self> {
        clap::builder::TypedValueParser::map(clap::builder::OsStringValueParser::new(), |text| {
            Self::parse(&text)
        })
    }

    /// Whether a dotenv reader would take the value otherwise.
    fn looks_like_dotenv(&self) -> bool {
        let value = self.value.as_deref().unwrap_or_default().as_bytes().trim_ascii();
        matches!(value, [b'"', .., b'"'] | [b'\'', .., b'\''])
            || value.windows(2).any(|pair| matches!(pair, [b' ' | b'\t', b'#']))
    }

    /// What is wrong with it. This never quotes the text, which may be a secret.
    fn fault(&self) -> Option<&'static str> {
        let name = self.name.as_bytes();
        if name.is_empty() {
            Some("has no name")
        } else if name.contains(&0) || self.value.as_ref().is_some_and(|value| value.as_bytes().contains(&0))
        {
            Some("holds a NUL character")
        } else if name.iter().any(|byte| byte.is_ascii_whitespace() || *byte == b'=') {
            Some("has a space or an equals sign in its name")
        } else {
            None
        }
    }
}

const REMEDY: &str = "Write each as NAME=VALUE, with no `export` and no space before the equals sign.";

fn read_file(path: &Path, progress: &dyn Progress) -> Result<Vec<Variable>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes));
    read.cannot(format_args!("read --env-file {}", path.display()))?;
    if bytes.len() as u64 > MAX_FILE_LEN {
        return Err(Error::invalid(
            format!("--env-file {} is over 1 MiB", path.display()),
            "Check that it is the right file.",
        ));
    }
    let refused = |(fault, remedy)| Error::invalid(format!("--env-file {}{fault}", path.display()), remedy);
    let variables = parse_file(&bytes).map_err(refused)?;
    if let Some(variable) = variables.iter().find(|variable| variable.looks_like_dotenv()) {
        let (path, name) = (path.display(), &variable.name);
        progress.notice(&format!(
            "--env-file {path}: quotes and ` #` are part of a value, as in Docker; see {name:?}"
        ));
    }
    Ok(variables)
}

fn parse_file(bytes: &[u8]) -> Result<Vec<Variable>, (String, &'static str)> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        return Err((" is not UTF-8 text".into(), "Save it as UTF-8."));
    }
    let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim_start).zip(1..);
    let variable = |(line, number): (&str, usize)| {
        let variable = Variable::parse(if line.contains('=') { line } else { line.trim_end() }.as_ref());
        variable
            .fault()
            .map_or(Ok(variable), |fault| Err((format!(", line {number}: the variable {fault}"), REMEDY)))
    };
    lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).map(variable).collect()
}

impl Spec {
    /// The variables that the caller sets. Later ones win.
    pub(crate) fn variables(&self, progress: &dyn Progress) -> Result<Vec<(OsString, OsString)>> {
        if let Some(fault) = self.env.iter().find_map(Variable::fault) {
            return Err(Error::invalid(format!("a variable given with --env {fault}"), REMEDY));
        }
        let from_files =
            self.env_file.iter().map(|path| read_file(path, progress)).collect::<Result<Vec<_>>>()?;
        let all = from_files.into_iter().flatten().chain(self.env.iter().cloned());
        Ok(all.filter_map(|variable| Some((variable.name, variable.value?))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let clean = "A=1\nB=\"two\" # not a comment\nEMPTY=\nC=x=é\n";
        let expected = [("A", "1"), ("B", "\"two\" # not a comment"), ("EMPTY", ""), ("C", "x=é")]
            .map(|(name, value)| Variable { name: name.into(), value: Some(value.into()) });
        let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let saved = [
            clean.to_owned(),
            clean.trim_end().to_owned(),
            clean.replace('\n', "\r"),
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            format!("# note\n\n{}", clean.replace('\n', "\n \t\n  ")),
        ];
        for bytes in saved.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(parse_file(&bytes).unwrap(), expected);
        }
    }

    #[test]
    fn values_that_dotenv_would_read_otherwise_are_noticed() {
        let noticed = |line: &str| Variable::parse(line.as_ref()).looks_like_dotenv();
        assert!(["A=\"x\"", "A='x' ", "A=x # why"].into_iter().all(noticed));
        assert!(!["A=x#y", "A=\"", "A={\"b\": 1}"].into_iter().any(noticed));
    }

    #[test]
    fn a_bad_line_is_named_but_not_quoted() {
        for text in ["A=1\nexport B=secret", "A=1\r\nB = secret", "\n=secret"] {
            let (fault, _) = parse_file(text.as_bytes()).unwrap_err();
            assert!(fault.starts_with(", line 2") && !fault.contains("secret"), "{fault}");
        }
        assert_eq!(parse_file(b"A=\xe9").unwrap_err().0, " is not UTF-8 text");
    }
}
