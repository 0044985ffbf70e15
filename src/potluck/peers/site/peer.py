"""One peer's run: join, then step and exchange, then average.

The run is a generator that yields wherever it would wait. So the same code serves a real process, which then
sleeps on its link, and a simulation, which takes the next peer's turn.
"""

import hashlib
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

from potluck.devices.sizes import format_size
from potluck.peers.algorithm.averaging import Averaging
from potluck.peers.algorithm.flat import SharedState
from potluck.peers.algorithm.gossip import Gossip
from potluck.peers.algorithm.topologies import Topology
from potluck.peers.links.interface import Link
from potluck.peers.protocol.joining import Joining
from potluck.peers.protocol.mesh import Contact, Mesh, log
from potluck.peers.protocol.news import News
from potluck.peers.protocol.wire import BadMessage, Kind, Message
from potluck.peers.site.learner import Learner
from potluck.peers.site.options import Options
from potluck.peers.site.records import PeerResult, PeerStep
from potluck.training.observer import Observer
from potluck.training.records import DeviceSummary, EvalRecord

Turns = Generator[bool, None, None]  # Yields True when blocked, and False to let others have a turn.


class _Stopped(Exception):
    pass


class _Jumped(Exception):
    """The peer took over a neighbour's step and weights while it waited."""


class Peer:
    def __init__(self, learner: Learner, options: Options, observer: Observer) -> None:
        self._learner, self._options, self._observer = learner, options, observer
        self._console = observer.console
        self._state = SharedState(learner.replica.model)
        learner.resume()
        self._gossip = Gossip(learner.replica.parameters, options)
        self.limit = max(self._gossip.codec.size, self._state.codec.size)  # The largest honest payload.
        learner.combine = self._combine if options.descends else None
        self._jumps = 0
        self._distance = 0.0
        self._saved = learner.step
        self._taken, self._computing, self._exchanging, self._waiting = (
            0,
            0.0,
            0.0,
            0.0,
        )  # Steps, then seconds.

    def attach(self, link: Link, topology: Topology, names: Sequence[str], me: int) -> None:
        learner, options = self._learner, self._options
        shape = f"{list(names)} {topology.weights.round(decimals=12).tolist()}"
        terms = {
            "roster": f"{len(names)} peers with the digest {hashlib.sha256(shape.encode()).hexdigest()[:8]}",
            **{name: getattr(options, name) for name in ("algorithm", "bits", "local_steps", "weighting")},
            "adapt_first": options.adapt_first,
            **learner.terms(),
            "tensor layout": self._state.describe(),
        }
        self._samples = learner.samples if options.weighting == "samples" else 0
        self._mesh = Mesh(link, topology, names, me)
        self._mesh.handlers[Kind.UPDATE] = self._on_update
        self._news = News(self._mesh)
        self._joining = Joining(
            self._mesh, self._state, terms, options, learner.steps, lambda: learner.step, self._jump
        )
        self._averaging = Averaging(self._mesh, self._news, self._state, self._samples)

    def run(self) -> Turns:
        learner = self._learner
        if learner.averaged and learner.step == learner.steps:
            return
        started = False
        try:
            while True:
                try:
                    if not started:
                        yield from self._until(self._may_start)
                        started = True
                        learner.start_clock()
                        if not learner.progress.evaluations:
                            self._evaluate()
                            self._heed_stop()
                    return (yield from self._train())
                except _Jumped:
                    continue
        except _Stopped:
            self._mesh.leave()  # First, so that no neighbour waits for the disk.
            if self._saved != learner.step or self._averaging.reached:
                self._note_average()
                self._save()

    def _train(self) -> Turns:
        learner, last = self._learner, None
        while learner.step < learner.steps:
            began, rate = time.perf_counter(), learner.replica.lr
            count = learner.take_step()
            self._taken, self._computing = self._taken + 1, self._computing + time.perf_counter() - began
            if learner.step == self._options.exchange_from(learner.step, learner.steps):
                yield from self._exchange()
            last = self._record(time.perf_counter() - began, count, rate)
            if learner.step < learner.steps:
                self._report(last, evaluate=learner.evaluation_due())
                if learner.checkpoint_due():
                    self._save()
                yield False
                self._heed_stop()
        if name := learner.replica.spoiled():
            raise learner.diverged(name, learner.step)
        self._distance = self._gossip.distance(self._mesh.edges)
        yield from self._until(
            lambda: (self._averaging.reached or self._steady()) and self._averaging.advance()
        )
        self._note_average()
        try:
            if last is None:
                self._evaluate()
            else:
                self._report(replace(last, bytes_sent=self.bytes_sent), evaluate=True)
        finally:
            self._save()

    def _note_average(self) -> None:
        learner = self._learner
        learner.averaged = self._averaging.reached
        learner.absent = tuple(self._mesh.names[peer] for peer in self._averaging.absent)
        if learner.absent:
            lacking = ", ".join(learner.absent)
            log.warning("%s ends with a model that lacks the last weights of %s.", learner.name, lacking)

    def _heed_stop(self) -> None:
        if self._observer.stop_requested():
            raise _Stopped

    def _combine(self, scale: float) -> None:
        if self._samples:
            counts = [facts.samples for facts in self._news.facts if facts.samples]
            scale *= self._samples * len(counts) / sum(counts)
        if self._options.tracks:
            self._gossip.track(self._mesh.edges, scale)
        elif scale != 1:
            for parameter in self._learner.replica.parameters:
                if parameter.grad is not None:
                    parameter.grad *= scale

    def _exchange(self) -> Turns:
        """Send x and y on every edge, wait for the same from each that survives, and mix."""
        began = time.perf_counter()
        yield from self._until(self._steady)
        ready = time.perf_counter()
        step = self._joining.exchanged = self._learner.step
        edges = {c: c.edge for c in self._mesh.linked if c.edge and c.edge.start <= step}
        try:
            payloads = self._gossip.publish(list(edges.values()))
        except FloatingPointError:
            raise self._learner.diverged("update", step) from None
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
        self._waiting += ready - began + received - sent
        self._exchanging += sent - ready + time.perf_counter() - received

    def _until(self, done: Callable[[], bool], late: Callable[[], frozenset[int]] | None = None) -> Turns:
        """Serve the network until `done`."""
        mesh, jumps = self._mesh, self._jumps
        patience = 3.0 if not mesh.running else 30.0
        remind_at = mesh.link.now() + patience
        while True:
            mesh.pump()
            self._joining.advance()
            self._news.announce(self._samples)
            self._news.advance()
            if self._jumps != jumps:
                raise _Jumped
            if done():
                return
            self._heed_stop()
            if mesh.link.now() > remind_at:
                peers = late() if late else mesh.neighbours - mesh.contacts.keys()
                text = f"{self._learner.name} waits for {self._joining.describe(peers) or 'the others'}."
                self._console.say(text)
                log.info(text)
                remind_at += 30
            yield True

    def _steady(self) -> bool:
        return not self._joining.holding and self._mesh.settled

    def _may_start(self) -> bool:
        if self._samples and not self._joining.joined_late and self._mesh.link.now() < self._joining.deadline:
            return self._steady() and all(facts.samples for facts in self._news.facts)
        return self._steady()

    def _on_update(self, contact: Contact, message: Message) -> None:
        edge = contact.edge
        if (
            edge is None
            or message.step != edge.due
            or message.step > self._learner.steps
            or len(edge.inbox) > 1
        ):
            raise BadMessage(f"it repeated an update, or sent one out of turn (for step {message.step})")
        self._gossip.codec.check(message.payload)
        edge.inbox.append(message.payload)
        edge.due = self._options.exchange_from(edge.due + 1, self._learner.steps)

    def _jump(self, step: int) -> None:
        self._learner.jump(step)
        self._gossip.restart()
        self._jumps += 1

    @property
    def bytes_sent(self) -> int:
        return self._learner.bytes_before + self._mesh.bytes_sent

    def _record(self, duration: float, count: float, rate: float) -> PeerStep:
        learner = self._learner
        return PeerStep(
            step=learner.step,
            steps=learner.steps,
            loss=learner.progress.losses[-1],
            seconds=learner.seconds(),
            duration=duration,
            samples=learner.settings.batch_size,
            count=count,
            lr=rate,
            peer=learner.name,
            neighbours=tuple(self._mesh.names[contact.peer] for contact in self._mesh.linked),
            bytes_sent=self.bytes_sent,
        )

    def _evaluate(self) -> EvalRecord | None:
        """None if a stop cut it short: a peer that is asked to leave does not finish a long evaluation."""
        learner = self._learner
        distance = self._distance if learner.averaged else self._gossip.distance(self._mesh.edges)
        try:
            return learner.evaluate(self._heed_stop, distance=distance, bytes_sent=self.bytes_sent)
        except _Stopped:
            return None

    def _report(self, record: PeerStep, evaluate: bool) -> None:
        shown = record
        if evaluate and (evaluation := self._evaluate()):
            record = replace(record, evaluation=evaluation)
            metrics = dict(evaluation.metrics)
            metrics["MB sent"] = metrics.pop("bytes_sent") / 1e6
            shown = replace(record, evaluation=replace(evaluation, metrics=metrics))
        self._console.step(shown)
        if self._observer.on_step:
            self._observer.on_step(record)

    def _save(self) -> None:
        self._learner.save(self.bytes_sent)
        self._saved = self._learner.step

    def result(self) -> PeerResult:
        learner = self._learner
        replica, samples = learner.replica, self._taken * learner.settings.batch_size
        times = self._computing, self._exchanging, self._waiting
        summary = DeviceSummary(learner.device, samples, *times, replica.optimizer_bytes(), replica.fallbacks)
        self._console.summary([summary])
        self._console.say(f"{learner.name} sent {format_size(self.bytes_sent)} in {learner.step} steps")
        return PeerResult(
            model=learner.replica.model.cpu().eval(),
            loss_history=learner.progress.losses,
            eval_history=learner.progress.evaluations,
            optimizer_bytes=summary.optimizer_bytes,
            devices=(summary,),
            stopped=not (learner.averaged and learner.step == learner.steps),
            resumed_from=learner.resumed_from,
            peer=learner.name,
            bytes_sent=self.bytes_sent,
            absent=learner.absent,
        )
