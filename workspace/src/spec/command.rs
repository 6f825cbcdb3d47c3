//! Combines what the image says to run with what the caller says, as Docker does.

use std::ffi::OsString;

use rootfs::RunConfig;

use super::Spec;
use crate::config::Text;
use crate::{Error, Result};

const DEFAULT_SHELL: &str = "/bin/sh";

impl Spec {
    pub(crate) fn shell_or_default(&self) -> &str {
        self.shell.as_deref().unwrap_or(DEFAULT_SHELL)
    }

    /// The ways in which a command has been given, besides the entrypoint.
    pub(crate) fn commands_given(&self, words: &[OsString]) -> Vec<&'static str> {
        let ways = [
            ("--exec", self.exec.is_some()),
            ("--service", self.service.is_some()),
            ("--image-command", self.image_command),
            ("a command", !words.is_empty()),
        ];
        ways.into_iter().filter(|(_, given)| *given).map(|(way, _)| way).collect()
    }

    /// What a start runs, if anything.
    pub(crate) fn workload(&self, image: &RunConfig) -> Result<Option<Vec<Text>>> {
        let has_entrypoint = self.entrypoint.as_ref().is_some_and(|program| !program.is_empty());
        (has_entrypoint || !self.commands_given(&[]).is_empty())
            .then(|| self.argv(image, &[], self.shell_or_default()))
            .transpose()
    }

    /// `shell` is the workspace's, which it may have inherited.
    pub(crate) fn argv(&self, image: &RunConfig, words: &[OsString], shell: &str) -> Result<Vec<Text>> {
        let texts = |words: &[String]| words.iter().map(Text::from).collect::<Vec<_>>();
        let in_shell = |line: &Text| vec![shell.into(), "-c".into(), line.clone()];
        let line = self.exec.as_ref().or(self.service.as_ref());
        let (entrypoint, default) = match (&self.entrypoint, line) {
            (Some(line), _) if self.entrypoint_is_line => {
                let line = Text::of([line.bytes(), br#" "$@""#.into()].concat());
                ([in_shell(&line), vec!["sh".into()]].concat(), Vec::new())
            }
            (Some(program), _) if !program.is_empty() => (vec![program.clone()], Vec::new()),
            (None, None) => (texts(&image.entrypoint), texts(&image.cmd)),
            _ => (Vec::new(), Vec::new()),
        };
        let rest = match line {
            Some(line) => in_shell(line),
            None if words.is_empty() => default,
            None => words.iter().map(Text::from).collect(),
        };
        let none =
            || Error::invalid("there is no command to run", "Give one after the image, or use --exec.");
        Some([entrypoint, rest].concat()).filter(|argv| !argv.is_empty()).ok_or_else(none)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn argv(spec: Spec, words: &[&str]) -> Result<String> {
        let image =
            RunConfig { entrypoint: vec!["entry".into()], cmd: vec!["cmd".into()], ..RunConfig::default() };
        let argv =
            spec.argv(&image, &Vec::from_iter(words.iter().map(OsString::from)), spec.shell_or_default())?;
        Ok(serde_json::from_value::<Vec<String>>(serde_json::json!(argv)).unwrap().join(" "))
    }

    #[test]
    fn the_callers_words_replace_the_images_as_in_docker() {
        let spec = Spec::default;
        assert_eq!(argv(spec(), &[]).unwrap(), "entry cmd");
        assert_eq!(argv(spec(), &["a"]).unwrap(), "entry a");
        assert_eq!(argv(spec().entrypoint("other"), &[]).unwrap(), "other");
        assert_eq!(argv(spec().entrypoint(""), &["a"]).unwrap(), "a");
        assert_eq!(argv(spec().shell_line("a | b"), &[]).unwrap(), "/bin/sh -c a | b");
        assert_eq!(argv(spec().service("a").shell("bash"), &[]).unwrap(), "bash -c a");
        assert!(argv(spec().entrypoint(""), &[]).is_err());
    }
}
