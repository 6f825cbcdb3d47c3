//! The patterns of a `.dockerignore`, with the meaning that Docker gives them.
//!
//! Each is anchored at the context. The last that matches a path, or a folder above it, decides.

use regex_automata::meta::Regex;
use regex_automata::{Input, MatchKind, PatternSet};

use crate::{Error, Result};

const MAX_PATTERNS: usize = 10_000;

pub struct Dockerignore {
    patterns: Vec<Pattern>,
    matcher: Regex,
}

struct Pattern {
    text: String,
    /// Whether it started with `!`, and so brings files back.
    is_exception: bool,
}

impl Dockerignore {
    /// `name` is the file's, for errors.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let (mut patterns, mut expressions) = (Vec::new(), Vec::new());
        for (line, number) in text.lines().zip(1..) {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let line = line.trim();
            let text = clean(line.strip_prefix('!').unwrap_or(line).trim());
            let expression = to_regex(&text);
            if line == "!" || regex_syntax::parse(&expression).is_err() {
                let message = format!("{name}:{number}: \"{line:.100}\" is not a valid pattern");
                return Err(Error::invalid(
                    message,
                    "Correct it. A [ that is part of a name needs a backslash.",
                ));
            }
            patterns.push(Pattern { text, is_exception: line.starts_with('!') });
            expressions.push(expression);
            crate::config::check_count("patterns in a .dockerignore", patterns.len(), MAX_PATTERNS)?;
        }

        let matcher =
            Regex::builder().configure(Regex::config().match_kind(MatchKind::All)).build_many(&expressions);
        let matcher =
            matcher.map_err(|error| Error::invalid(format!("{name}: {error}"), "Use fewer patterns."))?;
        Ok(Self { patterns, matcher })
    }

    /// The number of the pattern that decides for `path`, given the one that decided for its folder.
    pub fn decide(&self, path: &str, inherited: Option<usize>) -> Option<usize> {
        let mut matches = PatternSet::new(self.patterns.len());
        self.matcher.which_overlapping_matches(&Input::new(path), &mut matches);
        matches.iter().next_back().map(|last| last.as_usize()).max(inherited)
    }

    pub fn excludes(&self, decision: Option<usize>) -> bool {
        decision.is_some_and(|index| !self.patterns[index].is_exception)
    }

    /// Whether an exception could bring back something inside the excluded folder at `path`.
    pub fn may_include_inside(&self, path: &str, decision: Option<usize>) -> bool {
        let inside = format!("{path}/");
        let later = self.patterns.iter().skip(decision.unwrap_or(0));
        later.filter(|pattern| pattern.is_exception).any(|pattern| {
            let fixed = pattern.text.split(['*', '?', '[', '\\']).next().unwrap_or_default();
            fixed.starts_with(&inside) || fixed.len() < pattern.text.len() && inside.starts_with(fixed)
        })
    }
}

/// Resolves `.` and `..`, and drops the slashes at both ends.
fn clean(pattern: &str) -> String {
    let mut parts = Vec::new();
    for part in pattern.split('/').filter(|part| !matches!(*part, "" | ".")) {
        match (part, parts.last()) {
            ("..", Some(&last)) if last != ".." => _ = parts.pop(),
            ("..", None) if pattern.starts_with('/') => {}
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

fn to_regex(pattern: &str) -> String {
    let literal = |c: char| regex_syntax::escape(&c.to_string());
    let mut regex = String::from("(?s)^");
    let mut rest = pattern;
    // `**.log` matches every path with that ending. Elsewhere `**` stands for whole folders.
    if let Some(ending) = pattern.strip_prefix("**")
        && !ending.starts_with('/')
        && !ending.contains(['*', '?', '[', ']', '\\'])
    {
        regex += ".*";
        rest = ending;
    }

    let (mut chars, mut is_in_class) = (rest.chars().peekable(), false);
    while let Some(c) = chars.next() {
        match c {
            '\\' => regex += &literal(chars.next().unwrap_or(c)),
            '[' | ']' if is_in_class == (c == ']') => {
                is_in_class = !is_in_class;
                regex.push(c);
            }
            '-' | '^' if is_in_class => regex.push(c),
            _ if is_in_class => regex += &literal(c),
            '*' if chars.next_if_eq(&'*').is_some() => {
                chars.next_if_eq(&'/');
                regex += if chars.peek().is_some() { "(?:.*/)?" } else { ".*" };
            }
            '*' => regex += "[^/]*",
            '?' => regex += "[^/]",
            _ => regex += &literal(c),
        }
    }
    regex + "$"
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excludes(text: &str, path: &str) -> bool {
        let ignore = Dockerignore::parse("", text).unwrap();
        let ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
        ignore.excludes(ends.fold(None, |inherited, end| ignore.decide(&path[..end], inherited)))
    }

    #[test]
    fn patterns_mean_what_they_do_in_docker() {
        for (text, excluded, kept) in [
            ("*.log", "a.log", "dir/a.log"),
            ("**/*.log", "dir/sub/a.log", "a.log.txt"),
            ("**.log", "dir/a.log", "log"),
            (" /dir/./sub/ ", "dir/sub/a", "dir/subway"),
            ("dir/**", "dir/a/b", "dir"),
            ("a/**/z", "a/z", "a/yz"),
            ("file?[a-c][^x]", "file1by", "file1bx"),
            ("a\\*(b)", "a*(b)", "aa(b)"),
            ("# a\n #b", "#b", "# a"),
            ("dir\n! dir/keep", "dir/other", "dir/keep/a"),
            ("!a\n*\n!b", "a", "b/c"),
            (".\nx/../y", "y", "x"),
        ] {
            assert!(excludes(text, excluded) && !excludes(text, kept), "{text}");
        }
        assert!(!excludes("", "a"));
    }

    #[test]
    fn an_excluded_folder_is_entered_only_for_an_exception() {
        let ignore = Dockerignore::parse("", "*\n!src/a\n!lib/*/keep").unwrap();
        let entered = ["src", "sr", "src/b", "lib", "lib/x", "other"]
            .map(|path| ignore.may_include_inside(path, Some(0)));
        assert_eq!(entered, [true, false, false, true, true, false]);
    }

    #[test]
    fn a_bad_pattern_names_its_line() {
        for text in ["a\n\n[b", "a\n\n!"] {
            let error = Dockerignore::parse(".dockerignore", text).err().unwrap();
            assert!(error.to_string().starts_with(".dockerignore:3: "), "{error}");
        }
    }
}
