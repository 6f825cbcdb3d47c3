//! Turns a template's steps into a Dockerfile. A caller's text never becomes an instruction.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::source::{PREFER_BASH, Startup};
use super::uploads::check_hash;
use crate::e2b::account::{DEFAULT_USER, SUDOERS};
use crate::e2b::envd::clean;
use crate::e2b::error::{ApiError, Result};

/// The build argument that holds a line break, which no Dockerfile's line can.
pub const LINE_BREAK: &str = "E2B_LINE_BREAK";

const MAX_WORD_LEN: usize = 512;
const MAX_PATH_LEN: usize = 4096;

/// Makes the account `$0` if it is missing.
const ADD_ACCOUNT: &str = r#"set -e
grep -q "^$0:" /etc/passwd && exit
id=1000
while grep -qs ":$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
echo "$0:*:$id:$id::/home/$0:/bin/bash" >> /etc/passwd
grep -qs "^$0:" /etc/group || echo "$0:*:$id:" >> /etc/group
mkdir -p "/home/$0"
chown "$id:$id" "/home/$0""#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    /// Whether this step and those after it run again, whatever the cache holds.
    force: Option<bool>,
}

pub struct Dockerfile {
    pub text: String,
    /// The archives that it needs in its context.
    pub hashes: Vec<String>,
}

/// Leaves the last user and folder in `startup`. `build_id` is what makes a forced step new.
pub fn write(image: &str, steps: &[Step], startup: &mut Startup, build_id: &str) -> Result<Dockerfile> {
    let mut lines = vec![format!("FROM {}", word(image)?), "USER root".into()];
    let add_sudoers = format!("mkdir -p /etc/sudoers.d && echo '{}' > {}", SUDOERS[1].trim_end(), SUDOERS[0]);
    lines.extend([
        run(ADD_ACCOUNT, DEFAULT_USER),
        run(&add_sudoers, "sh"),
        format!("USER {}", word(&startup.user)?),
    ]);
    let mut folder = startup.workdir.clone().unwrap_or(format!("/home/{DEFAULT_USER}"));
    lines.push(format!("WORKDIR {}", literal(&folder)?));

    let mut hashes = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        if step.force == Some(true) {
            lines.push(format!("ARG E2B_BUILD_{index}={build_id}"));
        }
        let (user, args) = (startup.user.clone(), Vec::from_iter(step.args.iter().map(String::as_str)));
        match (&*step.kind.to_ascii_uppercase(), &args[..]) {
            ("RUN", [line] | [line, ""]) => lines.push(run(PREFER_BASH, line)),
            ("RUN", [line, other]) => lines.extend([
                format!("USER {}", word(other)?),
                run(PREFER_BASH, line),
                format!("USER {user}"),
            ]),
            ("USER", [name]) => {
                if !name.contains(':') && name.parse::<u32>().is_err() {
                    lines.extend(["USER root".into(), run(ADD_ACCOUNT, name)]);
                }
                lines.push(format!("USER {}", word(name)?));
                startup.user = (*name).into();
            }
            ("WORKDIR", [path]) => {
                folder = clean(&Path::new(&folder).join(path));
                lines.push(format!("WORKDIR {}", literal(&folder)?));
                startup.workdir = Some(folder.clone());
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                if pairs.iter().any(|text| text.contains('\n')) {
                    lines.push(format!("ARG {LINE_BREAK}"));
                }
                for pair in pairs.chunks(2) {
                    lines.push(format!("ENV {}={}", word(pair[0])?, expanded(pair[1])));
                }
            }
            ("COPY", [source, target, rest @ ..]) => {
                let hash = step.files_hash.clone().unwrap_or_default();
                check_hash(&hash)?;
                lines.push(copy(&hash, (source, target), rest, &user)?);
                hashes.push(hash);
            }
            _ => {
                return Err(ApiError::unsupported(
                    format_args!("the step {:.50} with {} arguments", step.kind, args.len()),
                    "",
                ));
            }
        }
    }

    hashes.sort();
    hashes.dedup();
    let stages = hashes.iter().map(|hash| format!("FROM scratch AS files-{hash}\nADD {hash}.tar /\n"));
    Ok(Dockerfile { text: stages.chain(lines.into_iter().map(|line| line + "\n")).collect(), hashes })
}

fn run(script: &str, argument: &str) -> String {
    format!("RUN {}", json!(["/bin/sh", "-c", script, argument]))
}

/// The archive holds only what the pattern matched, so all of it under the pattern's fixed part is copied.
fn copy(hash: &str, (pattern, target): (&str, &str), rest: &[&str], user: &str) -> Result<String> {
    let source = match pattern.find(['*', '?', '[', '{']) {
        Some(wildcard) => pattern[..wildcard].rsplit_once('/').map_or(".", |(folder, _)| folder),
        None => pattern,
    };
    let owner = word(rest.first().copied().filter(|owner| !owner.is_empty()).unwrap_or(user))?;
    let group = if owner.contains(':') { String::new() } else { format!(":{owner}") };
    let mode = rest.get(1).filter(|mode| !mode.is_empty()).map(|mode| word(mode)).transpose()?;
    let mode = mode.map_or(String::new(), |mode| format!(" --chmod={mode}"));
    Ok(format!(
        "COPY --from=files-{hash} --chown={owner}{group}{mode} {}",
        json!([literal(source)?, literal(target)?])
    ))
}

/// A name that needs no quotes.
fn word(text: &str) -> Result<&str> {
    if text.len() <= MAX_WORD_LEN
        && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-:/@".contains(c))
    {
        return Ok(text);
    }
    Err(ApiError::invalid(format_args!("{:?} is not a valid name in a template", format!("{text:.200}"))))
}

/// Quotes a path, with nothing in it expanded.
fn literal(text: &str) -> Result<String> {
    if text.contains(['\n', '\r']) || text.len() > MAX_PATH_LEN {
        return Err(ApiError::invalid("a path in a template has a line break, or is too long"));
    }
    Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('$', "\\$")))
}

/// Quotes a value in which variables are expanded, as E2B does.
fn expanded(text: &str) -> String {
    format!(
        "\"{}\"",
        text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', &format!("${{{LINE_BREAK}}}"))
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::e2b::templates::Source;

    fn dockerfile(steps: serde_json::Value) -> Result<(String, Startup)> {
        let mut startup = Source::default().startup;
        let written =
            write("local/debian", &serde_json::from_value::<Vec<Step>>(steps).unwrap(), &mut startup, "1")?;
        Ok((written.text, startup))
    }

    #[test]
    fn a_callers_text_never_becomes_an_instruction() {
        let hostile = "a\"\nFROM other\n";
        for args in [
            vec![hostile],
            vec!["a", hostile],
            vec![hostile, "a"],
            vec!["a", "a", hostile],
            vec!["a", "a", "a", hostile],
        ] {
            for kind in ["RUN", "ENV", "USER", "WORKDIR", "COPY"] {
                if let Ok((text, _)) = dockerfile(json!([{ "type": kind, "args": args, "filesHash": "0a" }]))
                {
                    assert!(text.lines().all(|line| !line.starts_with("FROM other")), "{text}");
                }
            }
        }
    }

    #[test]
    fn the_last_user_and_folder_are_kept_and_a_pattern_is_cut_at_its_first_wildcard() {
        let steps = json!([
            { "type": "WORKDIR", "args": ["../app"] },
            { "type": "USER", "args": ["root"] },
            { "type": "COPY", "args": ["src/**/*.py", "lib/", "", "0644"], "filesHash": "0a" },
        ]);
        let (text, startup) = dockerfile(steps).unwrap();
        assert_eq!((&*startup.user, startup.workdir.as_deref()), ("root", Some("/home/app")));
        assert!(
            text.ends_with(
                "COPY --from=files-0a --chown=root:root --chmod=0644 [\"\\\"src\\\"\",\"\\\"lib/\\\"\"]\n"
            ),
            "{text}"
        );
    }
}
