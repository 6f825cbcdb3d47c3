//! Turns `USER[:GROUP]` into IDs, as container runtimes do. A static program has no NSS, so this
//! reads the image's `passwd` and `group` files itself.

use std::path::Path;

use anyhow::{Context, Result};

use crate::text_file::{self, records};

/// Who a command runs as.
#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

struct Account<'a> {
    name: &'a str,
    uid: u32,
    gid: u32,
    home: &'a str,
    shell: &'a str,
}

struct Group<'a> {
    name: &'a str,
    gid: u32,
    members: &'a str,
}

/// Parses an ID. `u32::MAX` is refused: to the kernel it means "leave unchanged", which would leave the command
/// as root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn accounts(passwd: &str) -> impl Iterator<Item = Account<'_>> {
    records(passwd).filter_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [name, _, uid, gid, ref rest @ ..] => Some(Account {
            name,
            uid: id(uid)?,
            gid: id(gid)?,
            home: rest.get(1).unwrap_or(&""),
            shell: rest.get(2).unwrap_or(&""),
        }),
        _ => None,
    })
}

fn groups(group: &str) -> impl Iterator<Item = Group<'_>> {
    records(group).filter_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [name, _, gid, ref rest @ ..] => {
            Some(Group { name, gid: id(gid)?, members: rest.first().unwrap_or(&"") })
        }
        _ => None,
    })
}

/// What a login as `USER[:GROUP]` needs to know.
pub fn account(spec: &str) -> std::io::Result<protocol::agent::Account> {
    let user = User::look_up(spec).map_err(|error| std::io::Error::other(format!("{error:#}")))?;
    let passwd = text_file::read("/etc/passwd")?;
    let (name, shell) =
        accounts(&passwd).find(|one| one.uid == user.uid).map_or(("", ""), |one| (one.name, one.shell));
    let lets_in = |shell: &&str| {
        Path::new(shell).is_file() && !shell.ends_with("/nologin") && !shell.ends_with("/false")
    };
    Ok(protocol::agent::Account {
        name: name.into(),
        shell: Some(shell).filter(lets_in).map(Into::into),
        home: Some(user.home).filter(|home| Path::new(home).is_dir()),
    })
}

/// The names of the image's users and groups.
pub struct Names {
    passwd: String,
    group: String,
}

impl Names {
    pub fn read() -> std::io::Result<Self> {
        Ok(Self { passwd: text_file::read("/etc/passwd")?, group: text_file::read("/etc/group")? })
    }

    /// The number stands in for a missing name.
    pub fn user(&self, uid: u32) -> String {
        accounts(&self.passwd)
            .find(|one| one.uid == uid)
            .map_or_else(|| uid.to_string(), |one| format!("{:.64}", one.name))
    }

    pub fn group(&self, gid: u32) -> String {
        groups(&self.group)
            .find(|one| one.gid == gid)
            .map_or_else(|| gid.to_string(), |one| format!("{:.64}", one.name))
    }
}

impl User {
    pub fn look_up(spec: &str) -> Result<Self> {
        let read = |path| text_file::read(path).with_context(|| format!("cannot read the image's {path}"));
        Self::resolve(spec, &read("/etc/passwd")?, &read("/etc/group")?)
    }

    /// Makes the folder at `path` for this user to write in, unless the path exists.
    pub fn provide_folder(&self, path: &Path) -> std::io::Result<()> {
        if !path.try_exists()? {
            std::fs::create_dir_all(path)?;
            std::os::unix::fs::chown(path, Some(self.uid), Some(self.gid))?;
        }
        Ok(())
    }

    /// A user or group name must be in `passwd` or `group_file`. A numeric ID need not be.
    fn resolve(spec: &str, passwd: &str, group_file: &str) -> Result<Self> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let number = if user.is_empty() { Some(0) } else { id(user) };
        let account =
            accounts(passwd).find(|account| number.map_or(account.name == user, |uid| account.uid == uid));
        let account = account
            .or(number.map(|uid| Account { name: "", uid, gid: 0, home: "", shell: "" }))
            .with_context(|| format!("the user {user:?} is not in the image's /etc/passwd"))?;

        let mut ids = vec![account.gid];
        if group.is_empty() {
            let is_member = |group: &Group| {
                !account.name.is_empty() && group.members.split(',').any(|m| m == account.name)
            };
            ids.extend(
                groups(group_file).filter(is_member).map(|group| group.gid).filter(|gid| *gid != account.gid),
            );
        } else {
            ids[0] = id(group)
                .or_else(|| groups(group_file).find(|entry| entry.name == group).map(|entry| entry.gid))
                .with_context(|| format!("the group {group:?} is not in the image's /etc/group"))?;
        }
        let home = if account.home.is_empty() { "/" } else { account.home };
        Ok(Self { uid: account.uid, gid: ids[0], groups: ids, home: home.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str =
        "root:x:0:0::/root:/bin/sh\n\n# a comment\nbroken\napp:x:1001:1002:App:/home/app:/bin/sh\n";
    const GROUP: &str = "root:x:0:\napp:x:1002:app\naudio:x:29:other,app\nvideo:x:44:apple\n";

    #[test]
    fn names_and_numbers_resolve_as_in_a_container() {
        for (spec, uid, groups, home) in [
            ("", 0, &[0][..], "/root"),
            ("app", 1001, &[1002, 29], "/home/app"),
            ("1001", 1001, &[1002, 29], "/home/app"),
            ("app:video", 1001, &[44], "/home/app"),
            ("4242", 4242, &[0], "/"),
            ("4242:7", 4242, &[7], "/"),
            (":audio", 0, &[29], "/root"),
        ] {
            let expected = User { uid, gid: groups[0], groups: groups.to_vec(), home: home.into() };
            assert_eq!(User::resolve(spec, PASSWD, GROUP).unwrap(), expected, "{spec}");
            let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
            assert_eq!(User::resolve(spec, &windows(PASSWD), &windows(GROUP)).unwrap(), expected, "{spec}");
        }
    }

    #[test]
    fn unknown_names_and_invalid_ids_are_refused() {
        for spec in ["ghost", "app:ghosts", "4294967295", "0:4294967295", "-1"] {
            assert!(User::resolve(spec, PASSWD, GROUP).is_err(), "{spec}");
        }
    }
}
