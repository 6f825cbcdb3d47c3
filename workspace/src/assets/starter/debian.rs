//! The starter images that are bootstrapped from Debian's packages.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use base::{Amount, Digest, Progress, ScratchFolder};
use rootfs::{Image, RunConfig};

use crate::Result;
use crate::assets::cache::cache_dir;
use crate::assets::packages::{Packages, Tool, run_step};
use crate::error::Cannot;

/// What to bootstrap.
pub struct Recipe {
    /// The image's name after `local/`.
    name: &'static str,
    suite: String,
    options: Vec<&'static str>,
    env: &'static [&'static str],
}

pub fn general() -> Recipe {
    Recipe {
        name: "debian",
        suite: host_suite(),
        options: vec![
            "--variant=apt",
            "--include=python3,python3-venv,python3-pip,python-is-python3,git,ca-certificates",
            "--include=curl,wget,procps,iproute2,less,nano,vim-tiny",
            "--include=patch,unzip,xz-utils,file,jq,netbase,sudo",
            "--format=tar",
        ],
        // Debian's pip otherwise installs only into a virtual environment, to protect a system that here is disposable.
        env: &["LANG=C.UTF-8", "PIP_BREAK_SYSTEM_PACKAGES=1", "PIP_ROOT_USER_ACTION=ignore"],
    }
}

/// The general image, with what a notebook's cells expect.
pub fn code_interpreter() -> Recipe {
    let mut recipe = general();
    recipe
        .options
        .push("--include=python3-ipython,python3-matplotlib,python3-numpy,python3-pandas,python3-requests");
    Recipe { name: "code-interpreter", ..recipe }
}

/// Debian 13 is the first with buildx, and with `docker compose`.
pub fn docker() -> Recipe {
    Recipe {
        name: "docker",
        suite: "trixie".into(),
        options: vec![
            "--variant=apt",
            "--include=docker.io,docker-cli,docker-buildx,docker-compose,iptables",
            "--include=ca-certificates,git,curl,procps,iproute2,xz-utils,netbase",
            "--format=tar",
        ],
        env: &["LANG=C.UTF-8"],
    }
}

const TOOLS: [Tool; 3] = [
    Tool { sign: "mmdebstrap", package: "mmdebstrap" },
    Tool { sign: "/usr/share/keyrings/debian-archive-keyring.gpg", package: "debian-archive-keyring" },
    // Lets mmdebstrap work without root.
    Tool { sign: "newuidmap", package: "uidmap" },
];

/// The image's one layer, from the cache if it was made before.
pub fn make(
    recipe: &Recipe,
    packages: &Packages<'_>,
    progress: &dyn Progress,
) -> Result<(PathBuf, RunConfig)> {
    let Recipe { suite, options, env, .. } = recipe;
    let image = format!("local/{}", recipe.name);
    let cache = cache_dir()?;
    let name = format!("{}-{suite}-{}.tar", recipe.name, Digest::of(options.concat()).short());
    let layer = cache.join(&name);
    let scratch =
        ScratchFolder::acquire(&cache.join("builds").join(&name)).cannot("make a scratch folder")?;

    if !layer.exists() {
        packages.provide(&TOOLS, &image)?;
        progress.notice(&format!("making {image} from Debian {suite}; this takes a minute or two, once"));
        let partial = scratch.path().join(name);
        // mmdebstrap copies these two files from the host, and the guest should know nothing about the host.
        let remove_host_files = r#"--customize-hook=rm -f "$1/etc/hostname" "$1/etc/resolv.conf""#;
        let mut bootstrap = Command::new("mmdebstrap");
        bootstrap.args(options).args([remove_host_files, suite]).arg(&partial);
        run_step(progress, "Bootstrapping Debian", Amount::Unknown, bootstrap)?;

        fs::File::open(&partial).and_then(|file| file.sync_all()).cannot("keep the Debian layer")?;
        fs::rename(&partial, &layer).cannot("keep the Debian layer")?;
    }
    Ok((
        layer,
        RunConfig {
            cmd: vec!["bash".into()],
            env: env.iter().map(ToString::to_string).collect(),
            ..RunConfig::default()
        },
    ))
}

/// Whether this is the image as the first release made it, with no pip, curl, ps or editor. One that a user has
/// committed over it has more layers.
pub fn is_outdated(image: &Image) -> bool {
    image.layer_count() == 1 && image.config.cmd == ["bash"] && image.config.env == ["LANG=C.UTF-8"]
}

/// The release to bootstrap. A Debian host uses its own, since it is sure to have the keys for that.
fn host_suite() -> String {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let field =
        |name| release.lines().find_map(|line| line.strip_prefix(name)).map(|value| value.trim_matches('"'));
    match field("VERSION_CODENAME=") {
        Some(codename) if field("ID=") == Some("debian") => codename.into(),
        _ => "stable".into(),
    }
}
