//! Sends every image name in a build to the host's [`registry`](super::registry), with the name kept in the path.
//!
//! `example.com:5000/app:v1` becomes `0.microagent.internal:5000/example.com/p5000/app:tv1`, and a name with a digest
//! gets the tag `d` and that digest.

use serde_json::{Value, json};

/// BuildKit applies its rules again to their own result, and its patterns cannot exclude a name. They can exclude
/// hosts that start with `0.`, which no registry does.
pub const HOST: &str = "0.microagent.internal";
pub const PORT: u16 = 5000;

/// A BuildKit source policy.
pub fn source_policy() -> Value {
    let name = r"^docker-image://((?:[^0/:]|0[^./:])[^/:]*)(?::([0-9]+))?/([^:@]+)";
    let rule = |version: &str, prefix: char| {
        json!({
            "action": "CONVERT",
            "selector": { "identifier": format!("{name}{version}$"), "match_type": "REGEX" },
            "updates": { "identifier": format!("docker-image://{HOST}:{PORT}/${{1}}/p${{2}}/${{3}}:{prefix}${{4}}") },
        })
    };
    json!({ "rules": [rule("(?::[^@]+)?@sha256:([0-9a-f]+)", 'd'), rule(":([^@]+)", 't')] })
}

/// The name that the Dockerfile gave, from the repository and the tag that BuildKit asks for.
pub fn original(repository: &str, tag: &str) -> Option<String> {
    let (host, rest) = repository.split_once('/')?;
    let (port, path) = rest.strip_prefix('p')?.split_once('/')?;
    let version = match tag.split_at_checked(1)? {
        ("t", tag) => format!(":{tag}"),
        ("d", hex) => format!("@sha256:{hex}"),
        _ => return None,
    };
    Some(match (host, port) {
        // BuildKit takes `local` for a user of Docker Hub.
        ("docker.io", "") if path.starts_with("local/") => format!("{path}{version}"),
        (_, "") => format!("{host}/{path}{version}"),
        _ => format!("{host}:{port}/{path}{version}"),
    })
}

/// A line of BuildKit's output, with each name as the Dockerfile gave it.
pub fn restore_in(line: &str) -> String {
    let restore = |word: &str| {
        let (before, rest) = word.split_once(&format!("{HOST}:{PORT}/"))?;
        let (repository, version) = rest.split_once(':')?;
        let tag = version.split(['@', ':', '"']).next()?;
        let after = if version.ends_with(':') { ":" } else { "" };
        Some(format!("{before}{}{after}", original(repository, tag)?))
    };
    Vec::from_iter(line.split(' ').map(|word| restore(word).unwrap_or(word.into()))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_recovered_from_its_path() {
        for (asked, expected) in [
            ("docker.io/p/library/python:t3", "docker.io/library/python:3"),
            ("docker.io/p/local/debian:tlatest@sha256:ab", "local/debian:latest"),
            ("localhost/p5000/a/b:dab12", "localhost:5000/a/b@sha256:ab12"),
        ] {
            assert_eq!(restore_in(&format!("#1 FROM {HOST}:{PORT}/{asked}")), format!("#1 FROM {expected}"));
        }
        assert_eq!(original("docker.io/library/python", "t3"), None);
    }
}
