//! Reads a Dockerfile and the ignore file that goes with it. Only BuildKit interprets the instructions.

use std::path::Path;

use rootfs::Pull;

use super::dockerignore::Dockerignore;
use super::withheld::Withheld;
use crate::config::{read_text, regular_file};
use crate::error::Cannot;
use crate::launch::Context;
use crate::policy::Access;
use crate::spec::BuildPlan;
use crate::{Error, ErrorKind, Result};

const MAX_KIB: u64 = 1024;

pub struct Dockerfile {
    /// Its file name, which errors show.
    pub name: String,
    pub text: String,
    /// The text of its `.dockerignore`, which is empty if it has none.
    pub ignore_text: String,
    pub ignore: Dockerignore,
}

impl Dockerfile {
    pub fn read(context: &Context, plan: &BuildPlan, withheld: &Withheld) -> Result<Self> {
        let read = |what, path: &Path| {
            check_stays_in_context(path, &plan.context)?;
            context.policy.check_path(path, Access::Read)?;
            if path.metadata().is_ok_and(|file| withheld.contains(&file)) {
                let message = format!("{what} {} is a secret's file", path.display());
                return Err(Error::new(ErrorKind::PolicyDenied, message, "Check where it links to."));
            }
            read_text(what, &regular_file(what, path)?, MAX_KIB)
        };
        let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();

        let ignore_files =
            [plan.dockerfile.with_added_extension("dockerignore"), plan.context.join(".dockerignore")];
        let (ignore_name, ignore_text) = match ignore_files.iter().find(|path| path.exists()) {
            Some(path) => (name_of(path), read("the ignore file", path)?),
            None => Default::default(),
        };
        let ignore = Dockerignore::parse(&ignore_name, &ignore_text)?;
        let text = with_available_syntax(context, plan.pull, read("the Dockerfile", &plan.dockerfile)?);
        Ok(Self { name: name_of(&plan.dockerfile), text, ignore_text, ignore })
    }

    /// Whether it may fetch something new each time: with an `ADD`, or because a stranger's program interprets it.
    pub fn may_download(&self) -> bool {
        let has_trigger_or_add = |line: &str| {
            let first_word = line.split([' ', '\t', '\\', '`']).next().unwrap_or_default();
            ["add", "onbuild"].iter().any(|name| first_word.eq_ignore_ascii_case(name))
        };
        let has_other_syntax =
            directives(&self.text).any(|(key, image)| key == "syntax" && !is_dockers_syntax(image));
        has_other_syntax || self.text.lines().map(str::trim).any(has_trigger_or_add)
    }
}

/// The `# KEY=VALUE` lines at the top, with each key in lower case.
fn directives(text: &str) -> impl Iterator<Item = (String, &str)> {
    text.lines().map_while(|line| {
        let (key, value) = line.trim().strip_prefix('#')?.split_once('=')?;
        Some((key.trim().to_ascii_lowercase(), value.trim()))
    })
}

fn is_dockers_syntax(image: &str) -> bool {
    image.trim_start_matches("docker.io/").starts_with("docker/dockerfile:")
}

/// A context may be a stranger's, so its links must not make us read the host's other files.
fn check_stays_in_context(path: &Path, context: &Path) -> Result<()> {
    let is_in_context = |folder: &Path| folder.canonicalize().is_ok_and(|real| real.starts_with(context));
    let is_link_in_context = |step: &Path| step.is_symlink() && step.parent().is_some_and(is_in_context);
    let real = path.canonicalize().cannot(format_args!("open {}", path.display()))?;
    if path.ancestors().any(is_link_in_context) && !real.starts_with(context) {
        let message = format!("{} is a link that leads out of the context", path.display());
        return Err(Error::new(
            ErrorKind::PolicyDenied,
            message,
            "Copy the file in, or give its own path with --file.",
        ));
    }
    Ok(())
}

/// Most Dockerfiles start with `# syntax=docker/dockerfile:1`. If that image cannot be had, BuildKit's own
/// version of it does the build.
fn with_available_syntax(context: &Context, pull: Pull, text: String) -> String {
    let directives: Vec<_> = directives(&text).collect();
    let found = directives.iter().position(|(key, image)| key == "syntax" && is_dockers_syntax(image));
    let Some(index) = found else { return text };
    let image = directives[index].1;
    let Err(error) = image.parse().and_then(|reference| context.store().get(&reference, pull)) else {
        return text;
    };

    context.progress.notice(&format!(
        "using the builder's own Dockerfile syntax, since {image} is not available: {error}"
    ));
    // A comment ends the directives, so it goes after them. Every instruction keeps its line number.
    let mut lines: Vec<_> = text.lines().collect();
    lines.remove(index);
    lines.insert(directives.len() - 1, "#");
    lines.join("\n") + "\n"
}
