//! What an archive's files are. This is a stored format, and the archive's last file. A new field needs a default.

use std::collections::BTreeMap;
use std::time::Duration;

use base::{Digest, versioned};
use serde::{Deserialize, Serialize};

use super::archive::Extracted;
use crate::Result;
use crate::config::{MAX_VOLUMES, VolumeKind, check_connectivity, check_sizes, checked_name, repeated};
use crate::spec::check_labels;
use crate::state::{Base, Definition, Suspension};

const MAX_LEN: u64 = 16 << 20;

/// No stack of ours has half as many.
const MAX_LAYERS: usize = 32;

/// A century. A longer time could overflow when it is added to the present.
const MAX_TIME: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A shorter placeholder could be found in a request by chance.
const MIN_PLACEHOLDER: usize = 16;

/// The number of one of the archive's files.
pub type Part = usize;

#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub name: String,
    /// The snapshot that it is, if it is one.
    pub tag: Option<String>,
    /// With the rules, the ports and the resources that it had last.
    pub definition: Definition,
    pub formatted_mib: u32,
    /// The image's manifest, configuration and layers.
    pub blobs: Vec<(Digest, Part)>,
    /// The image's filesystem. Another release may make a different one from the same blobs.
    pub image_disk: Part,
    /// The root's disk, and then that of each volume that is not the host's own file.
    pub disks: Vec<Disk>,
    /// By the names that they have in a workspace's folder.
    pub baselines: BTreeMap<String, Part>,
    pub memory: Option<Memory>,
}

#[derive(Serialize, Deserialize)]
pub struct Disk {
    pub base: Part,
    /// Each with the length of the disk that it presents, the lowest first.
    pub layers: Vec<(Part, u64)>,
}

#[derive(Serialize, Deserialize)]
pub struct Memory {
    /// The vCPUs and the devices.
    pub state: String,
    /// The lowest first.
    pub layers: Vec<Part>,
    /// The protocol version of its init.
    pub protocol: u32,
    pub kernel_sha256: Option<Digest>,
    pub init_sha256: Digest,
    pub suspension: Suspension,
}

impl Contents {
    /// Checks whatever the host will use as a name or a number. What only the guest uses can be anything.
    pub fn read(archive: &Extracted) -> Result<Self> {
        let last = (0..).map(|part| archive.path(part)).take_while(|path| path.exists()).last();
        let last = last.filter(|path| path.metadata().is_ok_and(|file| file.len() <= MAX_LEN));
        let contents: Self = match last.map(|path| versioned::read(&path)) {
            Some(Ok(Some(contents))) => contents,
            Some(Err(versioned::Error::Damaged(_, why))) => {
                return Err(archive.damaged(format_args!("its settings are damaged: {why:.200}")));
            }
            Some(Err(versioned::Error::NewerFormat(_, format))) => {
                return Err(versioned::Error::NewerFormat("the export".into(), format).into());
            }
            Some(Err(error)) => return Err(error.into()),
            Some(Ok(None)) | None => return Err(archive.damaged("its settings are missing, or too large")),
        };
        contents.check_values().map_err(|error| archive.damaged(error))?;
        match contents.fault() {
            Some(fault) => Err(archive.damaged(fault)),
            None => Ok(contents),
        }
    }

    fn check_values(&self) -> Result<()> {
        let Definition { labels, resources, volumes, artifacts, connectivity, extras, .. } = &self.definition;
        let names = [&self.name]
            .into_iter()
            .chain(&self.tag)
            .chain(artifacts.keys())
            .chain(volumes.iter().map(|volume| &volume.name));
        for name in names {
            if checked_name("a name in it", name)? != *name {
                return Err(crate::Error::invalid("a name in it has spaces around it", ""));
            }
        }
        check_labels(&Vec::from_iter(labels.clone()))?;
        check_sizes([resources.memory_mib, resources.cpus, resources.disk_mib].map(Some))?;
        check_connectivity(connectivity)?;
        extras.for_init(volumes).map(drop)
    }

    fn fault(&self) -> Option<&'static str> {
        let Self { definition, disks, memory, .. } = self;
        let own_volumes = definition.volumes.iter().filter(|volume| volume.kind != VolumeKind::Disk).count();
        let depths =
            disks.iter().map(|disk| disk.layers.len()).chain(memory.iter().map(|memory| memory.layers.len()));

        let health = definition
            .health
            .iter()
            .flat_map(|health| [health.interval, health.timeout, health.start_period]);
        let suspended =
            memory.iter().flat_map(|memory| [memory.suspension.ttl, memory.suspension.idle_suspend]);
        let mut times = suspended.chain([definition.ttl, definition.idle_suspend]).flatten().chain(health);

        let mut placeholders =
            definition.connectivity.secrets.iter().filter_map(|secret| secret.placeholder.as_ref());
        let is_plain =
            |text: &String| text.len() >= MIN_PLACEHOLDER && text.bytes().all(|byte| byte.is_ascii_graphic());
        let mut sources =
            definition.volumes.iter().filter(|volume| !volume.is_detached).map(|volume| &volume.source);

        let faults = [
            (matches!(definition.base, Base::File(_)), "it has no image"),
            (
                definition.volumes.len() > MAX_VOLUMES || disks.len() != own_volumes + 1,
                "its disks are not those of its volumes",
            ),
            (depths.max() > Some(MAX_LAYERS), "it has too many layers"),
            (times.any(|time| time > MAX_TIME), "a time in it is over a century"),
            (
                repeated(definition.connectivity.secrets.iter().map(|secret| &secret.name)).is_some(),
                "two of its secrets have one name",
            ),
            (!placeholders.all(is_plain), "a secret's placeholder is not one of ours"),
            (sources.any(|source| source.is_relative()), "a volume's source is not an absolute path"),
            (
                definition.volumes.iter().any(|volume| volume.is_detached && volume.kind == VolumeKind::Disk),
                "a disk's source is hidden",
            ),
            (!(1..=64).contains(&definition.stop_signal), "its stop signal is not a signal"),
        ];
        faults.into_iter().find(|(is_found, _)| *is_found).map(|(_, fault)| fault)
    }
}
