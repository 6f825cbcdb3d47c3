//! The templates that a server has from its flags and its defaults.

use std::str::FromStr;
use std::time::SystemTime;

use microagent::{Error, Host, Progress, Result, StarterImage};

use super::{Build, DEFAULT_TAG, Source, Status, Template, check_name};
use crate::invalid;

pub const BASE: &str = "base";
pub const CODE_INTERPRETER: &str = "code-interpreter-v1";

/// The image behind `base` on E2B's own service.
pub const E2B_BASE_IMAGE: &str = "e2bdev/base";

/// pandas and matplotlib need more than the usual size.
const INTERPRETER_MEMORY_MIB: u32 = 2048;

/// The value of `--template`.
#[derive(Clone)]
pub struct NamedImage {
    name: String,
    image: String,
}

impl FromStr for NamedImage {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('=').map(|(name, image)| (name.trim(), image.trim())) {
            Some((name, image)) if check_name(name).is_ok() && !image.is_empty() => {
                Ok(Self { name: name.to_ascii_lowercase(), image: image.into() })
            }
            _ => Err(invalid("a template is NAME=IMAGE", "For example, --template python=python:3.13-slim.")),
        }
    }
}

/// A later template replaces an earlier one of the same name.
pub fn templates(host: &Host, given: &[NamedImage], log: &dyn Progress) -> Result<Vec<Template>> {
    let mut all = vec![template(CODE_INTERPRETER, StarterImage::CodeInterpreter.name())];
    if given.iter().all(|named| named.name != BASE) {
        all.push(template(BASE, base_image(host, log)?));
    }
    all.extend(given.iter().map(|named| template(&named.name, &named.image)));
    Ok(all)
}

/// E2B's own image if it has been pulled, or if this host cannot make `local/debian`.
fn base_image(host: &Host, log: &dyn Progress) -> Result<&'static str> {
    if host.has_image(E2B_BASE_IMAGE) {
        return Ok(E2B_BASE_IMAGE);
    }
    let Err(error) = host.provide_starter_image(StarterImage::Debian) else {
        return Ok(StarterImage::Debian.name());
    };
    log.notice(&format!("pulling {E2B_BASE_IMAGE} for the template {BASE}, since {error}"));
    host.pull_image(E2B_BASE_IMAGE).map(|_| E2B_BASE_IMAGE).map_err(|error| {
        Error::new(
            error.kind(),
            &error,
            "Run `microagent setup --yes --image debian`, or give --template base=IMAGE.",
        )
    })
}

fn template(name: &str, image: &str) -> Template {
    let mut source = Source::of_image(image);
    if name == CODE_INTERPRETER {
        source.memory_mib = INTERPRETER_MEMORY_MIB;
    }
    let mut template = Template { is_operators: true, ..Template::new(name.into(), Some(name)) };
    template.put(Build {
        status: Status::Ready,
        finished_at: Some(SystemTime::now()),
        ..Build::new(source, vec![DEFAULT_TAG.into()])
    });
    template
}
