"""What the tests' real peers run, and network namespaces to run them in."""

import ctypes
import os
import subprocess
import sys
import time
import uuid
from contextlib import closing

import pytest
import torch
from peers.problems import QUIET, Point, blobs, bowl, bowl_loss, classify, network, sgd

from potluck import peers
from potluck.cli.app import main
from potluck.peers.links.interface import Closed, Opened, Received
from potluck.peers.links.tls import TlsLink
from potluck.peers.protocol.wire import Kind, Message
from potluck.peers.roster import read_roster

LEARN = {"steps": 9, "batch_size": 8, "lr": 0.01, "local_steps": 2, "devices": "cpu", "verbose": False}


def learn(me, **site):
    """BatchNorm, dropout, AdamW4bit, and other starting weights at each peer."""
    return summary(peers.train(start_of(me), blobs(me), classify, **LEARN | site))


def start_of(me):
    torch.manual_seed(me)
    return network()


def summary(result):
    weights = {name: value.tolist() for name, value in result.model.state_dict().items()}
    return {"weights": weights, "losses": result.loss_history, "bytes_sent": result.bytes_sent}


def report_learning(report, me, site):
    report(learn(me, **site))


def learn_on(report, me, site, device):
    """One of two peers. Reports its device, its score on the other's class, and its weights."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Dropout(0.1), torch.nn.Linear(512, 4))
    options = LEARN | {"steps": 40, "eval_every": 40, "local_steps": 1, "devices": device}
    result = peers.train(model, blobs(me), classify, **options | site)
    inputs, labels = blobs(1 - me).tensors
    right = (result.model(inputs).argmax(1) == labels).float().mean().item()
    report((result.devices[0].device, right, summary(result)["weights"]))


def descend(report, me, site, options):
    """A quadratic. Reports each change of neighbours as a list of numbers, and last a dict.

    `signals` maps a step to a signal for itself, `pause` is (step, seconds), and from step 20 the peer
    dawdles while the file `dawdle` exists, so that the run outlasts whatever the test does meanwhile.
    """
    enter(options.pop("namespace", None))
    signals, pause, dawdle = (
        options.pop("signals", {}),
        options.pop("pause", (0, 0)),
        options.pop("dawdle", ""),
    )
    seen = []

    def on_step(record):
        if [record.neighbours] != seen[-1:]:
            seen.append(record.neighbours)
            report([int(name[5:]) for name in record.neighbours])
        if record.step in signals:
            os.kill(os.getpid(), signals.pop(record.step))
        if record.step == pause[0]:
            time.sleep(pause[1])
        if record.step >= 20 and os.path.exists(dawdle):
            time.sleep(0.5)

    options = QUIET | {"optimizer": sgd(0.2), "on_step": on_step} | site | options
    try:
        result = peers.train(Point, bowl(me), bowl_loss, **options)
    except KeyboardInterrupt as interrupt:
        result = interrupt.result
    facts = {"x": result.model.x.tolist(), "steps": len(result.loss_history), "changes": len(seen)}
    report(facts | {name: getattr(result, name) for name in ("stopped", "resumed_from", "absent")})


def descend_in_cluster(report, me, store, size, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=me, world_size=size)
    descend(report, me, {"topology": "ring"}, options)


def swap_one_message(report, me, site, namespace, size, timeout):
    """Both ends send `size` bytes at once. Reports the seconds until the other's came, or why it did not."""
    enter(namespace)
    with closing(TlsLink(read_roster(site["roster"]), me, site["key"], size, timeout)) as link:
        link.listen()
        link.seek({1 - me}, {1 - me})
        while True:
            link.wait(1)
            if isinstance(event := link.poll(), Opened):
                began = time.monotonic()
                event.connection.send(
                    Message(Kind.UPDATE, payload=torch.randint(256, (size,), dtype=torch.uint8))
                )
            elif isinstance(event, Received | Closed):
                report(time.monotonic() - began if isinstance(event, Received) else str(event.reason))


def command(report, folder, *arguments):
    """Run the command in a child that already has torch loaded. Reports its status, output and errors."""
    os.chdir(folder)
    names = [f".{os.getpid()}.{stream}" for stream in ("out", "err")]
    with open(names[0], "w+") as sys.stdout, open(names[1], "w+") as sys.stderr:
        sys.argv = ["potluck", *map(str, arguments)]
        with pytest.raises(SystemExit) as ended:
            main()
        sys.stdout.seek(0), sys.stderr.seek(0)
        report((ended.value.code or 0, sys.stdout.read(), sys.stderr.read()))
    os._exit(0)


def enter(namespace):
    if namespace:
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


class Hosts:
    """Network namespaces on a bridge in another. Nothing is added to the machine's own network."""

    def __init__(self, count):
        prefix = f"potluck-{uuid.uuid4().hex[:8]}"
        self.names, self._hub = [f"{prefix}-{host}" for host in range(count)], f"{prefix}-hub"
        self.addresses = [f"10.77.0.{host + 1}" for host in range(count)]

    def build(self):
        self._run(f"ip netns add {self._hub}")
        self._run(f"ip -n {self._hub} link add name hub up type bridge")
        for host, (name, address) in enumerate(zip(self.names, self.addresses, strict=True)):
            self._run(f"ip netns add {name}")
            self._run(f"ip -n {name} link add name eth0 up type veth peer name port{host} netns {self._hub}")
            self._run(f"ip -n {name} address add {address}/24 dev eth0")
            self._run(f"ip -n {self._hub} link set dev port{host} master hub up")

    def filter(self, loss=0, apart=()):
        """Lose `loss` percent of packets, and all between the hosts in `apart` and the others."""
        for host, name in enumerate(self.names):
            rules = [f"numgen random mod 100 < {loss} drop"] * bool(loss)
            rules += [
                f"ip saddr {address} drop"
                for other, address in enumerate(self.addresses)
                if (other in apart) != (host in apart)
            ]
            chain = "; ".join(["type filter hook input priority 0", *rules])
            self._run(
                f"ip netns exec {name} nft -f -", f"flush ruleset\ntable ip f {{ chain c {{ {chain}; }}; }}\n"
            )

    def limit(self, rate):
        for name in self.names:
            self._run(
                f"ip netns exec {name} tc qdisc add dev eth0 root tbf rate {rate} burst 32kb latency 200ms"
            )

    def close(self):
        for name in (*self.names, self._hub):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    @staticmethod
    def _run(command, text=None):
        subprocess.run(command.split(), input=text, text=True, check=True)
