"""One peer, as the training loop's strategy: it joins, steps and exchanges, and at the end averages.

Its methods are generators that yield wherever they would wait. So the same code serves a real process, which
then sleeps on its link, and a simulation, which takes the next peer's turn.
"""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.optim import SparseAdam

from potluck.devices.sizes import format_size
from potluck.distributed.process_group import ProcessGroup
from potluck.errors import Error
from potluck.peers.algorithm.averaging import Averaging
from potluck.peers.algorithm.flat import SharedState, frozen_digest
from potluck.peers.algorithm.gossip import Gossip
from potluck.peers.algorithm.topologies import Topology
from potluck.peers.links.interface import Link
from potluck.peers.protocol.joining import LAYER_SETTINGS, Joining
from potluck.peers.protocol.mesh import Contact, Mesh, log
from potluck.peers.protocol.news import News
from potluck.peers.protocol.wire import BadMessage, Kind, Message
from potluck.peers.site.architecture import layer_settings, layers
from potluck.peers.site.hyperparameters import Hyperparameters
from potluck.peers.site.options import Options
from potluck.peers.site.records import PeerResult, PeerStep
from potluck.training.evaluation import sum_held_out
from potluck.training.loop import Loop
from potluck.training.metrics import Sums
from potluck.training.models import way_home, without_same
from potluck.training.observer import Observer
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.records import StepRecord
from potluck.training.replicas.opening import open_replica
from potluck.training.step import StepTotals, TrainingStep
from potluck.training.strategy import Restart, Stopped, Strategy, Turns
from potluck.training.task import MismatchError, TrainingTask


class Peer(Strategy):
    """Call `resume`, then `attach`, then drive `run`."""

    def __init__(self, task: TrainingTask, device: str, options: Options, observer: Observer) -> None:
        assert task.peer and task.settings.steps
        self._task, self._name, self._steps = task, task.peer, task.settings.steps
        self._options, self._observer, self._console = options, observer, observer.console
        self._frozen_digest: str | None = frozen_digest(task.model)  # Quick while they are a file's mapping.
        self._bring_home = way_home(task.model)
        if task.checkpoints is not None:
            task.note_base()
        self.replica = open_replica(task.model, task.loss_fn, task.settings, device, on_host=True)
        self.step = TrainingStep(task, self.replica, WorkerLayout((device,)), ProcessGroup(), self._update)
        self._hyperparameters = Hyperparameters(self.replica)
        self._samples = len(task.data) if options.weighting == "samples" else 0  # 0: peers weigh alike.
        self._joined, self._jumps = False, 0
        self._distance = 0.0  # To the neighbours, just before the final average.
        self._neighbours: tuple[str, ...] = ()  # Those that it was linked with after its latest step.

    def resume(self) -> None:
        """Take up the newest checkpoint, if there is one."""
        self._state = SharedState(self.replica.model)
        start = self._task.saved_state()
        own = start.get("peer", {})
        if start and self._task.base.checksums.keys() & without_same(self.replica.model, start["model"]):
            self._frozen_digest = None  # The checkpoint brings other frozen weights.
        self._loop = Loop(self._task, self, start)
        self._progress = self._loop.progress
        self._resumed_from, self._bytes_before = self._progress.step, own.get("bytes_sent", 0)
        if self._progress.step > self._steps:
            raise MismatchError(
                f"The checkpoint in {self._task.settings.checkpoint_dir} is at step {self._progress.step}, "
                f"past steps={self._steps}. Ask for more steps, or name another folder."
            )
        # Whether the model is the final average, and the peers whose last weights that lacks.
        self._averaged = bool(own.get("averaged")) and self._progress.step == self._steps
        self._absent: tuple[str, ...] = tuple(own.get("absent", ())) if self._averaged else ()
        self._gossip = Gossip(self.replica.parameters, self._options)
        self.limit = max(self._gossip.codec.size, self._state.codec.size)  # The largest honest payload.

    def attach(self, link: Link, topology: Topology, names: Sequence[str], me: int, patient: bool) -> None:
        options, progress = self._options, self._progress
        shape = f"{list(names)} {topology.weights.round(decimals=12).tolist()}"
        terms = {
            "roster": f"{len(names)} peers with the digest {hashlib.sha256(shape.encode()).hexdigest()[:8]}",
            **{name: getattr(options, name) for name in ("algorithm", "bits", "local_steps", "weighting")},
            "adapt_first": options.adapt_first,
            **self._hyperparameters.terms(),
            "tensor layout": self._state.describe(self._frozen_digest),
            "layers": layers(self.replica.model),
            LAYER_SETTINGS: layer_settings(self.replica.model),
            "digests": options.digests(),
        }
        self._mesh = Mesh(link, topology, names, me, patient)
        self._mesh.handlers[Kind.UPDATE] = self._on_update
        self._news = News(self._mesh)
        self._joining = Joining(
            self._mesh, self._state, terms, options, self._steps, lambda: progress.step, self._jump
        )
        self._averaging = Averaging(self._mesh, self._news, self._state, self._samples)

    def run(self) -> Turns:
        """The training loop, begun again whenever this peer takes over a neighbour's step.

        An error is raised once the last good step is saved.
        """
        while not self._averaged:
            with suppress(Restart):
                yield from self._loop.run()
                break
        if error := self._observer.error or self._loop.error:
            raise error

    def join(self) -> Turns:
        if not self._joined:
            yield from self._until(self._may_start)
            self._joined = True

    def stopping(self) -> bool:
        return self._observer.stop_requested()

    def descend(self, number: int, places: range, save: bool) -> StepTotals:
        return self.step(number, places, [len(places)], False, save)

    def _update(self, scale: float) -> None:
        """Weigh this peer's gradient, add its edges' corrections, and let the optimizer step along that."""
        if not self._options.descends:
            return
        if self._samples:
            counts = [facts.samples for facts in self._news.facts if facts.samples]
            scale *= self._samples * len(counts) / sum(counts)
        if self._options.tracks:
            self._gossip.track(self._mesh.edges, scale)
            scale = 1.0
        if isinstance(self.replica.optimizer, SparseAdam):  # It refuses dense gradients, as tracked ones are.
            for parameter in self.replica.parameters:
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_sparse(1)
        self.replica.update(scale)

    def mix(self) -> Turns:
        if self._progress.step == self._options.exchange_from(self._progress.step, self._steps):
            yield from self._exchange()
        self._neighbours = tuple(self._mesh.names[contact.peer] for contact in self._mesh.linked)

    def _exchange(self) -> Turns:
        """Send the weights and tracked gradient on every edge, await those of the survivors, and mix."""
        began = time.perf_counter()
        yield from self._until(self._steady)
        ready = time.perf_counter()
        step = self._joining.exchanged = self._progress.step
        edges = {c: c.edge for c in self._mesh.linked if c.edge and c.edge.start <= step}
        try:
            payloads = self._gossip.publish(list(edges.values()))
        except FloatingPointError:
            raise Error(
                f"{self._name}'s update at step {step} is not finite, so it has left the run. No peer was "
                "sent such a value, and its checkpoints are intact. Check its data, lower the rate, or set "
                "max_norm=."
            ) from None
        for contact, payload in zip(edges, payloads, strict=True):
            self._mesh.send(contact, Message(Kind.UPDATE, step, payload=payload))
        del payloads

        def late() -> frozenset[int]:
            return frozenset(
                contact.peer for contact, edge in edges.items() if contact.open and not edge.inbox
            )

        sent = time.perf_counter()
        yield from self._until(lambda: not late(), late)
        received = time.perf_counter()
        self._gossip.mix([edge for contact, edge in edges.items() if contact.open])
        self.step.waiting += ready - began + received - sent
        self.step.exchanging += sent - ready + time.perf_counter() - received

    def finish(self) -> Turns:
        self._loop.check_weights()
        averaging = self._averaging
        self._distance = self._gossip.distance(self._mesh.edges)
        yield from self._until(lambda: (averaging.reached or self._steady()) and averaging.advance())
        self._note_average()

    def leave(self) -> None:
        self._mesh.leave()
        if self._averaging.reached:
            self._note_average()

    def _note_average(self) -> None:
        self._averaged = self._loop.unsaved = True
        self._absent = tuple(self._mesh.names[peer] for peer in self._averaging.absent)
        if lacking := ", ".join(self._absent):
            log.warning("%s ends with a model that lacks the last weights of %s.", self._name, lacking)

    def _heed_stop(self) -> None:
        if self.stopping():
            raise Stopped

    def _until(self, done: Callable[[], bool], late: Callable[[], frozenset[int]] | None = None) -> Turns:
        """Serve the network until `done`. After a while, name the peers that are `late`."""
        mesh, jumps = self._mesh, self._jumps
        patience = 3.0 if not mesh.running else 30.0
        remind_at = mesh.link.now() + patience
        while True:
            mesh.pump()
            self._joining.advance()
            self._news.announce(self._samples)
            self._news.advance()
            if self._jumps != jumps:
                raise Restart
            if done():
                return
            self._heed_stop()
            if mesh.link.now() > remind_at:
                peers = late() if late else mesh.neighbours - mesh.contacts.keys()
                text = f"{self._name} waits for {self._joining.describe(peers) or 'the others'}."
                self._console.say(text)
                log.info(text)
                remind_at += 30
            yield True

    def _steady(self) -> bool:
        """Whether no edge is being agreed or repaired, so that this peer may exchange."""
        return not self._joining.holding and self._mesh.settled

    def _may_start(self) -> bool:
        """To weigh by samples, peers that start together first wait to learn every peer's count."""
        if self._samples and not self._joining.joined_late and self._mesh.link.now() < self._joining.deadline:
            return self._steady() and all(facts.samples for facts in self._news.facts)
        return self._steady()

    def _on_update(self, contact: Contact, message: Message) -> None:
        edge = contact.edge
        if edge is None or message.step != edge.due or message.step > self._steps or len(edge.inbox) > 1:
            raise BadMessage(f"it repeated an update, or sent one out of turn (for step {message.step})")
        self._gossip.codec.check(message.payload)
        edge.inbox.append(message.payload)
        edge.due = self._options.exchange_from(edge.due + 1, self._steps)

    def _jump(self, step: int) -> None:
        """Go to the step of a neighbour, whose weights the model now has. Missed steps have the loss NaN."""
        progress, now = self._progress, self._progress.step
        self._hyperparameters.move_schedule(now, step)
        progress.losses = progress.losses[:step] + [math.nan] * (step - now)
        progress.evaluations = [record for record in progress.evaluations if record.step <= step]
        progress.position = step * self._task.settings.batch_size
        self._loop.unsaved |= step != now
        self._gossip.restart()
        self._jumps += 1

    @property
    def bytes_sent(self) -> int:
        return self._bytes_before + self._mesh.bytes_sent

    def held_out(self, data: Any) -> tuple[tuple[float, float], Sums]:
        return sum_held_out(self.replica, data, self._heed_stop)

    def metrics(self) -> dict[str, float]:
        distance = self._distance if self._averaged else self._gossip.distance(self._mesh.edges)
        return {"distance": distance, "bytes_sent": self.bytes_sent}

    def report(self, record: StepRecord) -> None:
        fields = vars(replace(record, shares=()))
        record = PeerStep(**fields, peer=self._name, neighbours=self._neighbours, bytes_sent=self.bytes_sent)
        shown = record
        if record.evaluation:
            metrics = dict(record.evaluation.metrics)
            metrics["MB sent"] = metrics.pop("bytes_sent") / 1e6
            shown = replace(record, evaluation=replace(record.evaluation, metrics=metrics))
        with self._observer.catching():
            self._console.step(shown)
            if self._observer.on_step:
                self._observer.on_step(record)

    def state(self) -> dict[str, Any]:
        return {
            "peer": {"bytes_sent": self.bytes_sent, "averaged": self._averaged, "absent": [*self._absent]}
        }

    def result(self) -> PeerResult:
        summary = self.step.summary(self.replica.optimizer_bytes(), self.replica.fallbacks)
        with suppress(OSError):  # A closed terminal or pipe must not cost the result.
            self._console.summary([summary])
            self._console.say(
                f"{self._name} sent {format_size(self.bytes_sent)} in {self._progress.step} steps"
            )
        return PeerResult(
            model=self._bring_home().eval(),
            loss_history=self._progress.losses,
            eval_history=self._progress.evaluations,
            optimizer_bytes=summary.optimizer_bytes,
            devices=(summary,),
            stopped=not self._averaged,
            resumed_from=self._resumed_from,
            peer=self._name,
            bytes_sent=self.bytes_sent,
            absent=self._absent,
        )
