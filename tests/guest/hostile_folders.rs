//! `diff` and `sync` against a guest that says whatever it likes. It stands where a real guest's connection
//! arrives, at the socket of a running workspace, since a real init cannot be made to say these things.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::{fs, thread};

use microagent_tests::{Finished, Sandbox, scaled};
use protocol::agent::AgentRequest;
use protocol::folder::{Entry, Kind, Look, Seen};
use protocol::frame::{self, Frame, Receiver, Stream};

use crate::folders::LISTING;

type Wire<'a> = BufWriter<&'a UnixStream>;

fn entry(wire: &mut Wire<'_>, name: impl Into<Vec<u8>>, kind: Kind) -> io::Result<()> {
    frame::send(wire, &Seen::Entry(Entry { name: name.into(), kind, mode: 0o644, mark: (0, 0) }))
}

/// A number of chunks that `.gitignore` has too. It is otherwise empty.
const ENDLESS_IGNORE_FILE: usize = usize::MAX - 1;

/// Syncs `w` while `list` answers for each of its folders, and each file holds `chunks` of 64 KiB.
fn sync_with(
    sandbox: &Sandbox,
    chunks: usize,
    list: impl Fn(&mut Wire<'_>, &[u8]) -> io::Result<()> + Sync,
) -> Finished {
    let (socket, aside) = (sandbox.state().join("workspaces/w/control.sock"), sandbox.path("real.sock"));
    fs::rename(&socket, &aside).unwrap();
    let listener = UnixListener::bind(&socket).unwrap();
    let answer = || {
        let (stream, mut len) = (listener.accept()?.0, [0; 4]);
        (&stream).read_exact(&mut len)?;
        (&stream).read_exact(&mut vec![0; u32::from_le_bytes(len) as usize])?;
        let (mut frames, mut wire) = (Receiver::new(&stream), BufWriter::new(&stream));
        frames.message::<AgentRequest>()?;
        while let Some(Frame::Message(looks)) = frames.receive::<Vec<Look>>()? {
            for look in looks {
                match look {
                    Look::List(path) => list(&mut wire, &path)?,
                    Look::Flush => {}
                    Look::Read(path) if path.ends_with(b".gitignore") && chunks != ENDLESS_IGNORE_FILE => {}
                    Look::Read(_) => (0..chunks)
                        .try_for_each(|_| frame::send_data(&mut wire, Stream::Stdout, &[1; 64 << 10]))?,
                    other => panic!("a sync asked for {other:?}"),
                }
                frame::send(&mut wire, &Seen::End)?;
            }
            wire.flush()?;
        }
        io::Result::Ok(())
    };
    let finished = thread::scope(|scope| {
        scope.spawn(answer);
        // A host that took in all that it was sent would die of these limits.
        let mut sync = sandbox.program("sh");
        sync.args(["-c", "ulimit -d 500000; ulimit -f 200000; exec \"$0\" sync w"])
            .arg(microagent_tests::program());
        sandbox.start(&mut sync).finish()
    });
    fs::rename(aside, socket).unwrap();
    finished
}

#[test]
fn a_hostile_guest_changes_nothing_outside_the_folder_and_cannot_exhaust_the_host() {
    let sandbox = Sandbox::ready();
    sandbox.on_host(
        "mkdir -p home/p/dir home/outside; echo own > home/outside/file; echo old > home/p/dir/file",
    );
    sandbox.create("w", "-v home/p:/p --size-mib 16");
    sandbox.cli("start w").json(0);
    let listing = |folder: &str| sandbox.on_host(&format!("cd {folder}; {LISTING}"));
    let (all, outside, victim) =
        (listing("home"), listing("home/outside"), sandbox.path("home/outside").display().to_string());
    let refused = |finished: Finished, why: &str| {
        finished.failed(1, &["policy_denied", why]);
        assert!(!finished.stderr.contains("\\u001b"));
        assert_eq!(listing("home"), all);
    };

    for name in [
        "..",
        ".",
        "",
        "../outside/file",
        &format!("{victim}/file"),
        "dir/../../x\x1b[2J",
        "a\0b",
        &"n".repeat(256),
    ] {
        refused(sync_with(&sandbox, 1, |wire, _| entry(wire, name, Kind::File(1))), "is not a file's name");
    }
    let link = || Kind::Symlink(victim.clone().into());
    let twice = |wire: &mut Wire<'_>, _: &[u8]| {
        entry(wire, "x", link()).and_then(|()| entry(wire, "x", Kind::Folder))
    };
    refused(sync_with(&sandbox, 1, twice), "out of order");
    refused(sync_with(&sandbox, 1, |wire, _| entry(wire, "d", Kind::Folder)), "too deep");
    refused(
        sync_with(&sandbox, 1, |wire, _| entry(wire, "f", Kind::File(u64::MAX))),
        "larger than their disk",
    );
    refused(
        sync_with(&sandbox, usize::MAX, |wire, _| entry(wire, "f", Kind::File(1))),
        "larger than their disk",
    );
    refused(sync_with(&sandbox, ENDLESS_IGNORE_FILE, |_, _| Ok(())), "larger than their disk");
    let endless = |wire: &mut Wire<'_>, kind: fn() -> Kind| {
        (0u64..).try_for_each(|n| entry(wire, format!("{n:020}"), kind()))
    };
    refused(
        sync_with(&sandbox, 0, |wire, _| endless(wire, || Kind::Symlink(vec![b'x'; 4000]))),
        "more than about",
    );
    for _ in 0..scaled(0, 1) {
        refused(sync_with(&sandbox, 0, |wire, _| endless(wire, || Kind::Folder)), "more than about");
        // Nothing is kept of what is in git's folder, so only the count ends this.
        let in_git = |wire: &mut Wire<'_>, path: &[u8]| match path {
            b"" => entry(wire, ".git", Kind::Folder),
            _ => endless(wire, || Kind::File(0)),
        };
        refused(sync_with(&sandbox, 0, in_git), "more than 2000000 entries");
    }

    // A folder cannot become a link to elsewhere, and nothing is written through one that the host has made.
    sync_with(&sandbox, 1, |wire, _| entry(wire, "dir", link())).json(1);
    assert_eq!(listing("home"), all);
    sandbox.on_host(&format!("rm -r home/p/dir; ln -s {victim} home/p/dir"));
    sync_with(&sandbox, 1, |wire, _| entry(wire, "dir", link())).json(0);
    assert_eq!(fs::read_link(sandbox.path("home/p/dir")).unwrap(), sandbox.path("home/outside"));
    let through = |wire: &mut Wire<'_>, path: &[u8]| match path {
        b"" => entry(wire, "dir", Kind::Folder),
        _ => entry(wire, "file", Kind::File(1)),
    };
    sync_with(&sandbox, 1, through).json(0);
    assert_eq!((listing("home/outside"), sandbox.read("home/p/dir/file").len()), (outside, 64 << 10));
}
