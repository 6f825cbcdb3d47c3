"""Uses the kernel features that real programs lean on."""

import multiprocessing
import os
import socket
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

with ThreadPoolExecutor(4) as pool:
    print("threads", sum(pool.map(lambda n: n * n, range(4))))

print("subprocess", subprocess.check_output(["git", "--version"], text=True).split()[0], flush=True)

database = sqlite3.connect("/var/test.db")
(mode,) = database.execute("pragma journal_mode=wal").fetchone()
database.executescript("create table t(n); insert into t values (40), (2);")
print("sqlite", mode, *sqlite3.connect("/var/test.db").execute("select sum(n) from t").fetchone(), flush=True)

shared = SharedMemory(create=True, size=16)
assert os.path.exists(f"/dev/shm/{shared.name}")
child = multiprocessing.get_context("fork").Process(target=shared.buf.__setitem__, args=(0, 99))
child.start()
child.join()
print("shared memory", shared.buf[0])
shared.close()
shared.unlink()

# A workload can reach neither the host's control port nor init's own.
results = [socket.socket(socket.AF_VSOCK).connect_ex(address) for address in [(2, 1), (3, 2), (1, 2)]]
print("vsock", "refused" if all(results) else results)
