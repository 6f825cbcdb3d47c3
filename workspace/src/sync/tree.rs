//! The side of a copied folder that edits are made on: the host's for a sync, and the guest's for a push.

use std::io;

use super::item::{Edit, Item};

#[derive(Clone)]
pub enum Found {
    Nothing,
    Item(Item),
    /// A device, pipe or socket.
    Special,
}

pub trait Tree {
    /// Looks up the path of `edit`. `NotADirectory` means that a file or a symlink is on the way to it.
    fn look_up<'a>(&'a self, edit: &'a Edit, makes_parents: bool) -> io::Result<Box<dyn Entry + 'a>>;

    /// Makes the changes so far durable, and whatever was already at the paths of `done`.
    fn flush(&self, done: &[&Edit]) -> io::Result<()>;
}

/// One name in a folder, as it was when it was looked up.
pub trait Entry {
    fn read_item(&self) -> io::Result<Found>;

    /// The names in it, if it is a folder.
    fn names(&self) -> io::Result<Vec<Vec<u8>>>;

    /// Returns false, and leaves it, if it has changed since it was looked up.
    fn remove(&self) -> io::Result<bool>;

    /// Replaces what is there, whole or not at all, so nothing is written through a hard link either.
    /// Returns false, and leaves it, if it has changed since it was looked up.
    fn put(&self, item: &Item) -> io::Result<bool>;
}

impl Found {
    pub fn matches(&self, item: &Option<Item>) -> io::Result<bool> {
        match (self, item) {
            (Self::Item(found), Some(item)) => found.is_same(item),
            (found, item) => Ok(matches!((found, item), (Self::Nothing, None))),
        }
    }
}

pub fn is_not_found(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}
