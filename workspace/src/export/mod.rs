//! One file that holds a workspace, for another host or state directory. What is read from one is hostile.

mod archive;
mod contents;
mod options;
mod pack;
mod restrict;
mod unpack;

pub use self::archive::{Extracted, write};
pub use self::contents::Contents;
pub use self::options::Import;
pub use self::pack::{Source, pack};
pub use self::restrict::restrict;
pub use self::unpack::unpack;
