//! `images`.

use std::path::PathBuf;

use microagent::{Host, ImageInfo, Result};
use serde_json::json;

use crate::render::{Format, table};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Add the images in an OCI layout, an OCI archive or the output of `docker save`
    Load {
        #[arg(value_name = "FILE_OR_DIR")]
        path: PathBuf,
        /// The name to give the image [default: the names that it carries]
        #[arg(long, value_name = "REF")]
        tag: Option<String>,
    },
}

pub fn run(host: &Host, verb: Verb, format: Format) -> Result<u8> {
    let Verb::Load { path, tag } = verb;
    let images = host.load_images(&path, tag.as_deref())?;
    let row = |image: &ImageInfo| [&image.image_ref, &image.digest, &image.platform].map(String::clone);
    format.print(&json!({ "images": images }), || {
        table(["IMAGE", "DIGEST", "PLATFORM"], images.iter().map(row))
    })?;
    Ok(0)
}
