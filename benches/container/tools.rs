//! The commands of microagent and of crun.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use microagent_tests::packages::output_of;
use microagent_tests::program;
use serde_json::{Value, json};

use crate::inputs::{CRUN, PATH, PROJECT, STATE};

pub struct Tools {
    pub folder: PathBuf,
    /// A nested host's root is an initramfs, from which crun cannot pivot.
    is_nested: bool,
    containers: AtomicUsize,
}

impl Tools {
    pub fn open(folder: &Path, is_nested: bool) -> Result<Self> {
        let commit = "git init -q; git add .; git -c user.name=Bench -c user.email=bench@example.com commit -q -m first";
        output_of(Command::new("sh").args(["-ec", commit]).current_dir(folder.join(PROJECT)))?;
        Ok(Self { folder: folder.into(), is_nested, containers: 0.into() })
    }

    /// `microagent LINE`.
    pub fn ours(&self, line: &str) -> Command {
        let mut command = Command::new(program());
        command.env("MICROAGENT_STATE_DIR", self.folder.join(STATE)).env("MICROAGENT_BACKEND", "kvm");
        command.env("BENCH_KEY", "the value of a secret");
        command.args(line.split_whitespace()).current_dir(&self.folder).stdin(Stdio::null());
        command
    }

    /// Runs that, and it must succeed.
    pub fn ask(&self, line: &str) -> Result<()> {
        output_of(&mut self.ours(line)).map(drop)
    }

    /// Makes a bundle that runs `argv` on `root`, which is unpacked the first time. The project is bound, not copied.
    pub fn bundle(&self, root: &str, argv: &[&str], has_project: bool) -> Result<PathBuf> {
        let bundle = self.folder.join(root);
        if !bundle.exists() {
            fs::create_dir_all(bundle.join("rootfs"))?;
            let archive = bundle.with_extension("tar");
            output_of(Command::new("tar").arg("-xf").arg(archive).current_dir(bundle.join("rootfs")))?;
        }

        let path = bundle.join("config.json");
        let _ = fs::remove_file(&path);
        output_of(Command::new(CRUN).arg("spec").current_dir(&bundle))?;
        let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
        config["root"]["readonly"] = false.into();
        config["process"]["terminal"] = false.into();
        config["process"]["args"] = json!(argv);
        config["process"]["env"] = json!([PATH]);
        if let Some(mounts) = config["mounts"].as_array_mut().filter(|_| has_project) {
            let source = self.folder.join(PROJECT);
            mounts.push(json!({ "destination": "/project", "source": source, "options": ["bind"] }));
        }
        fs::write(path, config.to_string())?;
        Ok(bundle)
    }

    /// `crun run`.
    pub fn crun(&self, bundle: &Path) -> Command {
        let name =
            format!("bench-{}-{}", std::process::id(), self.containers.fetch_add(1, Ordering::Relaxed));
        let mut command = Command::new(CRUN);
        command.arg("run").args(self.is_nested.then_some("--no-pivot")).arg(name);
        command.current_dir(bundle).stdin(Stdio::null());
        command
    }
}
