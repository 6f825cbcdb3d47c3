//! `export` and `import`.

use indicatif::HumanBytes;
use microagent::frontend::{ExportRequest, ImportRequest, success};
use microagent::{Host, Result};

use super::snapshots::contents;
use crate::render::Format;

pub fn export(host: &Host, request: ExportRequest, format: Format) -> Result<u8> {
    let exported = request.run(host)?;
    let text = || {
        format!(
            "Wrote {:?}, of {} ({})",
            exported.path,
            HumanBytes(exported.size_bytes),
            contents(exported.memory)
        )
    };
    format.print(&success(&exported), text).map(|()| 0)
}

pub fn import(host: &Host, request: ImportRequest, format: Format) -> Result<u8> {
    let imported = request.run(host)?;
    let text = || {
        format!(
            "Imported {} ({}); it is {}",
            imported.status.name,
            contents(imported.memory),
            imported.status.state
        )
    };
    format.print(&imported, text).map(|()| 0)
}
