//! Reads the references of a repository that keeps them in reftables (git's `Documentation/technical/reftable`).
//! A guest gets them as plain files, which every version of git can read.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use super::repository::read_file;

const MAX_FILE: u64 = 256 << 20;
const MAX_NAME: usize = 4096;
const MAX_REFERENCES: usize = 1_000_000;

/// Each reference's name, and its value as a file would hold it: an object's ID, or `ref: NAME`.
pub type References = BTreeMap<Vec<u8>, Vec<u8>>;

/// The references in all the tables of a git directory. A later table wins.
pub fn read_stack(git_dir: &Path) -> io::Result<References> {
    let folder = git_dir.join("reftable");
    let list = read_file(&folder.join("tables.list"), MAX_FILE)?.unwrap_or_default();
    let mut references = References::new();
    for name in String::from_utf8_lossy(&list).lines().filter(|name| !name.is_empty()) {
        let path = folder.join(name);
        let table = if name.contains('/') { None } else { read_file(&path, MAX_FILE)? };
        let damaged = || io::Error::other(format!("{} is missing or damaged", path.display()));
        table.and_then(|table| read_table(&table, &mut references)).ok_or_else(damaged)?;
    }
    Ok(references)
}

fn read_table(table: &[u8], references: &mut References) -> Option<()> {
    let (header_len, id_len) = match (table.strip_prefix(b"REFT")?.first()?, table.get(24..28)) {
        (1, _) => (24, 20),
        (2, Some(b"sha1")) => (28, 20),
        (2, Some(b"s256")) => (28, 32),
        _ => return None,
    };

    // The blocks of references come first. The first one's length includes the file's header.
    let mut block_start = 0;
    let mut type_at = header_len;
    while table.get(type_at) == Some(&b'r') {
        let block_end = block_start + big_endian(table.get(type_at + 1..type_at + 4)?);
        let block = table.get(type_at + 4..block_end)?;
        let (block, restart_count) = block.split_at_checked(block.len().checked_sub(2)?)?;
        let records = block.get(..block.len().checked_sub(3 * big_endian(restart_count))?)?;
        read_records(records, id_len, references)?;

        let padding = table.get(block_end..)?.iter().take_while(|byte| **byte == 0).count();
        block_start = block_end + padding;
        type_at = block_start;
    }
    Some(())
}

fn read_records(mut records: &[u8], id_len: usize, references: &mut References) -> Option<()> {
    let mut name = Vec::new();
    while !records.is_empty() {
        let prefix_len = varint(&mut records)?;
        let suffix_len_and_type = varint(&mut records)?;
        name = [name.get(..prefix_len)?, records.split_off(..suffix_len_and_type >> 3)?].concat();
        let _update_index = varint(&mut records)?;
        if name.len() > MAX_NAME || references.len() > MAX_REFERENCES {
            return None;
        }

        match suffix_len_and_type & 7 {
            0 => references.remove(&name),
            // An annotated tag has a second ID, of what it points to.
            ids @ (1 | 2) => {
                let id = &records.split_off(..ids * id_len)?[..id_len];
                references.insert(name.clone(), hex::encode(id).into())
            }
            3 => {
                let len = varint(&mut records)?;
                references.insert(name.clone(), [b"ref: ", records.split_off(..len)?].concat())
            }
            _ => return None,
        };
    }
    Some(())
}

fn big_endian(bytes: &[u8]) -> usize {
    bytes.iter().fold(0, |number, byte| number << 8 | usize::from(*byte))
}

/// Seven bits a byte, the highest first. Each byte after the first adds one to those before it.
fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut number: usize = 0;
    loop {
        let byte = *bytes.split_off_first()?;
        number |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number = number.checked_add(1)?.checked_mul(128)?;
    }
}
