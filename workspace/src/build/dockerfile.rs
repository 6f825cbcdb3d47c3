//! Reads a Dockerfile and the ignore file that goes with it. Only BuildKit interprets the instructions.

use std::path::Path;

use rootfs::Pull;

use crate::config::read_text;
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
    /// The name and the text of its `.dockerignore`.
    pub ignore: Option<(String, String)>,
}

impl Dockerfile {
    pub fn read(context: &Context, plan: &BuildPlan) -> Result<Self> {
        let read = |what, path: &Path| {
            check_stays_in_context(path, &plan.context)?;
            context.policy.check_path(path, Access::Read)?;
            read_text(what, &crate::config::regular_file(what, path)?, MAX_KIB)
        };
        let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();

        let ignore_files =
            [plan.dockerfile.with_added_extension("dockerignore"), plan.context.join(".dockerignore")];
        let ignore = match ignore_files.iter().find(|path| path.exists()) {
            Some(path) => Some((name_of(path), read("the ignore file", path)?)),
            None => None,
        };
        let text = with_available_syntax(context, plan.pull, read("the Dockerfile", &plan.dockerfile)?);
        Ok(Self { name: name_of(&plan.dockerfile), text, ignore })
    }

    /// Whether it may have an `ADD`, which can fetch something new each time.
    pub fn may_download(&self) -> bool {
        let mut instructions = self.text.lines().filter_map(|line| line.split_whitespace().next());
        instructions.any(|word| word.trim_end_matches('\\').eq_ignore_ascii_case("add"))
    }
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
    let directive = |line: &str| {
        let (key, value) = line.trim().strip_prefix('#')?.split_once('=')?;
        Some((key.trim().to_ascii_lowercase(), value.trim().to_owned()))
    };
    let directives: Vec<_> = text.lines().map_while(directive).collect();
    let is_standard = |(key, image): &(String, String)| {
        key == "syntax" && image.trim_start_matches("docker.io/").starts_with("docker/dockerfile:")
    };
    let Some(index) = directives.iter().position(is_standard) else { return text };
    let image = &directives[index].1;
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
