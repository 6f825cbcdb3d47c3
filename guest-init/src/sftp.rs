//! Init's program when it is run as a command to serve SFTP, version 3 (draft-ietf-secsh-filexfer-02), with the
//! extensions in OpenSSH's PROTOCOL file that its clients use. It has that command's user and limits.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, ReadDir};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{
    DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink,
};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use russh_sftp::de::from_bytes;
use russh_sftp::extensions::{
    ExpandPathExtension, FsyncExtension, HardlinkExtension, Statvfs, StatvfsExtension,
};
use russh_sftp::protocol::{
    self, Attrs, Data, Extended, ExtendedReply, FileAttributes, Handle, Name, OpenFlags, Packet, StatusCode,
    Version,
};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

/// OpenSSH's own limits.
const MAX_PACKET: usize = 256 << 10;
const MAX_READ: u32 = MAX_PACKET as u32 - 1024;
const NAMES_IN_A_REPLY: usize = 100;

const EXTENSIONS: [(&str, &str); 5] = [
    ("posix-rename@openssh.com", "1"),
    ("statvfs@openssh.com", "2"),
    ("hardlink@openssh.com", "1"),
    ("fsync@openssh.com", "1"),
    ("expand-path@openssh.com", "1"),
];

#[derive(Default)]
struct Server {
    files: HashMap<String, File>,
    folders: HashMap<String, ReadDir>,
    last_handle: u64,
}

/// Answers requests until stdin ends.
pub fn serve() -> io::Result<()> {
    let mut input = io::stdin().lock();
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut server = Server::default();
    let mut len = [0; 4];
    while input.read_exact(&mut len).is_ok() {
        let len = u32::from_be_bytes(len) as usize;
        if len > MAX_PACKET {
            return Err(io::Error::other("an SFTP request is over 256 KiB"));
        }
        let mut bytes = vec![0; len];
        input.read_exact(&mut bytes)?;

        let request = Packet::try_from(&mut Bytes::from(bytes)).map_err(io::Error::other)?;
        let id = request.get_request_id();
        let reply = server.answer(id, request).unwrap_or_else(|error| failure(id, &error));
        output.write_all(&Bytes::try_from(reply).map_err(io::Error::other)?)?;
    }
    Ok(())
}

fn failure(id: u32, error: &io::Error) -> Packet {
    let code = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => StatusCode::NoSuchFile,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => StatusCode::PermissionDenied,
        ErrorKind::Unsupported => StatusCode::OpUnsupported,
        _ => StatusCode::Failure,
    };
    Packet::status(id, code, &error.to_string(), "")
}

impl Server {
    fn answer(&mut self, id: u32, request: Packet) -> io::Result<Packet> {
        let attributes = |found: Metadata| Ok(Attrs { id, attrs: attributes_of(&found) }.into());
        match request {
            Packet::Init(_) => {
                let extensions = EXTENSIONS.map(|(name, version)| (name.into(), version.into())).into();
                return Ok(Version { version: protocol::VERSION, extensions }.into());
            }
            Packet::Open(open) => {
                let mut options = OpenOptions::from(open.pflags);
                // The standard library refuses to create a file that it will not write, as `open` can.
                options.write(open.pflags.intersects(OpenFlags::WRITE | OpenFlags::CREATE));
                let file = options.mode(open.attrs.permissions.unwrap_or(0o666)).open(open.filename)?;
                let handle = self.next_handle();
                self.files.insert(handle.clone(), file);
                return Ok(Handle { id, handle }.into());
            }
            Packet::OpenDir(open) => {
                let handle = self.next_handle();
                self.folders.insert(handle.clone(), fs::read_dir(open.path)?);
                return Ok(Handle { id, handle }.into());
            }
            Packet::Read(read) => {
                let mut data = vec![0; read.len.min(MAX_READ) as usize];
                let len = self.file(&read.handle)?.read_at(&mut data, read.offset)?;
                data.truncate(len);
                return Ok(if len == 0 {
                    Packet::error(id, StatusCode::Eof)
                } else {
                    Data { id, data }.into()
                });
            }
            Packet::ReadDir(read) => return self.read_folder(id, &read.handle),
            Packet::Stat(stat) => return attributes(fs::metadata(stat.path)?),
            Packet::Lstat(stat) => return attributes(fs::symlink_metadata(stat.path)?),
            Packet::Fstat(stat) => return attributes(self.file(&stat.handle)?.metadata()?),
            Packet::RealPath(real) => return Ok(one_name(id, &real_path(real.path.as_ref())?)),
            Packet::ReadLink(link) => return Ok(one_name(id, &fs::read_link(link.path)?)),
            Packet::Extended(extended) => return self.extension(extended),

            Packet::Close(close) => {
                _ = (self.files.remove(&close.handle), self.folders.remove(&close.handle))
            }
            Packet::Write(write) => self.file(&write.handle)?.write_all_at(&write.data, write.offset)?,
            Packet::SetStat(set) => set_attributes(&set.path, &set.attrs)?,
            Packet::FSetStat(set) => {
                let file = self.file(&set.handle)?;
                set.attrs.size.map_or(Ok(()), |len| file.set_len(len))?;
                let path = format!("/proc/self/fd/{}", file.as_raw_fd());
                set_attributes(&path, &FileAttributes { size: None, ..set.attrs })?
            }
            Packet::Remove(remove) => fs::remove_file(remove.filename)?,
            Packet::MkDir(make) => {
                DirBuilder::new().mode(make.attrs.permissions.unwrap_or(0o777)).create(make.path)?
            }
            Packet::RmDir(remove) => fs::remove_dir(remove.path)?,
            Packet::Rename(rename) if fs::symlink_metadata(&rename.newpath).is_ok() => {
                return Err(ErrorKind::AlreadyExists.into());
            }
            Packet::Rename(rename) => fs::rename(rename.oldpath, rename.newpath)?,
            // OpenSSH sends these two in the other order than the draft has, and every client follows it.
            Packet::Symlink(link) => symlink(link.linkpath, link.targetpath)?,
            _ => return Err(ErrorKind::Unsupported.into()),
        }
        Ok(Packet::error(id, StatusCode::Ok))
    }

    fn extension(&self, Extended { id, request, data }: Extended) -> io::Result<Packet> {
        let data = &mut Bytes::from(data);
        match request.strip_suffix("@openssh.com").unwrap_or_default() {
            verb @ ("posix-rename" | "hardlink") => {
                let HardlinkExtension { oldpath, newpath } = from_bytes(data).map_err(io::Error::other)?;
                if verb == "hardlink" {
                    fs::hard_link(oldpath, newpath)?
                } else {
                    fs::rename(oldpath, newpath)?
                }
            }
            "fsync" => {
                let FsyncExtension { handle } = from_bytes(data).map_err(io::Error::other)?;
                self.file(&handle)?.sync_all()?
            }
            "expand-path" => {
                let ExpandPathExtension { path } = from_bytes(data).map_err(io::Error::other)?;
                let home = PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
                let expanded =
                    Path::new(&path).strip_prefix("~").map_or(PathBuf::from(&path), |rest| home.join(rest));
                return Ok(one_name(id, &real_path(&expanded)?));
            }
            "statvfs" => {
                let StatvfsExtension { path } = from_bytes(data).map_err(io::Error::other)?;
                let data = russh_sftp::ser::to_bytes(&filesystem_of(&path)?).map_err(io::Error::other)?;
                return Ok(Packet::ExtendedReply(ExtendedReply { id, data: data.into() }));
            }
            _ => return Err(ErrorKind::Unsupported.into()),
        }
        Ok(Packet::error(id, StatusCode::Ok))
    }

    fn next_handle(&mut self) -> String {
        self.last_handle += 1;
        self.last_handle.to_string()
    }

    fn file(&self, handle: &str) -> io::Result<&File> {
        self.files.get(handle).ok_or(ErrorKind::InvalidInput.into())
    }

    fn read_folder(&mut self, id: u32, handle: &str) -> io::Result<Packet> {
        let describe = |entry: fs::DirEntry| {
            let found = entry.metadata().ok()?;
            let mut file = protocol::File::new(entry.file_name().to_string_lossy(), attributes_of(&found));
            if found.is_symlink() {
                file.longname.replace_range(..1, "l");
            }
            Some(file)
        };
        let entries = self.folders.get_mut(handle).ok_or(ErrorKind::InvalidInput)?;
        let files: Vec<_> =
            entries.map_while(Result::ok).filter_map(describe).take(NAMES_IN_A_REPLY).collect();
        Ok(if files.is_empty() { Packet::error(id, StatusCode::Eof) } else { Name { id, files }.into() })
    }
}

/// The library's own conversion marks everything but a folder as a regular file.
fn attributes_of(found: &Metadata) -> FileAttributes {
    FileAttributes { permissions: Some(found.mode()), ..found.into() }
}

fn one_name(id: u32, path: &Path) -> Packet {
    Name { id, files: vec![protocol::File::dummy(path.to_string_lossy())] }.into()
}

/// The last name need not exist, since clients ask about a folder before they make it.
fn real_path(path: &Path) -> io::Result<PathBuf> {
    let path = Path::new(".").join(path);
    path.canonicalize().or_else(|error| match path.parent().zip(path.file_name()) {
        Some((parent, name)) => Ok(parent.canonicalize()?.join(name)),
        None => Err(error),
    })
}

fn set_attributes(path: &str, attributes: &FileAttributes) -> io::Result<()> {
    if let Some(len) = attributes.size {
        File::options().write(true).open(path)?.set_len(len)?;
    }
    if let Some(mode) = attributes.permissions {
        fs::set_permissions(path, PermissionsExt::from_mode(mode & 0o7777))?;
    }
    if let Some((accessed, modified)) = attributes.atime.zip(attributes.mtime) {
        let at = |seconds: u32| Timespec { tv_sec: seconds.into(), tv_nsec: 0 };
        let times = Timestamps { last_access: at(accessed), last_modification: at(modified) };
        rustix::fs::utimensat(CWD, path, &times, AtFlags::empty())?;
    }
    if attributes.uid.is_some() { chown(path, attributes.uid, attributes.gid) } else { Ok(()) }
}

fn filesystem_of(path: &str) -> io::Result<Statvfs> {
    // SSH_FXE_STATVFS_ST_RDONLY and _NOSUID have Linux's values.
    const KNOWN_FLAGS: u64 = 3;
    let found = rustix::fs::statvfs(path)?;
    Ok(Statvfs {
        block_size: found.f_bsize,
        fragment_size: found.f_frsize,
        blocks: found.f_blocks,
        blocks_free: found.f_bfree,
        blocks_avail: found.f_bavail,
        inodes: found.f_files,
        inodes_free: found.f_ffree,
        inodes_avail: found.f_favail,
        fs_id: found.f_fsid,
        flags: found.f_flag.bits() & KNOWN_FLAGS,
        name_max: found.f_namemax,
    })
}
