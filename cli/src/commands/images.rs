//! `images`, `rootfs` and `gc`.

use std::path::PathBuf;

use indicatif::HumanBytes;
use microagent::{Host, ImageInfo, Removal, Result, RootfsBuild};
use serde_json::json;

use crate::render::{Format, table};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Fetch an image, or bring its tag up to date
    Pull { image: String },
    /// List the images in the store
    #[command(visible_alias = "ls")]
    List,
    /// Give an image another name
    Tag { image: String, name: String },
    /// Remove image names, and delete each image that is left with none
    #[command(visible_alias = "delete", alias = "remove")]
    Rm {
        /// Names, or digests of at least 12 digits
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Remove the images that have no name
    Prune {
        /// Remove every image that is not in use
        #[arg(short, long)]
        all: bool,
    },
    /// Add the images in an OCI layout, an OCI archive or the output of `docker save`
    Load {
        #[arg(value_name = "FILE_OR_DIR")]
        path: PathBuf,
        /// The name to give the image [default: the names in the archive]
        #[arg(long, value_name = "REF")]
        tag: Option<String>,
    },
    /// Write images to an archive that OCI tools and `docker load` both read
    Save {
        #[arg(required = true)]
        images: Vec<String>,
        /// The file to write
        #[arg(short, long, alias = "output", value_name = "FILE")]
        out: PathBuf,
    },
    /// Upload an image to a registry
    Push {
        image: String,
        /// The name to upload it as [default: its own]
        name: Option<String>,
    },
}

#[derive(clap::Subcommand)]
pub enum RootfsVerb {
    /// Write an image's tree as a plain ext4 file
    Build(RootfsBuild),
}

fn as_strs(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

pub fn run(host: &Host, verb: Verb, format: Format) -> Result<u8> {
    let images = match verb {
        Verb::Pull { image } => vec![host.pull_image(&image)?],
        Verb::List => host.images()?,
        Verb::Tag { image, name } => vec![host.tag_image(&image, &name)?],
        Verb::Load { path, tag } => host.load_images(&path, tag.as_deref())?,
        Verb::Save { images, out } => host.save_images(&as_strs(&images), &out)?,
        Verb::Push { image, name } => vec![host.push_image(&image, name.as_ref().unwrap_or(&image))?],
        Verb::Rm { images } => return report(&host.remove_images(&as_strs(&images))?, format),
        Verb::Prune { all } => return report(&host.prune_images(all)?, format),
    };
    list(&images, format)
}

pub fn list(images: &[ImageInfo], format: Format) -> Result<u8> {
    let row = |image: &ImageInfo| {
        let name = if image.image_ref == image.digest { "<none>" } else { &image.image_ref };
        let digest = &image.digest["sha256:".len()..][..12];
        let size = HumanBytes(image.size_bytes).to_string();
        [name, digest, &image.platform, &size, &image.last_used_at].map(str::to_owned)
    };
    let headings = ["IMAGE", "DIGEST", "PLATFORM", "SIZE", "LAST USED"];
    format.print(&json!({ "images": images }), || table(headings, images.iter().map(row)))?;
    Ok(0)
}

pub fn rootfs(host: &Host, verb: RootfsVerb, format: Format) -> Result<u8> {
    let RootfsVerb::Build(build) = verb;
    let image = host.build_rootfs(&build)?;
    format.print(&image, || format!("Wrote {} from {}", image.output_path.display(), image.resolved_ref))?;
    Ok(0)
}

pub fn report(removal: &Removal, format: Format) -> Result<u8> {
    let untagged = removal.untagged.iter().map(|name| format!("Untagged {name}\n"));
    let deleted = removal.deleted.iter().map(|digest| format!("Deleted {digest}\n"));
    let text = || {
        format!("{}Freed {}", String::from_iter(untagged.chain(deleted)), HumanBytes(removal.reclaimed_bytes))
    };
    format.print(removal, text)?;
    Ok(0)
}
