//! Images, sizes, and the host itself.

use std::path::PathBuf;

use microagent::frontend::Profiles;
use microagent::{Build, ImageInfo};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Effect::{Adds, Destroys, Reads};
use super::{Nothing, Operation, operation};

pub fn all() -> Vec<Operation> {
    vec![
        operation("images_list", Reads, "List the images that need no download.", |call, _: Nothing| {
            Ok(Images { images: call.host.images()? })
        }).get("/images"),
        operation(
            "images_pull",
            Adds,
            "Fetch an image, or bring its tag up to date. workspace_run and workspace_create fetch a missing one themselves.",
            |call, Image { image }| Ok(Images { images: vec![call.host.pull_image(&image)?] }),
        ).post("/images"),
        operation(
            "images_build",
            Adds,
            "Build an image from a Dockerfile in a folder of the host.",
            |call, build: Build| Ok(Images { images: call.host.build_image(&build)? }),
        ).post("/builds"),
        operation(
            "images_delete",
            Destroys,
            "Remove a fetched image that no workspace uses.",
            |call, Image { image }| call.host.remove_images(&[&image]),
        ).delete("/images"),
        operation("profiles_list", Reads, "List the preset sizes.", |_, _: Nothing| Ok(Profiles::all())).get("/profiles"),
        operation("doctor_check", Reads, "Check that the host can run workspaces.", |call, _: Nothing| {
            Ok(call.host.doctor())
        }).get("/doctor"),
        operation("kernel_verify", Reads, "Check the guest kernel's hash.", |call, args: KernelRequest| {
            let microagent::VerifiedKernel { path, sha256, .. } =
                call.host.verify_kernel(args.path.as_deref(), args.sha256.as_deref())?;
            Ok(Kernel { path: path.display().to_string(), sha256 })
        }),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Image {
    /// The image's name, such as python:3.13-slim
    image: String,
}

#[derive(Serialize, JsonSchema)]
struct Images {
    images: Vec<ImageInfo>,
}

#[derive(Deserialize, JsonSchema)]
struct KernelRequest {
    /// A kernel on the host [default: the installed one]
    path: Option<PathBuf>,
    /// The hash that it must have [default: the recorded one]
    sha256: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Kernel {
    path: String,
    sha256: String,
}
