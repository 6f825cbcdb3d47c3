//! Combines what the image says to run with what the caller says, as Docker does.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path};

use protocol::exec::Command;
use rootfs::RunConfig;

use crate::{Error, Exec, Progress, Result, Spec};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The caller's half of a command, checked before any image is fetched.
pub struct Draft<'a> {
    spec: &'a Spec,
    exec: &'a Exec,
    variables: Vec<(OsString, OsString)>,
}

impl Spec {
    pub(crate) fn draft_command<'a>(&'a self, exec: &'a Exec, progress: &dyn Progress) -> Result<Draft<'a>> {
        if self.exec.is_some() && !exec.argv.is_empty() {
            return Err(Error::invalid("both --exec and a command were given", "Give one or the other."));
        }
        let plain =
            |path: &Path| path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
        if let Some(workdir) = self.workdir.as_ref().filter(|workdir| !plain(Path::new(workdir))) {
            let message = format!("--workdir {workdir:?} is not a guest path");
            return Err(Error::invalid(message, "Give an absolute path with no `..` in it."));
        }
        Ok(Draft { spec: self, exec, variables: self.variables(progress)? })
    }
}

impl Draft<'_> {
    pub fn complete(self, image: &RunConfig, hostname: &str) -> Result<Command> {
        let argv = self.argv(image);
        if argv.is_empty() {
            return Err(Error::invalid(
                "there is no command to run",
                "Give one after the image, or use --exec.",
            ));
        }
        let terminal = self.exec.terminal.map(|_| ("TERM", "xterm"));
        let defaults = [("PATH", DEFAULT_PATH), ("HOSTNAME", hostname)].into_iter().chain(terminal);
        let from_image =
            image.env.iter().filter_map(|entry| entry.split_once('=')).filter(|(name, _)| !name.is_empty());
        let inherited = defaults.chain(from_image).map(|(name, value)| (name.into(), value.into()));
        let given = self.variables.into_iter().map(|(name, value)| (name.into_vec(), value.into_vec()));
        let workdir = self.spec.workdir.as_ref().unwrap_or(&image.working_dir);
        Ok(Command {
            argv: argv.into_iter().map(OsString::into_vec).collect(),
            env: inherited.chain(given).collect(),
            user: self.spec.user.as_ref().unwrap_or(&image.user).clone(),
            workdir: format!("/{}", workdir.trim_start_matches('/')),
            stdin: self.exec.stdin,
            terminal: self.exec.terminal.map(Into::into),
            timeout: self.exec.timeout,
        })
    }

    fn argv(&self, image: &RunConfig) -> Vec<OsString> {
        let words = |words: &[String]| words.iter().map(OsString::from).collect::<Vec<_>>();
        let (entrypoint, default) = match (&self.spec.entrypoint, &self.spec.exec) {
            (Some(program), _) if !program.is_empty() => (vec![program.clone()], Vec::new()),
            (None, None) => (words(&image.entrypoint), words(&image.cmd)),
            _ => (Vec::new(), Vec::new()),
        };
        let rest = match &self.spec.exec {
            Some(line) => vec!["/bin/sh".into(), "-c".into(), line.clone()],
            None if self.exec.argv.is_empty() => default,
            None => self.exec.argv.clone(),
        };
        [entrypoint, rest].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn argv(spec: Spec, words: &[&str]) -> Result<String> {
        let image =
            RunConfig { entrypoint: vec!["entry".into()], cmd: vec!["cmd".into()], ..RunConfig::default() };
        let command = spec.draft_command(&Exec::new(words), &rootfs::Silent)?.complete(&image, "host")?;
        Ok(String::from_utf8(command.argv.join(&b' ')).unwrap())
    }

    #[test]
    fn the_callers_words_replace_the_images_as_in_docker() {
        let spec = Spec::default;
        assert_eq!(argv(spec(), &[]).unwrap(), "entry cmd");
        assert_eq!(argv(spec(), &["a"]).unwrap(), "entry a");
        assert_eq!(argv(spec().entrypoint("other"), &[]).unwrap(), "other");
        assert_eq!(argv(spec().entrypoint(""), &["a"]).unwrap(), "a");
        assert_eq!(argv(spec().shell_line("a | b"), &[]).unwrap(), "/bin/sh -c a | b");
        assert!(argv(spec().entrypoint(""), &[]).is_err());
        assert!(argv(spec().shell_line("a"), &["b"]).is_err());
    }
}
