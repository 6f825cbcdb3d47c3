//! `setup`, `doctor`, `profiles`, `completions`, `man-pages` and `version`.

use std::io::Write;

use clap::CommandFactory;
use console::style;
use microagent::{Finding, Host, Profile, Resources, Result, Setup, VERSION, Verdict};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use crate::render::{Format, finish, success, table};

pub fn setup(host: &Host, setup: &Setup, format: Format) -> Result<u8> {
    let report = host.setup(setup)?;
    format.print(&success(&report), || {
        let images: Vec<_> = report.images.iter().map(|image| image.image_ref.as_str()).collect();
        let (backend, source, images) = (report.backend, &report.kernel.source, images.join(", "));
        format!("Ready: a guest booted on {backend}.\nKernel: {source}\nImages: {images}")
    })?;
    Ok(0)
}

pub fn doctor(host: &Host, format: Format) -> Result<u8> {
    let diagnosis = host.doctor();
    let line = |finding: &Finding| {
        let verdict = match finding.verdict {
            Verdict::Ok => style("ok      ").green(),
            Verdict::Degraded => style("degraded").yellow(),
            _ => style("failed  ").red(),
        };
        let remedy =
            finding.remediation.as_ref().map_or(String::new(), |remedy| format!("\n{:23}{remedy}", ""));
        format!("{verdict}  {:11}  {}{remedy}", finding.check, finding.message)
    };
    format.print(&diagnosis, || diagnosis.findings.iter().map(line).collect::<Vec<_>>().join("\n"))?;
    Ok(if diagnosis.ok { 0 } else { crate::FAILED })
}

/// The preset sizes.
#[derive(Serialize, JsonSchema)]
pub struct Profiles {
    profiles: Vec<Preset>,
}

#[derive(Serialize, JsonSchema)]
struct Preset {
    #[serde(flatten)]
    size: Resources,
    name: Profile,
    default: bool,
}

impl Profiles {
    pub fn all() -> Self {
        let preset =
            |&name: &Profile| Preset { size: name.resources(), name, default: name == Profile::default() };
        Self { profiles: Profile::all().iter().map(preset).collect() }
    }
}

pub fn profiles(format: Format) -> Result<u8> {
    let row = |profile: &Profile| {
        let size = profile.resources();
        let mark = if *profile == Profile::default() { " (default)" } else { "" };
        [
            format!("{profile}{mark}"),
            size.memory_mib.to_string(),
            size.cpus.to_string(),
            size.disk_mib.to_string(),
        ]
    };
    let headings = ["PROFILE", "MEMORY MIB", "VCPUS", "DISK MIB"];
    format.print(&Profiles::all(), || table(headings, Profile::all().iter().map(row)))?;
    Ok(0)
}

pub fn completions(shell: clap_complete::Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::args::Cli::command(), "microagent", &mut script);
    finish(std::io::stdout().write_all(&script)).map(|_| 0)
}

pub fn man_pages(folder: &std::path::Path) -> Result<u8> {
    let written = std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(crate::args::Cli::command(), folder));
    written
        .map(|()| 0)
        .map_err(|error| microagent::Error::io(format_args!("cannot write to {}", folder.display()), &error))
}

pub fn version(format: Format) -> Result<u8> {
    let document = json!({ "version": VERSION, "os": std::env::consts::OS, "arch": std::env::consts::ARCH });
    format.print(&document, || format!("microagent {VERSION}"))?;
    Ok(0)
}
