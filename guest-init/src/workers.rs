//! Threads that serve a listener, one for each connection.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use socket2::Socket;

/// A thread exits if this many others are already idle.
const MAX_IDLE: usize = 2;

struct Pool {
    listener: Socket,
    handle: fn(Socket) -> io::Result<()>,
    idle: AtomicUsize,
}

/// A thread is already waiting when a connection comes, so the host never waits for one to start.
pub fn serve(listener: Socket, handle: fn(Socket) -> io::Result<()>) {
    add_worker(&Arc::new(Pool { listener, handle, idle: AtomicUsize::new(0) }));
}

/// If the thread cannot be spawned, new connections wait for a busy one to finish.
fn add_worker(pool: &Arc<Pool>) {
    pool.idle.fetch_add(1, Ordering::SeqCst);
    let shared = pool.clone();
    if thread::Builder::new().spawn(move || work(&shared)).is_err() {
        pool.idle.fetch_sub(1, Ordering::SeqCst);
    }
}

fn work(pool: &Arc<Pool>) {
    let rejoin = |idle| (idle < MAX_IDLE).then_some(idle + 1);
    loop {
        let Ok((connection, _)) = pool.listener.accept() else {
            crate::system::wait_for_memory();
            continue;
        };
        if pool.idle.fetch_sub(1, Ordering::SeqCst) == 1 {
            add_worker(pool);
        }
        // The host sees any failure as its connection closing.
        let _ = (pool.handle)(connection);
        if pool.idle.fetch_update(Ordering::SeqCst, Ordering::SeqCst, rejoin).is_err() {
            return;
        }
    }
}
