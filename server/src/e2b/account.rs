//! Gives a guest the account that E2B's SDKs expect. It needs no program from the image.

use microagent::{ErrorKind, Result, UserFiles};

pub const DEFAULT_USER: &str = "user";

const MAX_FILE_LEN: u64 = 4 << 20;

/// Commands run in a login shell, and Debian's `/etc/profile` would replace the image's `PATH`. `pip` puts a user's
/// programs in `~/.local/bin`.
const PROFILE: &str = r#"if [ -n "$BASH_VERSION" ]; then
    while IFS= read -r -d '' variable; do
        case $variable in PATH=*) PATH=${variable#PATH=} ;; esac
    done < /proc/$$/environ
    unset variable
fi
PATH=$HOME/.local/bin:$PATH
"#;

pub const SUDOERS: [&str; 2] = ["/etc/sudoers.d/e2b", "user ALL=(ALL:ALL) NOPASSWD: ALL\n"];

/// Makes [`DEFAULT_USER`] if the image lacks it, and lets it use sudo.
pub fn provide(files: UserFiles) -> Result<()> {
    let root = files.user("0");
    root.write("/etc/profile.d/00-e2b.sh", PROFILE.as_bytes())?;
    root.write(SUDOERS[0], SUDOERS[1].as_bytes())?;

    let passwd = read(&root, "/etc/passwd")?;
    if has_default_user(&passwd) {
        return Ok(());
    }
    let group = read(&root, "/etc/group")?;
    let id = free_id(&[&passwd, &group]);
    let home = format!("/home/{DEFAULT_USER}");
    add_line(&root, "/etc/passwd", &passwd, &format!("{DEFAULT_USER}:*:{id}:{id}::{home}:/bin/bash"))?;
    if !has_default_user(&group) {
        add_line(&root, "/etc/group", &group, &format!("{DEFAULT_USER}:*:{id}:"))?;
    }
    root.user(DEFAULT_USER).privileged().make_folder(home).map(drop)
}

fn read(files: &UserFiles, path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    match files.read(path, 0..MAX_FILE_LEN, &mut bytes) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(String::from_utf8_lossy(&bytes).into()),
    }
}

fn has_default_user(file: &str) -> bool {
    file.lines().any(|line| line.split(':').next() == Some(DEFAULT_USER))
}

/// The first ID from 1000 on that no user or group has.
fn free_id(files: &[&str]) -> u32 {
    let ids =
        files.iter().flat_map(|file| file.lines()).filter_map(|line| line.split(':').nth(2)?.parse().ok());
    let taken: std::collections::HashSet<u32> = ids.collect();
    (1000..u32::MAX).find(|id| !taken.contains(id)).unwrap_or(u32::MAX)
}

fn add_line(files: &UserFiles, path: &str, old: &str, line: &str) -> Result<()> {
    let separator = if old.is_empty() || old.ends_with('\n') { "" } else { "\n" };
    files.append(path, format!("{separator}{line}\n").as_bytes()).map(drop)
}
