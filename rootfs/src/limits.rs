//! Limits on an image, each well above what real ones need, and those that ext4 itself sets.

/// An index, manifest or configuration.
pub const MAX_DOCUMENT_BYTES: u64 = 16 << 20;
/// Indexes within indexes.
pub const MAX_INDEX_DEPTH: usize = 4;
pub const MAX_LAYERS: usize = 512;
/// Tar entries in all layers, and files and folders that they make.
pub const MAX_ENTRIES: usize = 4_000_000;
/// Folders, each of which takes a block of memory while the filesystem is laid out.
pub const MAX_FOLDERS: usize = 250_000;
/// All layers, decompressed.
pub const MAX_EXPANDED_BYTES: u64 = 128 << 30;
/// The long names and extended attributes of one entry.
pub const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The pieces of one sparse file.
pub const MAX_SPARSE_PIECES: usize = 20_000;
/// The names, link targets and extended attributes of all entries, which are held in memory.
pub const MAX_METADATA_BYTES: usize = 512 << 20;
/// Folders within folders.
pub const MAX_DEPTH: usize = 512;
/// Symlinks followed to reach one entry's folder.
pub const MAX_SYMLINKS: usize = 40;
/// Padding after a layer's last entry.
pub const MAX_TRAILING_BYTES: u64 = 64 << 20;

/// The block size of the ext4 filesystems that we write.
pub const BLOCK_SIZE: u64 = 4096;
/// The earliest time that ext4 can hold, in 1901.
pub const MIN_TIMESTAMP: i64 = -(1 << 31);
/// The latest time that ext4 can hold, in 2446.
pub const MAX_TIMESTAMP: i64 = (3 << 32) + (1 << 31) - 1;
