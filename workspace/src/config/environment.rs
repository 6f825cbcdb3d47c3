//! Environment variables from flags and files, by Docker's rules: a value is taken as it stands,
//! quotes and all, and a name alone takes the caller's value if it has one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use base::Progress;
use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::Deserializer;

use super::json_forms::Pairs;
use super::{check_count, overlay};
use crate::{Error, Result};

const MAX_FILES: usize = 16;

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Environment {
    /// Set an environment variable; NAME alone copies its value from your environment
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = Variable::parser())]
    #[serde(deserialize_with = "Variable::deserialize_all")]
    #[schemars(with = "Pairs")]
    pub(crate) env: Vec<Variable>,

    /// Read environment variables from a file, one NAME=VALUE on each line
    #[arg(long, value_name = "FILE")]
    pub(crate) env_file: Vec<PathBuf>,

    /// Variables from a spec file. All the others override these.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) declared: Vec<Variable>,
}

overlay!(Environment { env, env_file, declared });

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Variable {
    pub name: OsString,
    pub value: Option<OsString>,
    /// Whether it was given by name alone, and so takes the caller's value.
    pub inherits: bool,
}

/// The variables that a caller sets.
pub struct Variables {
    /// Later ones win.
    pub values: Vec<(OsString, OsString)>,
    /// Whether any variable was given by name alone, to be copied from the caller's environment.
    pub inherits: bool,
}

impl Variable {
    pub fn parse(text: &OsStr) -> Self {
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        Self::new(parts.next().unwrap_or_default().into(), parts.next().map(Into::into))
    }

    pub fn new(name: OsString, value: Option<OsString>) -> Self {
        Self { inherits: value.is_none(), value: value.or_else(|| std::env::var_os(&name)), name }
    }

    fn deserialize_all<'de, D: Deserializer<'de>>(source: D) -> Result<Vec<Self>, D::Error> {
        Ok(Pairs::deserialize_texts(source)?.iter().map(|text| Self::parse(text.as_ref())).collect())
    }

    pub fn parser() -> impl clap::builder::TypedValueParser<Value = Self> {
        clap::builder::TypedValueParser::map(clap::builder::OsStringValueParser::new(), |text| {
            Self::parse(&text)
        })
    }

    /// Whether the value has quotes or a trailing comment, which a dotenv parser would strip.
    fn looks_like_dotenv(&self) -> bool {
        let value = self.value.as_deref().unwrap_or_default().as_bytes().trim_ascii();
        matches!(value, [b'"', .., b'"'] | [b'\'', .., b'\''])
            || value.windows(2).any(|pair| matches!(pair, [b' ' | b'\t', b'#']))
    }

    /// Why the variable is invalid, if it is. This never quotes the text, which may be a secret.
    pub fn fault(&self) -> Option<&'static str> {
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
    let refused = |fault| Error::invalid(format!("--env-file {}, {fault}", path.display()), REMEDY);
    let variables = parse_file(&super::read_text("--env-file", path, 1024)?).map_err(refused)?;
    if let Some(variable) = variables.iter().find(|variable| variable.looks_like_dotenv()) {
        let (path, name) = (path.display(), &variable.name);
        progress.notice(&format!(
            "--env-file {path}: quotes and ` #` are part of a value, as in Docker; see {name:?}"
        ));
    }
    Ok(variables)
}

fn parse_file(text: &str) -> Result<Vec<Variable>, String> {
    let mut variables = Vec::new();
    for (line, number) in text.lines().map(str::trim_start).zip(1_usize..) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }

        // Trailing whitespace is part of a value, but not of a name alone.
        let line = if line.contains('=') { line } else { line.trim_end() };
        let variable = Variable::parse(line.as_ref());
        if let Some(fault) = variable.fault() {
            return Err(format!("line {number}: the variable {fault}"));
        }
        variables.push(variable);
    }
    Ok(variables)
}

impl Environment {
    pub fn set(&mut self, name: OsString, value: OsString) {
        self.env.push(Variable::new(name, Some(value)));
    }

    /// Returns every variable. Later ones override earlier ones.
    pub fn read(&self, progress: &dyn Progress) -> Result<Vec<Variable>> {
        if let Some(fault) = self.env.iter().find_map(Variable::fault) {
            return Err(Error::invalid(format!("a variable given with --env {fault}"), REMEDY));
        }
        check_count("files of variables", self.env_file.len(), MAX_FILES)?;
        let from_files =
            self.env_file.iter().map(|path| read_file(path, progress)).collect::<Result<Vec<_>>>()?;
        Ok([self.declared.clone(), from_files.concat(), self.env.clone()].concat())
    }

    pub fn resolve(&self, progress: &dyn Progress) -> Result<Variables> {
        let all = self.read(progress)?;
        let inherits = all.iter().any(|variable| variable.inherits);
        Ok(Variables {
            values: all.into_iter().filter_map(|variable| Some((variable.name, variable.value?))).collect(),
            inherits,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<Variable>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_file(file.path(), &base::Silent)
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let clean = "A=1\nB=\"two\" # not a comment\nEMPTY=\nC=x=é\n";
        let expected = [("A", "1"), ("B", "\"two\" # not a comment"), ("EMPTY", ""), ("C", "x=é")]
            .map(|(name, value)| Variable::new(name.into(), Some(value.into())));
        let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let saved = [
            clean.to_owned(),
            clean.trim_end().to_owned(),
            clean.replace('\n', "\r"),
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            format!("# note\n\n{}", clean.replace('\n', "\n \t\n  ")),
        ];
        for bytes in saved.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(read(bytes).unwrap(), expected);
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
            let fault = read(text).unwrap_err().to_string();
            assert!(fault.contains(", line 2") && !fault.contains("secret"), "{fault}");
        }
        assert!(read(b"A=\xe9").unwrap_err().to_string().ends_with(" is not UTF-8 text"));
    }
}
