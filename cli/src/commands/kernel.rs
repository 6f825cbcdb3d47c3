//! `kernel`.

use std::path::PathBuf;

use microagent::{Host, KernelInfo, KernelSource, Result};
use serde_json::json;

use crate::render::{Format, table};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Build the guest kernel and make it the default
    Build {
        /// A Linux 6.12 source tarball [default: the distribution's, or kernel.org's]
        #[arg(long, value_name = "TARBALL")]
        source: Option<PathBuf>,
        /// Write the kernel to this folder with its configuration and source, instead of installing it
        #[arg(long, value_name = "FOLDER")]
        out: Option<PathBuf>,
        /// Build for amd64 or arm64 [default: this host's]
        #[arg(long, requires = "out")]
        arch: Option<String>,
    },
    /// Install an uncompressed kernel and make it the default
    Install {
        /// Copy the kernel from this file
        #[arg(long, value_name = "FILE", required_unless_present = "url", conflicts_with = "url")]
        from: Option<PathBuf>,
        /// Download the kernel from this URL
        #[arg(long, requires = "sha256")]
        url: Option<String>,
        /// The SHA-256 that the kernel must have
        #[arg(long, value_name = "HASH")]
        sha256: Option<String>,
    },
    /// Read a kernel in full and check its hash
    Verify {
        /// The kernel to read [default: the default kernel]
        #[arg(long)]
        path: Option<PathBuf>,
        /// The SHA-256 that the kernel must have [default: the recorded one]
        #[arg(long, value_name = "HASH")]
        sha256: Option<String>,
    },
    /// List the installed kernels
    #[command(alias = "ls")]
    List,
}

pub fn run(host: &Host, verb: Verb, format: Format) -> Result<u8> {
    let installed = |kernel: KernelInfo| {
        let text = || format!("Installed {}", kernel.path.display());
        format.print(&json!({ "ok": true, "kernel": kernel }), text)
    };
    match verb {
        Verb::Build { source, out: Some(folder), arch } => {
            host.export_kernel(arch.as_deref(), source.as_deref(), &folder)?;
            let path = folder.join("vmlinux").display().to_string();
            format.print(&json!({ "ok": true, "path": path }), || format!("Built {path}"))
        }
        Verb::Build { source, .. } => installed(host.build_kernel(source.as_deref())?),
        Verb::Install { from, url, sha256 } => {
            let source = from.map_or_else(|| KernelSource::Url(url.unwrap_or_default()), KernelSource::File);
            installed(host.install_kernel(&source, sha256.as_deref())?)
        }
        Verb::Verify { path, sha256 } => {
            let microagent::VerifiedKernel { path, sha256, .. } =
                host.verify_kernel(path.as_deref(), sha256.as_deref())?;
            let path = path.display().to_string();
            format.print(&json!({ "ok": true, "path": path, "sha256": sha256 }), || {
                format!("{path}: {sha256}, as expected")
            })
        }
        Verb::List => {
            let kernels = host.kernels()?;
            let row = |kernel: &KernelInfo| {
                let default = if kernel.default { "yes" } else { "" };
                [&kernel.sha256[..12], default, &kernel.installed_at, &kernel.source].map(str::to_owned)
            };
            let headings = ["SHA-256", "DEFAULT", "INSTALLED", "SOURCE"];
            format.print(&json!({ "kernels": kernels }), || table(headings, kernels.iter().map(row)))
        }
    }
    .map(|()| 0)
}
