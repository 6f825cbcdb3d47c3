//! Adds a disk's free space after it has been formatted.
//!
//! mkext4 takes time for every block, used or not. So it formats only the block groups that the files need, and the
//! rest are added here. An empty group is only a descriptor, since Linux makes up its bitmaps when it first uses them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use mkext4::spec::{GroupDesc, Superblock, bg_flags};
use mkext4::{Options, csum};

use super::writable_options;
use crate::limits::BLOCK_SIZE;

const GROUP_MIB: u32 = 128;
const SUPERBLOCK_OFFSET: u64 = 1024;
const SUPERBLOCK_LEN: usize = 1024;
const DESCRIPTOR_LEN: u32 = 32;
const DESCRIPTORS_PER_BLOCK: u32 = BLOCK_SIZE as u32 / DESCRIPTOR_LEN;

/// A smaller disk is quick to format whole.
const MIN_DISK_MIB: u32 = 2048;

/// What mkext4 would choose for a disk of 2 to 16 GiB. A journal may fill at most a quarter of what it formats.
const JOURNAL_MIB: u32 = 64;
const MIN_FORMATTED_GROUPS: u32 = 4 * JOURNAL_MIB / GROUP_MIB;

/// The block groups at the end of a disk that mkext4 does not format. There may be none.
pub struct EmptyGroups(Range<u32>);

impl EmptyGroups {
    /// Divides a disk of at least `disk_mib`, whose files fit in `used_mib`. The options are for the part to format.
    pub fn plan(used_mib: u32, disk_mib: u32, uuid: [u8; 16]) -> (Options, Self) {
        if disk_mib < MIN_DISK_MIB {
            return (writable_options(disk_mib, uuid), Self(0..0));
        }
        let total = disk_mib.div_ceil(GROUP_MIB);
        // The table of descriptors cannot get another block later.
        let for_descriptors = (total - 1) / DESCRIPTORS_PER_BLOCK * DESCRIPTORS_PER_BLOCK + 1;
        let for_files = (used_mib + JOURNAL_MIB).div_ceil(GROUP_MIB);
        let formatted = for_files.max(for_descriptors).max(MIN_FORMATTED_GROUPS).min(total);

        let mut options = writable_options(formatted * GROUP_MIB, uuid);
        options.journal_blocks = Some((JOURNAL_MIB << 20) / BLOCK_SIZE as u32);
        (options, Self(formatted..total))
    }

    /// Lengthens `disk`, which mkext4 has formatted as planned, and its filesystem.
    pub fn add_to(&self, disk: &File) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut bytes = [0; SUPERBLOCK_LEN];
        disk.read_exact_at(&mut bytes, SUPERBLOCK_OFFSET)?;
        let mut superblock = Superblock::decode(&bytes).map_err(io::Error::other)?;
        let mut descriptors = vec![0; (self.0.start * DESCRIPTOR_LEN) as usize];
        disk.read_exact_at(&mut descriptors, BLOCK_SIZE)?;

        disk.set_len(u64::from(self.0.end * GROUP_MIB) << 20)?;
        for group in self.0.clone() {
            descriptors.extend(self.add_group(group, &mut superblock, disk)?);
        }

        for group in (0..self.0.end).filter(|group| has_superblock(*group)) {
            superblock.block_group_nr = group as u16;
            superblock.encode(&mut bytes);
            superblock.checksum = csum::superblock(&bytes);
            superblock.encode(&mut bytes);

            let start = u64::from(group * GROUP_MIB) << 20;
            disk.write_all_at(&bytes, start.max(SUPERBLOCK_OFFSET))?;
            disk.write_all_at(&descriptors, start + BLOCK_SIZE)?;
        }
        Ok(())
    }

    /// Counts `group` in `superblock`, and returns its descriptor. It begins with any copy of the superblock and the
    /// descriptors, and then has its two bitmaps and its inodes.
    fn add_group(
        &self,
        group: u32,
        superblock: &mut Superblock,
        disk: &File,
    ) -> io::Result<[u8; DESCRIPTOR_LEN as usize]> {
        let Superblock { blocks_per_group, inodes_per_group, inode_size, uuid, .. } = *superblock;
        let copy_blocks =
            if has_superblock(group) { 1 + self.0.end.div_ceil(DESCRIPTORS_PER_BLOCK) } else { 0 };
        let used_blocks = copy_blocks + 2 + inodes_per_group * u32::from(inode_size) / BLOCK_SIZE as u32;
        let block_bitmap = u64::from(group) * u64::from(blocks_per_group) + u64::from(copy_blocks);
        let mut descriptor = GroupDesc {
            block_bitmap,
            inode_bitmap: block_bitmap + 1,
            inode_table: block_bitmap + 2,
            free_blocks_count: blocks_per_group - used_blocks,
            free_inodes_count: inodes_per_group,
            itable_unused: inodes_per_group,
            flags: bg_flags::BLOCK_UNINIT | bg_flags::INODE_UNINIT | bg_flags::INODE_ZEROED,
            used_dirs_count: 0,
            exclude_bitmap: 0,
            block_bitmap_csum: 0,
            inode_bitmap_csum: 0,
            checksum: 0,
        };

        let seed = csum::fs_seed(&uuid);
        // ext4 requires the last group's block bitmap to be on the disk.
        if group + 1 == self.0.end {
            let mut bitmap = [0; BLOCK_SIZE as usize];
            for block in 0..used_blocks as usize {
                bitmap[block / 8] |= 1 << (block % 8);
            }
            disk.write_all_at(&bitmap, block_bitmap * BLOCK_SIZE)?;
            descriptor.block_bitmap_csum = csum::block_bitmap(seed, &bitmap).into();
            descriptor.flags &= !bg_flags::BLOCK_UNINIT;
        }

        superblock.blocks_count += u64::from(blocks_per_group);
        superblock.free_blocks_count += u64::from(descriptor.free_blocks_count);
        superblock.overhead_clusters += used_blocks;
        superblock.inodes_count += inodes_per_group;
        superblock.free_inodes_count += inodes_per_group;

        let mut bytes = [0; DESCRIPTOR_LEN as usize];
        descriptor.encode32(&mut bytes);
        descriptor.checksum = csum::group_desc(seed, group, &bytes);
        descriptor.encode32(&mut bytes);
        Ok(bytes)
    }
}

/// With `sparse_super`, the superblock is in group 0, and its copies are in the powers of 3, 5 and 7.
fn has_superblock(group: u32) -> bool {
    group == 0 || [3, 5, 7].into_iter().any(|base: u32| base.pow(group.ilog(base)) == group)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use mkext4::FsBuilder;

    use super::super::SparseFile;
    use super::*;

    #[test]
    fn e2fsck_accepts_the_whole_disk_and_the_copies_of_its_superblock() {
        let sizes = [(16, 2047), (16, 2048), (16, 9380), (700, 3200), (16, 16384), (16, 16385), (3000, 3000)];
        for (used_mib, disk_mib) in sizes {
            let disk = tempfile::NamedTempFile::new().unwrap();
            let (options, empty) = EmptyGroups::plan(used_mib, disk_mib, [7; 16]);
            disk.as_file().set_len(options.size_bytes).unwrap();
            let layout = FsBuilder::new(options).unwrap().seal().unwrap();
            layout.writer(SparseFile(disk.as_file())).unwrap().finish().unwrap();
            empty.add_to(disk.as_file()).unwrap();

            let blocks = disk.as_file().metadata().unwrap().len() / BLOCK_SIZE;
            assert!((disk_mib..disk_mib + GROUP_MIB).contains(&(blocks as u32 / 256)));
            let e2fsck = |args: &[&str]| {
                let output = Command::new("/sbin/e2fsck").args(args).arg(disk.path()).output().unwrap();
                let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
                assert!(text.contains(&format!("/{blocks} blocks")), "{disk_mib}: {text}");
                (output.status.code(), text)
            };
            let (status, text) = e2fsck(&["-fn"]);
            assert!(status == Some(0) && !text.contains("? no"), "{disk_mib}: {text}");

            // A repair from the copy in group 9 finds the same size.
            disk.as_file().write_all_at(&[0; 2 * BLOCK_SIZE as usize], 0).unwrap();
            let (status, text) = e2fsck(&["-fy", "-b", "294912", "-B", "4096"]);
            assert_eq!(status, Some(1), "{disk_mib}: {text}");
        }
    }
}
