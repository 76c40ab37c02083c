"""Works on many NFS mounts at once, and prints as JSON what came of each.

The arguments are a JSON list of [source, options], and a limit in seconds. One
process does it all, with mount(2), because starting programs is most of what an
emulated guest spends.
"""
import concurrent.futures
import ctypes
import errno
import json
import os
import sys
import tempfile
import time

libc = ctypes.CDLL(None, use_errno=True)
contents = {name: open("/share/" + name, "rb").read() for name in ("large", "small")}


class Wrong(Exception):
    """The client gave a wrong answer and no error."""


def check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def write(path, data, flags=0):
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
    try:
        while data:
            data = data[os.write(fd, data):]
        os.fsync(fd)
    finally:
        os.close(fd)


def read(path, want, flags=0):
    """What is returned must be right, even if a later read fails."""
    fd = os.open(path, os.O_RDONLY | flags)
    try:
        at = 0
        while piece := os.read(fd, 1 << 20):
            if piece != want[at:at + len(piece)]:
                raise Wrong(f"wrong bytes in {len(piece)} from offset {at}")
            at += len(piece)
        if at != len(want):
            raise Wrong(f"the file ended after {at} bytes")
    finally:
        os.close(fd)


def count(folder, want):
    if len(set(os.listdir(folder))) != want:
        raise Wrong("wrong listing")


def work(source, options, outcome):
    at = tempfile.mkdtemp()
    large, small = contents["large"], contents["small"]
    began = time.monotonic()

    def step(name, function, *args):
        outcome["Unfinished"] = name
        try:
            function(*args)
            return True
        except OSError as e:
            outcome["Failed"].append(name + ":" + errno.errorcode[e.errno])
        except Wrong as e:
            outcome["Wrong"].append(f"{name}: {e}")
        return False

    if not step("mount", lambda: check(libc.mount(source.encode(), at.encode(), b"nfs", 0, options.encode()))):
        return
    step("write", write, at + "/write", large)
    step("direct-write", write, at + "/direct-write", large, os.O_DIRECT)
    step("small-write", write, at + "/small-write", small)
    step("direct-read", read, at + "/large", large, os.O_DIRECT)
    step("read", read, at + "/large", large)
    step("small-read", read, at + "/small", small)
    step("rename", os.rename, at + "/old", at + "/new")
    step("list", count, at + "/folder", 40)
    with open("/proc/self/mountstats") as stats:
        ours = stats.read().split(f" mounted on {at} ")[1]
    outcome["Connects"] = int(ours.split("xprt:")[1].split()[3])
    step("umount", lambda: check(libc.umount(at.encode())))
    outcome.update(Unfinished="", Seconds=round(time.monotonic() - began))


mounts = json.loads(sys.argv[1])
outcomes = [{"Failed": [], "Wrong": [], "Unfinished": "start"} for _ in mounts]
pool = concurrent.futures.ThreadPoolExecutor(20)
jobs = [pool.submit(work, *mount, outcome) for mount, outcome in zip(mounts, outcomes)]
for job in concurrent.futures.wait(jobs, float(sys.argv[2])).done:
    job.result()
print(json.dumps(outcomes), flush=True)
os._exit(0)  # waits for no thread that is stuck
