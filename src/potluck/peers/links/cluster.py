"""The link inside a trusted cluster: `torch.distributed` under torchrun. It is not encrypted.

One timeout closes a whole gloo group, so each connection is a group of two. The job's store carries only
each peer's notice: that it lives, whom it wants, and the number of the group that it offers each of them.
"""

import json
import os
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from potluck import torch_private
from potluck.peers.links.interface import Probed
from potluck.peers.links.threaded import Stream, ThreadedLink
from potluck.peers.protocol.wire import CHUNK, BadMessage

_PREFIX = 8  # gloo does not say how much arrived, so a chunk begins with its length, or with -1 to hang up.
_POST_EVERY, _PATIENCE = 0.2, 2.0  # Seconds between a peer's notices, and to wait for its next.


def cluster_place() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if it is part of a distributed job."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


def job_store() -> dist.Store:
    return torch_private.default_store() if dist.is_initialized() else next(dist.rendezvous("env://"))[0]


class ClusterLink(ThreadedLink):
    def __init__(self, store: dist.Store, me: int, limit: int, timeout: float) -> None:
        # Every rank counts its own runs, so that a job may train more than once.
        store = dist.PrefixStore(f"potluck-peers/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._store: Any = dist.PrefixStore(f"run-{store.add(f'runs/{me}', 1)}", store)
        self._calls: dict[int, int] = {}  # The number of the last group with each peer.
        self._notices: dict[int, dict[str, Any]] = {}  # The latest of each peer that lives.
        self._posting = threading.Lock()
        super().__init__(me, limit, timeout)
        self._post()
        self.spawn(self._keep_posting)

    def probe(self, peer: int) -> Probed:
        """A dead peer's notice stays in the store, so only a notice that is seen to change shows life."""
        first = notice = self._notice(peer)
        deadline = time.monotonic() + min(self.timeout, _PATIENCE)
        while notice is not None and not notice["left"]:
            if notice != first:
                self._notices[peer] = notice
                return Probed(peer, alive=True, wants_us=self.me in notice["wants"])
            if time.monotonic() > deadline or self.closed.wait(_POST_EVERY / 2):
                break
            notice = self._notice(peer)
        return Probed(peer, alive=False, problem="not started" if notice is None else "")

    def connect(self, peer: int) -> None:
        if self.me < peer:
            self._calls[peer] = self._calls.get(peer, 0) + 1
            self._post()
        elif (call := self._notices[peer]["calls"].get(str(self.me), 0)) > self._calls.get(peer, 0):
            self._calls[peer] = call
        else:
            return
        name = f"{min(self.me, peer)}-{max(self.me, peer)}-{self._calls[peer]}"
        try:
            # A client of its own, since one that waits for a key holds up its other users.
            store = dist.PrefixStore(name, self._store.clone())
            group = _pair_group(store, int(self.me > peer), self.timeout)
        except RuntimeError:
            return
        stream = self.open_stream(peer)
        self.spawn(self._write, stream, group, int(peer > self.me))
        self._read(stream, group, int(peer > self.me))

    def release(self) -> None:
        self._post()

    def _notice(self, peer: int) -> dict[str, Any] | None:
        try:
            return json.loads(self._store.get(str(peer))) if self._store.check([str(peer)]) else None
        except RuntimeError:  # The job has ended, and its store with it.
            return None

    def _post(self) -> None:
        with self._posting:
            notice = {"wants": sorted(self.wanted), "calls": dict(self._calls), "left": self.closed.is_set()}
            try:
                self._store.set(str(self.me), json.dumps({**notice, "beat": time.monotonic()}))
            except RuntimeError:
                return

    def _keep_posting(self) -> None:
        while not self.closed.wait(_POST_EVERY):
            self._post()

    def _write(self, stream: Stream, group: Any, other: int) -> None:
        buffer = torch.empty(_PREFIX + CHUNK, dtype=torch.uint8, device="cpu")
        view = buffer.numpy().data
        try:
            for chunk in stream.outgoing():
                view[:_PREFIX] = len(chunk).to_bytes(_PREFIX, "little")
                view[_PREFIX : _PREFIX + len(chunk)] = chunk
                group.send([buffer[: _PREFIX + len(chunk)]], other, 0).wait()
            view[:_PREFIX] = (-1).to_bytes(_PREFIX, "little", signed=True)
            group.send([buffer[:_PREFIX]], other, 0).wait()
        except RuntimeError:
            stream.end("the connection broke")

    def _read(self, stream: Stream, group: Any, other: int) -> None:
        buffer = torch.empty(_PREFIX + CHUNK, dtype=torch.uint8, device="cpu")
        view = buffer.numpy().data
        try:
            # Even once the stream has ended, for the other end's send waits until we receive.
            while group.recv([buffer], other, 0).wait():
                size = int.from_bytes(view[:_PREFIX], "little", signed=True)
                if size < 0:
                    break
                if size > CHUNK:
                    stream.end(BadMessage("it sent an oversized chunk"))
                stream.feed(view[_PREFIX : _PREFIX + size])
            stream.end()
        except RuntimeError:
            stream.end("the connection broke, or was silent")


def _pair_group(store: dist.Store, rank: int, timeout: float) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    one_machine = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    if not one_machine or "GLOO_SOCKET_IFNAME" in os.environ:
        return gloo(store, rank, 2, timedelta(seconds=timeout))
    options = torch_private.gloo_options({"hostname": "127.0.0.1"}, timedelta(seconds=timeout), threads=1)
    return gloo(store, rank, 2, options)
