//! Reads a key of a spec file as the option of that name.

use std::path::Path;

use rootfs::ImageRef;
use serde_json::json;

use super::yaml::Node;
use crate::config::{Overlay, listener};
use crate::policy::{Access, Paths, Policy};
use crate::spec::Spec;
use crate::spec::fields::{Field, Fields, Object, Shape};
use crate::spec::plan::read_script;
use crate::sync::Patterns;
use crate::{Error, ErrorKind, Result};

/// A spec that holds only this option. The items of a list are read one by one, so that a fault names its item.
pub fn read_option(node: &Node<'_>, field: &Field, fields: &Fields, policy: &Policy) -> Result<Spec> {
    let is_list = matches!(field.shape, Shape::Array(_));
    let items = if is_list { node.clone().list() } else { vec![node.clone()] };

    let mut spec = Spec::default();
    for item in items {
        let given = Object::from_iter([(field.name.clone(), item.to_json(&field.shape)?)]);
        let read = || {
            fields.check("", &given)?;
            let mut option = serde_json::from_value::<Spec>(json!(given))
                .map_err(|error| Error::invalid(error, format!("Correct {}.", item.name)))?;
            option.start_paths_at(&item.beside(""))?;
            option.check_in_file(policy).map(|()| option)
        };
        let spell = |name: &str| if name == field.name { item.name.clone() } else { name.into() };
        spec = read().map_err(|error| item.blame(fields.rename_flags(&error, spell)))?.over(spec);
    }
    Ok(spec)
}

impl Spec {
    /// Makes its relative paths start at `folder`. A file may be a stranger's, so it writes nowhere else.
    fn start_paths_at(&mut self, folder: &Path) -> Result<()> {
        for (path, access) in self.host_paths() {
            *path = folder.join(&path);
            if access == Access::Write && !is_writable_inside(path, folder)? {
                let message = format!("a spec file cannot write to {}", path.display());
                return Err(Error::new(
                    ErrorKind::PolicyDenied,
                    message,
                    "Name a file in its folder, or give the flag.",
                ));
            }
        }
        if let Some((kind @ ("oci" | "oci-archive" | "docker-archive"), path)) =
            self.image.as_ref().and_then(|image| image.split_once(':'))
        {
            self.image = Some(format!("{kind}:{}", folder.join(path).display()));
        }
        for text in &mut self.networking.vsock {
            let checked = listener("--vsock", text, folder)?;
            *text = format!("{}={}", checked.port, checked.target);
        }
        Ok(())
    }

    /// Makes the checks of a plan that need no other option.
    fn check_in_file(&mut self, policy: &Policy) -> Result<()> {
        self.gather_volumes();
        if let Some(limits) = policy.limits() {
            self.check_paths(limits)?;
        }
        if let Some(image) = &self.image {
            image.parse::<ImageRef>()?;
        }
        for volume in &mut self.volume {
            volume.infer()?;
            Patterns::of(&volume.checked(0)?)?;
        }
        self.setup_file.iter().try_for_each(|path| read_script(path).map(drop))?;
        self.security_options.checked()?;
        self.extras.for_init(&[])?;
        self.check_values()
    }
}

fn is_writable_inside(path: &Path, folder: &Path) -> Result<bool> {
    let inside = Paths::new([folder.join(".")].iter(), std::iter::empty())?;
    Ok(inside.check(path, Access::Write).is_ok())
}
