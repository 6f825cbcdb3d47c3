//! Messages between our own processes: length-prefixed JSON, with descriptors passed as `SCM_RIGHTS`.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::net::RecvFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Result;

const MAX_LEN: usize = 4 << 20;

thread_local! {
    /// The descriptors of the message being encoded or decoded, in order. Serde has no other way
    /// to pass them to a field.
    static IN_TRANSIT: RefCell<VecDeque<OwnedFd>> = const { RefCell::new(VecDeque::new()) };
}

/// A descriptor in a message.
#[derive(Debug)]
pub struct Fd(pub OwnedFd);

impl Fd {
    /// A copy of the descriptor, to read or write through.
    pub fn to_file(&self) -> io::Result<File> {
        self.0.try_clone().map(File::from)
    }
}

impl<T: Into<OwnedFd>> From<T> for Fd {
    fn from(fd: T) -> Self {
        Self(fd.into())
    }
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let copy = self.0.try_clone().map_err(serde::ser::Error::custom)?;
        IN_TRANSIT.with_borrow_mut(|fds| fds.push_back(copy));
        serializer.serialize_bool(true)
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        bool::deserialize(deserializer)?;
        let fd = IN_TRANSIT.with_borrow_mut(VecDeque::pop_front);
        fd.map(Self).ok_or_else(|| serde::de::Error::custom("a descriptor is missing"))
    }
}

/// One end of a socket pair. One thread may send while another receives.
#[derive(Debug, Clone)]
pub struct Channel(Arc<UnixStream>);

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(Arc::new(socket))
    }

    pub fn socket(&self) -> &UnixStream {
        &self.0
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let json = serde_json::to_vec(message);
        let fds = IN_TRANSIT.take();
        let json = json?;
        let bytes = [&(json.len() as u32).to_le_bytes()[..], &json].concat();
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        let sent = base::os::sockets::send(&*self.0, &[IoSlice::new(&bytes)], &fds)?;
        (&*self.0).write_all(&bytes[sent..])
    }

    /// Blocks for the next message, and reads no byte past it. A closed channel is an error.
    pub fn receive<M: DeserializeOwned>(&self) -> io::Result<M> {
        self.receive_up_to(MAX_LEN)
    }

    /// Blocks for the next message of up to `max_len` bytes. Raise the limit only for a trusted process.
    pub fn receive_up_to<M: DeserializeOwned>(&self, max_len: usize) -> io::Result<M> {
        let mut len = [0; 4];
        let start = base::os::sockets::receive(&*self.0, &mut len, RecvFlags::empty())?;
        (&*self.0).read_exact(&mut len[start.len..])?;
        let len = u32::from_le_bytes(len) as usize;
        if len > max_len {
            return Err(ErrorKind::InvalidData.into());
        }

        let mut json = vec![0; len];
        (&*self.0).read_exact(&mut json)?;
        if start.lost_fds {
            return Err(rustix::io::Errno::MFILE.into());
        }

        IN_TRANSIT.set(start.fds.into());
        let message = serde_json::from_slice(&json);
        IN_TRANSIT.take();
        Ok(message?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn descriptors_arrive_in_their_own_fields() {
        let (a, b) = UnixStream::pair().map(|(a, b)| (Channel::new(a), Channel::new(b))).unwrap();
        let holding = |text: &str| {
            let (reader, mut writer) = io::pipe().unwrap();
            writer.write_all(text.as_bytes()).unwrap();
            Fd::from(reader)
        };
        a.send(&(holding("one"), None::<Fd>, Some(holding("two")))).unwrap();
        a.send(&true).unwrap();
        let (one, none, two): (Fd, Option<Fd>, Option<Fd>) = b.receive().unwrap();
        let read = |fd: Fd| io::read_to_string(std::fs::File::from(fd.0)).unwrap();
        assert_eq!((read(one), none.is_none(), read(two.unwrap())), ("one".into(), true, "two".into()));
        assert!(b.receive::<Fd>().is_err());
        drop(a);
        assert_eq!(b.receive::<bool>().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
