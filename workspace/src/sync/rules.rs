//! Which paths are not copied or synced: the excluded, and the ignored unless they are included.

use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::git::Repository;
use super::host_tree::HostTree;
use crate::config::StoredVolume;
use crate::{Error, Result};

const MAX_IGNORE_FILE: u64 = 1 << 20;

/// A matcher cannot be built from about ten times this many lines.
const LINES_IN_A_MATCHER: usize = 1000;

/// A name that only a pattern for every name matches.
const ANY_NAME: &str = "\u{1}any\u{1}";

/// A Mac's disk usually ignores case, so there another spelling must not slip past a pattern.
fn builder_for(folder: &Path) -> GitignoreBuilder {
    let mut builder = GitignoreBuilder::new(folder);
    let _ = builder.case_insensitive(cfg!(target_os = "macos"));
    builder
}

/// A pattern as a line of a `.gitignore`. A shell completes a path with `./`, with which git would match nothing.
fn as_line(pattern: &str) -> String {
    let pattern = pattern.trim();
    let negation_len = usize::from(pattern.starts_with('!'));
    let (negation, pattern) = pattern.split_at(negation_len);
    let pattern = pattern.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(pattern);
    format!("{negation}{pattern}")
}

/// To git, braces are ordinary characters. The matcher would take them for alternatives.
fn with_plain_braces(line: &str) -> String {
    let mut plain = String::new();
    let mut is_escaped = false;
    let mut is_in_class = false;
    for character in line.chars() {
        match character {
            '[' | ']' if !is_escaped => is_in_class = character == '[',
            '{' | '}' if !is_escaped && !is_in_class => plain.push('\\'),
            _ => {}
        }
        is_escaped = character == '\\' && !is_escaped;
        plain.push(character);
    }
    plain
}

fn matcher(flag: &str, top: &Path, lines: impl IntoIterator<Item = String>) -> Result<Gitignore> {
    let bad = |error| Error::invalid(format!("{flag}: {error}"), "Write it as a line of a .gitignore.");
    let mut builder = builder_for(top);
    for line in lines {
        builder.allow_unclosed_class(false).add_line(None, &line).map_err(bad)?;
    }
    builder.build().map_err(bad)
}

/// A volume's `--exclude` and `--include` patterns.
pub struct Patterns {
    excluded: Gitignore,
    /// Only a pattern that names `.git` applies inside it. `--exclude logs` must not damage a repository.
    excluded_in_git: Gitignore,
    included: Gitignore,
    /// The folders that an included path is in.
    included_parents: Gitignore,
}

impl Patterns {
    pub fn of(volume: &StoredVolume) -> Result<Self> {
        let top = volume.top();
        let excluded = volume.exclude.iter().map(|pattern| as_line(pattern));
        let included: Vec<_> = volume.include.iter().map(|pattern| as_line(pattern)).collect();
        let included_parents = included.iter().filter(|line| !line.starts_with('!')).flat_map(|line| {
            let line = line.trim_matches('/');
            line.match_indices('/').map(move |(slash, _)| format!("/{}", &line[..slash]))
        });
        Ok(Self {
            excluded_in_git: matcher(
                "--exclude",
                top,
                excluded.clone().filter(|line| line.contains(".git/")),
            )?,
            excluded: matcher("--exclude", top, excluded)?,
            included_parents: matcher("--include", top, included_parents)?,
            included: matcher("--include", top, included)?,
        })
    }

    pub fn excludes(&self, path: &Path, is_folder: bool) -> bool {
        self.excluded.matched(path, is_folder).is_ignore()
    }

    /// Whether `path`, which is inside a git directory of the volume, is excluded.
    pub fn excludes_in_git(&self, path: &Path, is_folder: bool) -> bool {
        !self.excluded_in_git.is_empty()
            && self.excluded_in_git.matched_path_or_any_parents(path, is_folder).is_ignore()
    }

    /// `Some(true)` if a pattern includes `path`, `Some(false)` if a `!` pattern takes it out again, or else `None`.
    pub fn includes(&self, path: &Path, is_folder: bool) -> Option<bool> {
        let verdict = self.included.matched(path, is_folder);
        (!verdict.is_none()).then(|| verdict.is_ignore())
    }

    pub fn may_include_inside(&self, folder: &Path) -> bool {
        self.included_parents.matched(folder, true).is_ignore()
    }
}

/// Whether a file of this name usually holds secrets, or is an editor's copy of one that does.
pub fn is_dotenv(name: &[u8]) -> bool {
    let name = name.to_ascii_lowercase();
    matches!(&name[..], b".env" | b".env~" | b"#.env#")
        || name.starts_with(b"#.env.")
        || name.starts_with(b".env.")
}

/// The lists of patterns that apply in one folder, the nearest first.
#[derive(Clone, Default)]
pub struct Ignores(Option<Rc<(Gitignore, Ignores)>>);

impl Ignores {
    /// The patterns that apply in a folder that was named as a source, with its own `.gitignore`. Rules that ignore
    /// all of the folder are left out, unless the repository tracks files there in spite of them.
    pub fn of_source(top: &Path, repository: Option<&Repository>) -> Self {
        let Some(repository) = repository else { return Self::default().inside_unless_all(top) };
        let mut ignores = Self::of_repository(repository);
        if repository.root == top {
            return ignores.inside(top);
        }

        let folders: Vec<_> =
            top.ancestors().take_while(|folder| folder.starts_with(&repository.root)).collect();
        for pair in folders.windows(2).rev() {
            ignores = ignores.inside(pair[1]);
            if ignores.matches(pair[0], true) {
                return Self::default().inside_unless_all(top);
            }
        }
        let ignores = ignores.inside(top);
        let has_content = || repository.index().is_ok_and(|index| index.tracks_content_in(top));
        if ignores.matches_all_in(top) && !has_content() {
            Self::default().inside_unless_all(top)
        } else {
            ignores
        }
    }

    /// The user's patterns and the repository's, before any `.gitignore`.
    pub fn of_repository(repository: &Repository) -> Self {
        let users = repository.excludes_file().map(|(path, _)| path);
        let files = users.into_iter().chain([repository.common_dir.join("info/exclude")]);
        let texts = files.filter_map(|path| read_patterns(&path.canonicalize().ok()?));
        texts.fold(Self::default(), |ignores, text| ignores.with_text(&repository.root, &text))
    }

    /// Adds the `.gitignore` in `folder`, which takes precedence over these patterns.
    pub fn inside(&self, folder: &Path) -> Self {
        read_patterns(&folder.join(".gitignore")).map_or(self.clone(), |text| self.with_text(folder, &text))
    }

    /// Adds the `.gitignore` in `folder`, unless it would ignore everything there.
    fn inside_unless_all(self, folder: &Path) -> Self {
        let ignores = self.inside(folder);
        if ignores.matches_all_in(folder) { self } else { ignores }
    }

    /// Adds the lines of `text`, which are patterns for `folder` and take precedence over these patterns.
    pub fn with_text(&self, folder: &Path, text: &str) -> Self {
        let lines: Vec<_> = text.lines().collect();
        lines
            .chunks(LINES_IN_A_MATCHER)
            .fold(self.clone(), |ignores, lines| ignores.with_lines(folder, lines))
    }

    fn with_lines(self, folder: &Path, lines: &[&str]) -> Self {
        let mut builder = builder_for(folder);
        for line in lines {
            let _ = builder.add_line(None, &with_plain_braces(line));
        }
        match builder.build() {
            Ok(rules) => Self(Some(Rc::new((rules, self)))),
            Err(_) => self,
        }
    }

    pub fn matches(&self, path: &Path, is_folder: bool) -> bool {
        let chain = std::iter::successors(self.0.as_ref(), |link| link.1.0.as_ref());
        let verdict = chain.map(|link| link.0.matched(path, is_folder)).find(|verdict| !verdict.is_none());
        verdict.is_some_and(|verdict| verdict.is_ignore())
    }

    pub fn matches_all_in(&self, folder: &Path) -> bool {
        self.matches(&folder.join(ANY_NAME), false)
    }
}

/// Reads a file of patterns. As in git, a file that is a symlink does not count.
pub fn read_patterns(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    HostTree::open_file(path).ok()?.take(MAX_IGNORE_FILE).read_to_end(&mut bytes).ok()?;
    Some(encoding_rs::UTF_8.decode(&bytes).0.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_are_plain_and_a_long_file_counts_to_its_end() {
        let filler: String = (0..12_000).map(|number| format!("*/generated-{number}-*.[ch]\n")).collect();
        let ignores = Ignores::default()
            .with_text("/p".as_ref(), &format!("*.pem\n{filler}{{{{name}}}}\n*.{{js,map}}\n!a.pem"));
        let matches = |name: &str| ignores.matches(&Path::new("/p").join(name), false);
        assert_eq!(["b.pem", "{{name}}", "a.js", "a.pem"].map(matches), [true, true, false, false]);
    }

    #[test]
    fn the_nearest_ignore_file_wins_and_rules_that_ignore_all_of_the_source_have_no_say() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        for name in [".git", "app", "build", "dist", "venv"] {
            std::fs::create_dir(root.join(name)).unwrap();
        }
        std::fs::write(root.join(".gitignore"), "\u{feff}*.log\r\n\r\nbuild/\r\ndist/*\r\n").unwrap();
        std::fs::write(root.join("app/.gitignore"), "!kept.log").unwrap();
        std::fs::write(root.join("venv/.gitignore"), "*").unwrap();
        for (top, name, expected) in [
            ("app", "a.log", true),
            ("app", "kept.log", false),
            ("build", "a.log", false),
            ("dist", "a.js", false),
            ("venv", "bin", false),
        ] {
            let top = root.join(top);
            let ignores = Ignores::of_source(&top, Repository::holding(&top).as_ref());
            assert_eq!(ignores.matches(&top.join(name), false), expected, "{top:?} {name}");
        }
    }
}
