"""`potluck peers`"""

import logging
import sys
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from potluck.cli.job_display import job_display
from potluck.cli.job_flags import with_job_flags
from potluck.cli.job_runner import run_and_report
from potluck.cli.output import JsonFlag, print_json, print_table, printable, say
from potluck.data.files import check_encoding
from potluck.devices.sizes import format_size
from potluck.recipes.options import JobOptions
from potluck.waiting import waiting_for

RosterFlag = Annotated[Path | None, typer.Option(metavar="FILE", help="The roster that all sites share.")]
NameFlag = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="This site's name in the roster.")
]
KeyFlag = Annotated[Path | None, typer.Option(metavar="FILE", help="This site's key.  [default: NAME.key]")]
ListenFlag = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Listen here, if not at the roster's address.")
]
AlgorithmFlag = Annotated[str, typer.Option(metavar="NAME", help="tracking, dgd or consensus.")]
BitsFlag = Annotated[str, typer.Option(metavar="N", help="Bits a value: 4, 8, or none for the weights' own.")]
LocalStepsFlag = Annotated[int, typer.Option(metavar="N", min=1, help="Steps between exchanges.")]
WeightingFlag = Annotated[
    str, typer.Option(metavar="NAME", help="Weigh sites as equal, or by their samples.")
]
EvalSamplesFlag = Annotated[
    int, typer.Option(metavar="N", min=1, help="Samples of its own text on which a peer records its loss.")
]
_TOPOLOGIES = "ring, complete, star, torus, exponential or random."


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    group.callback()(peers)
    for command in (keygen, check, train, simulate, plot):
        group.command()(command)
    app.add_typer(group, name="peers")


def peers() -> None:
    """Train with other sites, without a server and without sharing data.

    \b
    Examples:
      potluck peers simulate --peers 4 --steps 40
      potluck peers keygen lab-a --address a.example.org:7400 >> roster.toml
      potluck peers check --roster roster.toml --name lab-a
      potluck peers train --roster roster.toml --name lab-a --data notes.txt --out run --steps 500
    """


def keygen(
    name: Annotated[str, typer.Argument(metavar="NAME", help="This site's name.")],
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the other sites reach this one.")],
    key: KeyFlag = None,
    days: Annotated[int, typer.Option(metavar="N", help="How long the certificate lasts.")] = 365,
) -> None:
    """Write this site's private key, and print its entry for the roster.

    \b
    Example:
      potluck peers keygen lab-a --address a.example.org:7400 >> roster.toml
    """
    with waiting_for("loading PyTorch"):
        from potluck.peers.site import keys

    path = _key_file(name, key)
    say(keys.keygen(name, address, path, days=days).entry())
    print(printable(f"Wrote {path}. Keep it at this site, and share only the entry."), file=sys.stderr)


def check(
    roster: RosterFlag = Path("roster.toml"),
    name: NameFlag = None,
    key: KeyFlag = None,
    wait: Annotated[float, typer.Option(metavar="S", min=0, help="Keep trying, and answering, so long.")] = 0,
    listen: ListenFlag = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The roster's encoding.  [default: detected]")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Test the roster and, with --name, the link to each site. Exits with 1 if anything is wrong.

    A site answers while it trains or checks, so before a first run let all sites check at once, with --wait.

    \b
    Examples:
      potluck peers check --roster roster.toml
      potluck peers check --roster roster.toml --name lab-a --wait 300
    """
    with waiting_for("loading PyTorch"):
        from potluck.peers.roster import read_roster
        from potluck.peers.site.check import check_certificates, check_links

    if name is None and (key or listen or wait):
        raise ValueError("--key, --listen and --wait are for testing links. Give this site's --name too.")
    sites = read_roster(roster or "roster.toml", encoding and check_encoding(encoding))
    if name is None:
        findings = check_certificates(sites)
    else:
        with waiting_for("calling the other sites"):
            findings = check_links(sites, name, _key_file(name, key), wait=wait, listen=listen)
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        say(f"{len(sites.sites)} sites, with a spectral gap of {sites.topology.spectral_gap:.4f}")
        print_table(["site", "address", "role", "status", "detail"], map(astuple, findings))
        if name is None:
            say("No link was tested. To test them, give this site's --name.")
    if any(finding.status != "ok" for finding in findings):
        raise typer.Exit(1)


@with_job_flags
def train(
    options: JobOptions,
    roster: RosterFlag = None,
    name: NameFlag = None,
    key: KeyFlag = None,
    listen: ListenFlag = None,
    topology: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Under torchrun: {_TOPOLOGIES}")
    ] = None,
    algorithm: AlgorithmFlag = "tracking",
    bits: BitsFlag = "4",
    local_steps: LocalStepsFlag = 1,
    weighting: WeightingFlag = "equal",
    eval_samples: EvalSamplesFlag = 64,
    timeout: Annotated[float, typer.Option(metavar="S", help="Silence after which a peer is dropped.")] = 20,
    wait: Annotated[
        float, typer.Option(metavar="S", help="How long to wait for neighbours to start.")
    ] = 1800,
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune a language model together with the other sites, each on its own text.

    It takes the flags of "potluck train", with --steps in place of --epochs. The same command rejoins the
    run after a stop or a crash.

    \b
    Examples:
      potluck peers train --roster roster.toml --name lab-a --steps 500 \\
          --model distilbert/distilgpt2 --data notes.txt --out tuned --plot
      torchrun --nproc-per-node 4 -m potluck peers train --topology ring --steps 100
    """
    with waiting_for("loading PyTorch"):
        from potluck import peers
        from potluck.peers.api import check_site
        from potluck.peers.links.cluster import cluster_place
        from potluck.peers.roster import read_roster
        from potluck.recipes.peer_jobs import draw_peer_curves

    own = _peer_options(
        options,
        algorithm,
        bits,
        local_steps,
        weighting,
        eval_samples=eval_samples,
        timeout=timeout,
        wait=wait,
    )
    if roster is None and name is None and (place := cluster_place()):
        own["topology"] = peers.topology(topology or "ring", place[1], seed=options.seed)
        own["seed"] = options.seed + place[0]  # Ranks that read one file must not all take the same batches.
        options = replace(options, out=options.out and options.out / f"peer-{place[0]}")
    elif name is None:
        raise ValueError(
            'Give --roster and --name, or run under torchrun. To try, run "potluck peers simulate".'
        )
    elif topology is not None:
        raise ValueError("The roster holds the topology. Leave --topology out.")
    else:
        own |= {
            "roster": read_roster(roster or "roster.toml", options.encoding),
            "name": name,
            "key": _key_file(name, key),
            "listen": listen,
        }
        check_site(own["roster"], name, own["key"], listen)  # Before the slow work of loading and tokenizing.
    _show_link_news()
    options = _on_peer_devices(options)
    result = run_and_report(
        options,
        lambda *given, **job: peers.train(*given, **job | own),
        as_json=as_json,
        update_on_host=True,
        changes=lambda job: {"must_match": {"tokenizer": job.base.tokenizer.digest()}},
    )
    if options.plot and options.out:
        draw_peer_curves({result.peer: result.eval_history}, options.out / "peers.png")
    print(f"Sent {format_size(result.bytes_sent)}.", file=sys.stderr if as_json else sys.stdout)


@with_job_flags
def simulate(
    options: JobOptions,
    count: Annotated[int, typer.Option("--peers", metavar="N", min=1, help="How many peers.")] = 4,
    topology: Annotated[str, typer.Option(metavar="NAME", help=_TOPOLOGIES)] = "ring",
    roster: Annotated[Path | None, typer.Option(metavar="FILE", help="Take both from this roster.")] = None,
    algorithm: AlgorithmFlag = "tracking",
    bits: BitsFlag = "4",
    local_steps: LocalStepsFlag = 1,
    weighting: WeightingFlag = "equal",
    eval_samples: EvalSamplesFlag = 64,
    as_json: JsonFlag = False,
) -> None:
    """Try a topology on this machine. Each peer gets its own stretch of the text.

    It takes the flags of "potluck train", with --steps (40 unless given) in place of --epochs.

    \b
    Examples:
      potluck peers simulate --peers 8 --topology torus
      potluck peers simulate --roster roster.toml --data notes.txt --out trial --steps 200 --plot
    """
    with waiting_for("loading PyTorch"):
        from potluck import peers
        from potluck.peers.roster import read_roster
        from potluck.recipes.finetune import optimizer_kernels
        from potluck.recipes.job import prepare_job
        from potluck.recipes.peer_jobs import simulate_job

    options = options if options.steps or options.epochs else replace(options, steps=40)
    own = _peer_options(options, algorithm, bits, local_steps, weighting, eval_samples=eval_samples)
    options = _on_peer_devices(options)
    if roster:
        graph = read_roster(roster, options.encoding).topology
    else:
        graph = peers.topology(topology, count, seed=options.seed)
    with job_display(sys.stderr if as_json else sys.stdout) as display, prepare_job(options, display) as job:
        display.begin(job, optimizer_kernels(job, update_on_host=True))
        display.note(f"Peers:     {len(graph)}, with a spectral gap of {graph.spectral_gap:.4f}")
        results = simulate_job(job, graph, own, display.step)
    rows = [
        {"peer": result.peer, "neighbours": len(neighbours), "steps": len(result.loss_history)}
        | (result.eval_history[-1].metrics if result.eval_history else {})
        | {"bytes_sent": result.bytes_sent}
        for result, neighbours in zip(results, graph.neighbours, strict=True)
    ]
    if as_json:
        print_json({"spectral_gap": graph.spectral_gap, "peers": rows})
    else:
        losses = {"train": "own loss", "eval": "held-out loss", "distance": "distance"}
        print_table(
            ["peer", "neighbours", *losses.values(), "sent"],
            (
                [row["peer"], row["neighbours"]]
                + [f"{row[key]:.3f}" if key in row else "" for key in losses]
                + [format_size(result.bytes_sent)]
                for row, result in zip(rows, results, strict=True)
            ),
        )
    if results[0].stopped:
        raise typer.Exit(130)


def plot(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Each a --out or a checkpoint_dir.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The picture: .png, .svg or .pdf.")] = Path(
        "peers.png"
    ),
    show: Annotated[str, typer.Option(metavar="NAME", help="loss, distance or bytes_sent.")] = "loss",
) -> None:
    """Draw peers' saved records against wall time.

    \b
    Examples:
      potluck peers plot tuned
      potluck peers plot lab-a lab-b lab-c --show distance --out distance.png
    """
    with waiting_for("loading PyTorch"):
        from potluck.recipes.peer_jobs import draw_peer_curves, saved_records

    draw_peer_curves(
        {name: saved for folder in folders for name, saved in saved_records(folder).items()}, out, show
    )
    say(f"Wrote {out}")


def _on_peer_devices(options: JobOptions) -> JobOptions:
    """The options with "auto" resolved as peers resolve it, so that the job reports the right devices."""
    from potluck.peers.site.setup import peer_devices

    return replace(options, devices=",".join(peer_devices(options.devices)))


def _key_file(name: str, key: Path | None) -> Path:
    return key.expanduser() if key else Path(f"{name}.key")


def _peer_options(
    options: JobOptions, algorithm: str, bits: str, local_steps: int, weighting: str, **more: Any
) -> dict[str, Any]:
    from potluck.peers.site.options import Options

    if options.steps is None:
        raise ValueError(
            "Give --steps, and not --epochs: peers step together, and their epochs differ in length."
        )
    if options.shares != "auto":
        raise ValueError("--shares divides a batch over devices, and a peer trains on one. Leave it out.")
    if options.replicas is not None:
        raise ValueError("--replicas cuts a model over devices, and a peer trains on one. Leave it out.")
    if options.patience is not None:
        raise ValueError("--patience would stop each peer at a step of its own. Leave it out.")
    if options.plan:
        raise ValueError(
            '--plan does not count what peers exchange. For the rest, run "potluck train --plan".'
        )
    if bits.lower() not in ("4", "8", "none"):
        raise ValueError(f"--bits takes 4, 8 or none, not {bits!r}.")
    own = {"algorithm": algorithm, "local_steps": local_steps, "weighting": weighting, **more}
    own["bits"] = int(bits) if bits.isdigit() else None
    Options(**own)
    return own


def _show_link_news() -> None:
    """Print on standard error when a peer joins, leaves or is waited for."""
    log = logging.getLogger("potluck.peers")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
