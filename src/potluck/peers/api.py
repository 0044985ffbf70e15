"""`peers.train` and `peers.simulate`."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import nn

from potluck.distributed.interrupts import TERMINATIONS, deferred_interrupt
from potluck.peers.algorithm import topologies
from potluck.peers.links.cluster import ClusterLink, cluster_place, job_store
from potluck.peers.links.threaded import ThreadedLink
from potluck.peers.links.tls import TlsLink, check_identity
from potluck.peers.roster import Roster, read_roster, split_address
from potluck.peers.site.records import PeerResult
from potluck.peers.site.setup import PeerSetup, make_setup
from potluck.peers.site.simulation import Simulation, numbered
from potluck.training.failures import with_result
from potluck.training.loss import LossFn
from potluck.training.models import own_model
from potluck.training.randomness import working_on

Model = nn.Module | Callable[[], nn.Module]


def train(
    model: Model,
    data: Any,
    loss_fn: LossFn | None = None,
    *,
    roster: str | os.PathLike[str] | None = None,
    name: str | None = None,
    key: str | os.PathLike[str] | None = None,
    listen: str | None = None,
    topology: Any = None,
    **options: Any,
) -> PeerResult:
    """Train as one peer, on `data` that never leaves this process, and end with all the peers' model.

    Between sites give `roster`, this site's `name` in it, and its `key` file. Under torchrun give `topology`.
    The options are `potluck.train`'s, without `epochs` and `shares`, and `algorithm`, `bits`, `local_steps`,
    `weighting`, `adapt_first`, `eval_samples`, `timeout`, `wait` and `must_match`.

    >>> result = train(  # doctest: +SKIP
    ...     model, data, loss_fn, roster="roster.toml", name="lab-a", key="lab-a.key", steps=1000
    ... )
    """
    setup = make_setup(**options)
    if len(setup.devices) > 1:
        raise ValueError(f"A peer trains on one device, and {len(setup.devices)} were given. Name one.")
    if roster is not None:
        if topology is not None:
            raise ValueError("The roster holds the topology. Leave topology= out.")
        if name is None or key is None:
            raise ValueError("With roster=, give this site's name= in it, and its key= file.")
        sites = check_site(roster, name, key, listen)
        me, names, graph = sites.index(name), sites.names, sites.topology
    elif (place := cluster_place()) is None or any(value is not None for value in (name, key, listen)):
        raise ValueError(
            "Give roster=, name= and key=; or run under torchrun, with topology= alone. "
            "To try peers in one process, use peers.simulate."
        )
    else:
        me, names = place[0], numbered(place[1])
        graph = topologies.topology("ring" if topology is None else topology, place[1])
    with _run(setup) as finish, ExitStack() as stack:
        owned = own_model(model, setup.settings.seed)
        stack.enter_context(working_on(device := setup.device_for(owned, 0)))
        peer = setup.build(
            stack,
            owned,
            data,
            loss_fn,
            name=names[me],
            device=device,
            subfolder="" if roster else names[me],
            quiet=roster is None and me > 0,
        )
        link: ThreadedLink
        if key is not None:
            link = stack.enter_context(
                closing(tls := TlsLink(sites, me, key, peer.limit, setup.options.timeout))
            )
            tls.listen(listen)
        else:
            link = stack.enter_context(
                closing(ClusterLink(job_store(), me, peer.limit, setup.options.timeout))
            )
        peer.attach(link, graph, names, me, patient=roster is not None)
        with setup.observer.catching():
            for blocked in peer.run():
                if blocked:
                    link.wait(0.1)
        return finish(peer.result())


def check_site(
    roster: str | os.PathLike[str], name: str, key: str | os.PathLike[str], listen: str | None
) -> Roster:
    """The roster, if this machine can take part in it as `name`."""
    sites = read_roster(roster)
    check_identity(sites.sites[sites.index(name)], key)
    if listen is not None:
        split_address(listen)
    return sites


def simulate(
    model: Model | Sequence[Model],
    data: Sequence[Any],
    loss_fn: LossFn | None = None,
    *,
    topology: Any = "ring",
    **options: Any,
) -> list[PeerResult]:
    """Train one peer for each data set, all in this process, with the results that real peers would reach.

    The options are those of `peers.train`. `model` may be a list, with one for each peer.

    >>> data = [[torch.tensor([1.0])], [torch.tensor([2.0])], [torch.tensor([6.0])]]
    >>> results = simulate(
    ...     nn.Linear(1, 1, bias=False), data, lambda model, batch: (model.weight - batch).square().mean(),
    ...     steps=100, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1), verbose=False,
    ... )
    >>> [round(result.model.weight.item(), 4) for result in results]
    [3.0, 3.0, 3.0]
    """
    setup = make_setup(**options)
    if not isinstance(data, list | tuple):
        raise TypeError(f"data must be a list with one data set for each peer, not a {type(data).__name__}.")
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model] * len(data)
    if len(models) != len(data):
        raise ValueError(
            f"There are {len(models)} models for {len(data)} data sets. Give one, or one for each."
        )
    simulation = Simulation(topologies.topology(topology, len(data)), patient=False)
    with _run(setup) as finish, closing(simulation):
        for me, own in enumerate(data):
            simulation.add(me, setup, models[me], own, loss_fn)
        failed = threading.Event()  # One peer's error stops the others, so that they save too.
        setup.observer.stops.append(failed)
        while simulation.runs:
            with setup.observer.catching():
                simulation.turn()
            if setup.observer.error is not None:
                failed.set()
        return finish(list(simulation.finish().values()))


@contextmanager
def _run(setup: PeerSetup) -> Iterator[Callable[[Any], Any]]:
    """Wraps every run, which signals then stop too. Gives a function to pass the result through."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        deferred_interrupt(signal.SIGINT) as interrupted,
        deferred_interrupt(*TERMINATIONS) as terminated,
    ):

        def finish(result: Any) -> Any:
            if interrupted.is_set():
                setup.observer.fail(KeyboardInterrupt())
            if setup.observer.error is not None:
                raise with_result(setup.observer.error, result)
            return result

        setup.observer.stops.extend([interrupted, terminated])
        yield finish
