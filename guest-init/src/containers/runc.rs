//! Init's program when it is run as `runc`. It adds the guest's authorities to the configuration of one of Docker's
//! containers, as the OCI runtime specification has it, and then becomes the real runc.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::trust::{self, BUNDLES, RUNC_LINK};

/// Where Docker and containerd write bundles. A bundle of the user's own is not changed.
const BUNDLE_FOLDERS: [&str; 5] =
    ["/run/containerd", "/run/docker", "/var/run/containerd", "/var/run/docker", "/var/lib/docker"];

pub fn was_run_as_runc() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("runc"))
}

pub fn run() -> Result<()> {
    let args: Vec<OsString> = env::args_os().skip(1).collect();
    let value_of = |flag: &str| args.windows(2).find(|pair| pair[0] == flag).map(|pair| Path::new(&pair[1]));

    if let Some(bundle) = value_of("--bundle")
        && BUNDLE_FOLDERS.iter().any(|folder| bundle.starts_with(folder))
    {
        edit(&bundle.join("config.json"), add_authorities)?;
    }
    // containerd describes the process of a `docker exec` in a file of its own.
    if let Some(process) = value_of("--process")
        && process.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"runc-process"))
    {
        edit(process, add_variables)?;
    }

    let path = env::var_os("PATH").unwrap_or_default();
    let real = env::split_paths(&path)
        .map(|folder| folder.join("runc"))
        .find(|program| program != Path::new(RUNC_LINK) && program.exists())
        .context("runc is not installed")?;
    Err(Command::new(real).args(args).exec().into())
}

fn edit(path: &Path, change: fn(&mut Value)) -> Result<()> {
    let mut document = serde_json::from_slice(&fs::read(path)?)?;
    change(&mut document);
    Ok(fs::write(path, document.to_string())?)
}

fn add_authorities(configuration: &mut Value) {
    let Some(mounts) = configuration["mounts"].as_array_mut() else { return };
    for (source, destination) in BUNDLES {
        let options = ["bind", "ro"];
        mounts.push(
            json!({ "type": "bind", "source": source, "destination": destination, "options": options }),
        );
    }
    add_variables(&mut configuration["process"]);
}

/// A variable that the container has keeps its value.
fn add_variables(process: &mut Value) {
    let Some(env) = process["env"].as_array_mut() else { return };
    let name_of = |entry: &str| entry.split('=').next().map(str::to_owned);
    for variable in trust::variables() {
        if env.iter().filter_map(Value::as_str).all(|entry| name_of(entry) != name_of(&variable)) {
            env.push(variable.into());
        }
    }
}
