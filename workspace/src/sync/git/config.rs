//! The settings that a guest's copy of a repository gets. Credentials can be under any key, so only known keys go in.

use std::io;

use gix_config::file::Metadata;

use super::repository::{Repository, is_repository_setting};

/// Sections, and their keys that say how files are stored and who commits. These are taken from any config file.
const PERSONAL: &[(&str, &str)] = &[
    ("user", "name email"),
    ("author", "name email"),
    ("committer", "name email"),
    ("core", "autocrlf eol"),
];

/// Sections, and their keys that describe the repository. None names a program or a file of the host.
const DESCRIPTIVE: &[(&str, &str)] = &[
    (
        "core",
        "repositoryformatversion filemode symlinks ignorecase logallrefupdates sparsecheckout sparsecheckoutcone \
         abbrev safecrlf whitespace quotepath commentchar",
    ),
    ("extensions", "objectformat compatobjectformat partialclone preciousobjects"),
    ("index", "sparse"),
    ("remote", "url pushurl fetch push tagopt mirror prune promisor partialclonefilter pushdefault"),
    ("branch", "remote pushremote merge rebase"),
    ("submodule", "url active branch ignore recurse"),
    ("status", "showuntrackedfiles"),
    ("diff", "ignoresubmodules"),
    ("pull", "rebase ff"),
    ("push", "default"),
    ("lfs", "url repositoryformatversion"),
];

fn is_listed(table: &[(&str, &str)], section: &[u8], key: &str) -> bool {
    table.iter().any(|(name, keys)| {
        name.as_bytes().eq_ignore_ascii_case(section)
            && keys.split_whitespace().any(|known| known.eq_ignore_ascii_case(key))
    })
}

/// The guest's `.git/config`.
pub fn for_guest(repository: &Repository) -> io::Result<Vec<u8>> {
    let failed = |error: &dyn std::fmt::Display| io::Error::other(format!("its settings: {error}"));
    let mut copy = gix_config::File::new(Metadata::api());
    for section in repository.config.sections() {
        let name = section.header().name();
        let is_kept = |key: &str| {
            is_listed(PERSONAL, name, key)
                || is_repository_setting(section.meta()) && is_listed(DESCRIPTIVE, name, key)
        };
        let kept: Vec<_> = section.body().into_iter().filter(|(key, _)| is_kept(key)).collect();
        if kept.is_empty() {
            continue;
        }

        // A partial clone that was fetched from a URL names a remote after it.
        let subsection = section.header().subsection_name().map(|name| {
            let mut safe = name.to_owned();
            *safe = without_credentials(name);
            safe
        });
        let mut written = copy.new_section(name.to_string(), subsection).map_err(|error| failed(&error))?;
        for (key, value) in kept {
            // A key with no `=` means true.
            let is_implicit = section.value_implicit(&key) == Some(None);
            let value = if is_implicit { b"true".into() } else { without_credentials(&value) };
            written.push(key, Some(value.as_slice().into())).map_err(|error| failed(&error))?;
        }
    }
    let bare = format!("[core]\n\tbare = {}\n", repository.is_bare());
    Ok([copy.to_bstring().to_vec(), bare.into()].concat())
}

/// `text` without the user, password and query of each URL in it. An SSH URL keeps its user.
pub fn without_credentials(text: &[u8]) -> Vec<u8> {
    text.split_inclusive(u8::is_ascii_whitespace).flat_map(word_without_credentials).collect()
}

fn word_without_credentials(word: &[u8]) -> Vec<u8> {
    let Some(scheme_len) = word.windows(3).position(|bytes| bytes == b"://") else { return word.into() };
    let (url, blank) = word.split_at(word.trim_ascii_end().len());
    let (scheme, rest) = url.split_at(scheme_len + 3);

    // The last `@` counts, since a password that was typed unescaped may hold `@`, `/` or `?`.
    let authority = first_part(rest, b'/');
    let port = authority.rsplit(|byte| *byte == b':').next().filter(|port| port.len() < authority.len());
    let has_login = authority.contains(&b'@')
        || port.is_some_and(|port| !port.iter().all(u8::is_ascii_digit) && !port.ends_with(b"]"));
    let (login, location) = match rest.iter().rposition(|byte| *byte == b'@') {
        Some(at) if has_login => (&rest[..at], &rest[at + 1..]),
        _ => (&b""[..], rest),
    };

    let is_ssh = scheme.to_ascii_lowercase().windows(3).any(|bytes| bytes == b"ssh");
    let user =
        if is_ssh && !login.is_empty() { [first_part(login, b':'), b"@"].concat() } else { Vec::new() };
    [scheme, &user, first_part(location, b'?'), blank].concat()
}

fn first_part(bytes: &[u8], separator: u8) -> &[u8] {
    bytes.split(|byte| *byte == separator).next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_loses_whatever_could_be_a_credential() {
        for (text, expected) in [
            ("https://token@example.com/a.git", "https://example.com/a.git"),
            ("HTTP://me:p@ss/w?rd@example.com:8080/a", "HTTP://example.com:8080/a"),
            ("https://me:pa/ss@example.com/a", "https://example.com/a"),
            ("https://example.com/a?private_token=x", "https://example.com/a"),
            ("https://example.com:8443/@group/a", "https://example.com:8443/@group/a"),
            ("https://[::1]/@group/a", "https://[::1]/@group/a"),
            ("ssh://git:secret@example.com:22/a", "ssh://git@example.com:22/a"),
            ("git@example.com:a/b.git", "git@example.com:a/b.git"),
            (
                "A <a@b> 1\tpull https://x:y@example.com/a: merged\n",
                "A <a@b> 1\tpull https://example.com/a: merged\n",
            ),
        ] {
            assert_eq!(String::from_utf8(without_credentials(text.as_bytes())).unwrap(), expected);
        }
    }
}
