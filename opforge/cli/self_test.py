"""`opforge self-test`."""

import os

import click

from opforge.cli.display import progress
from opforge.cli.options import Amount, device_ordinals
from opforge.errors import MissingToolError
from opforge.profiler.ranks import join_torchrun
from opforge.profiler.space import torchrun_ranks
from opforge.runtime.device import open_device
from opforge.teams import Team
from opforge.teams.joining import require_torch


@click.command("self-test")
@click.option("--calls", type=click.IntRange(1, 10**8), default=10_000, show_default=True, help="Calls on each rank.")
@click.option("--ranks", type=click.IntRange(2, 8), default=8, show_default=True, help="Local ranks, without torchrun.")
@click.option("--timeout", type=Amount(1e6), default=60, show_default=True, help="Seconds for local ranks to wait.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
@click.option("--insist-on-peer", is_flag=True, help="Under torchrun, test the peer transport or fail.")
def self_test_command(calls: int, ranks: int, timeout: float, seed: int, insist_on_peer: bool) -> None:
    """Run many collectives with changing shapes, late ranks and graph replays, and check every result.

    To test a node: torchrun --nproc-per-node=gpu -m opforge self-test
    """
    # Local ranks deadlock if two of their streams share a hardware queue.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    require_torch("the self-test")
    from opforge.profiler import self_test

    launched = torchrun_ranks()
    device = open_device(device_ordinals(None, launched and launched.local_rank)[0])
    if device.is_host and not launched:
        raise MissingToolError("local ranks need a GPU; under torchrun, the process_group transport is tested without")
    if device.is_host and insist_on_peer:
        raise MissingToolError("the peer transport needs a GPU")
    transport = "peer" if insist_on_peer else None
    made, wrong = 0, list[str]()
    with (
        join_torchrun(device, transport) if launched else Team.local(ranks, timeout=timeout) as team,
        progress("Testing", calls) as advance,
    ):
        members = [team] if launched else [team.member(rank) for rank in range(ranks)]
        for count, found in self_test.run(members, "cpu" if device.is_host else "cuda", calls, seed):
            made, wrong = made + count, wrong + found
            for _ in range(count):
                advance()
    if wrong:
        raise click.ClickException("\n".join([f"{len(wrong)} wrong results, the first of them:", *wrong[:5]]))
    place = f"Rank {team.rank} of {team.ranks}" if launched else f"{ranks} ranks that share one GPU"
    click.echo(f"{place}, {team.transport} transport, {device.target.name}: {made:,} calls, all right.")
    if team.transport != "peer":
        reason = team._fallback.obstacle or "this rank has no GPU"
        click.echo(f"Warning: the peer protocol went untested, since {reason}.")
