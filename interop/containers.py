"""Compose's services as plain processes, so that their commands and files run unchanged.

Each has a network namespace on one bridge, its own mounts and host name, and Docker's DNS address.
"""

import ctypes
import os
import shlex
import socket
import struct
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from threading import Thread

from benchmarks.outcome import Json
from benchmarks.process import Process
from interop.namespace import run

_CLONE_NEWNET = 0x40000000
_DNS = "127.0.0.11"
_TYPE_A = b"\x00\x01"


class Network:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.addresses: dict[str, str] = {}
        self._folder = folder
        self._stack = stack
        self._serials = count(2)
        self._spaces: dict[str, str] = {}
        run("ip", "link", "add", "bridge0", "type", "bridge")
        run("ip", "address", "add", "10.89.0.1/24", "dev", "bridge0")
        run("ip", "link", "set", "bridge0", "up")
        (folder / "resolv.conf").write_text(f"nameserver {_DNS}\n")

    def start(self, name: str, service: Json, env: dict[str, str], volume: Path) -> Process:
        """At a new address each time. `volume` stands in for any named volume."""
        self._attach(name)
        mounts = {
            each["target"]: Path(each["source"]) if each["type"] == "bind" else volume
            for each in service.get("volumes", ())
        }
        script = [f"hostname {name}", "mount -t tmpfs tmpfs /run"]
        for index, (target, source) in enumerate(mounts.items()):
            script += _mount(source, Path(target), f"/run/{index}")
        # Last, or an overlay on /etc would hide it.
        script += _mount(self._folder / "resolv.conf", Path("/etc/resolv.conf"), "/run/dns")
        if service.get("read_only"):
            script.append("mount -o remount,bind,ro /")
        script += [f"mount -t tmpfs tmpfs {path}" for path in service.get("tmpfs", ())]
        variables = [f"{key}={value}" for key, value in env.items()]
        script.append(shlex.join(["exec", "env", "-i", *variables, *service["command"]]))
        command = self.inside(name, "unshare", "--mount", "--uts", "sh", "-ec", "\n".join(script))
        process = Process(command, None, self._folder / f"{name}.{self._spaces[name]}.log")
        self._stack.callback(process.kill)
        return process

    def inside(self, name: str, *command: str) -> list[str]:
        return ["nsenter", f"--net=/run/netns/{self._spaces[name]}", *command]

    def _attach(self, name: str) -> None:
        serial = next(self._serials)
        space, address = f"net{serial}", f"10.89.0.{serial}"
        self._spaces[name], self.addresses[name] = space, address
        run("ip", "netns", "add", space)
        run("ip", "link", "add", space, "type", "veth", "peer", "name", "eth0", "netns", space)
        run("ip", "link", "set", space, "master", "bridge0", "up")
        run(*self.inside(name, "ip", "address", "add", f"{address}/24", "dev", "eth0"))
        for link in ("lo", "eth0"):
            run(*self.inside(name, "ip", "link", "set", link, "up"))
        sock = _socket_in(space)
        sock.bind((_DNS, 53))
        # In a thread, because the caller blocks on health checks of services that are asking.
        Thread(target=self._serve_dns, args=[sock], daemon=True).start()

    def _serve_dns(self, sock: socket.socket) -> None:
        while True:
            self._answer(sock)

    def _answer(self, sock: socket.socket) -> None:
        query, asker = sock.recvfrom(512)
        end = query.index(0, 12)  # of the name, after which come its type and class
        address = self.addresses.get(query[13:end].decode())
        records = []
        if address and query[end + 1 : end + 3] == _TYPE_A:
            records = [struct.pack("!HHHIH", 0xC00C, 1, 1, 600, 4) + socket.inet_aton(address)]
        head = struct.pack("!5H", 0x8180 if address else 0x8183, 1, len(records), 0, 0)
        sock.sendto(b"".join([query[:2], head, query[12 : end + 5], *records]), asker)


def _mount(source: Path, target: Path, scratch: str) -> list[str]:
    """A missing mount point is made in an overlay, so that the machine's files stay as they are."""
    steps = []
    if not target.exists():
        base = next(parent for parent in target.parents if parent.exists())
        layers = f"lowerdir={base},upperdir={scratch}/upper,workdir={scratch}/work"
        steps = [
            ["mkdir", "-p", f"{scratch}/upper", f"{scratch}/work"],
            ["mount", "-t", "overlay", "-o", layers, "overlay", str(base)],
            ["mkdir", "-p", str(target.parent)],
            ["mkdir" if source.is_dir() else "touch", str(target)],
        ]
    steps.append(["mount", "--bind", "-o", "ro", str(source), str(target)])
    return [shlex.join(step) for step in steps]


def _socket_in(space: str) -> socket.socket:
    """A socket stays in the namespace where it was made."""

    def enter(file: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(file, _CLONE_NEWNET):
            raise OSError(os.strerror(ctypes.get_errno()))

    with open("/proc/self/ns/net") as ours, open(f"/run/netns/{space}") as theirs:
        enter(theirs.fileno())
        try:
            return socket.socket(type=socket.SOCK_DGRAM)
        finally:
            enter(ours.fileno())
