"""Checking the links between the stages."""

from itertools import combinations

from raypipe.doctor.findings import Findings, Verdict
from raypipe.runtime.remote_pipeline import RemotePipeline

_MAX_FULLY_CHECKED_WORKERS = 8
_SLOW_BYTES_PER_SECOND = 200e6
_ADVICE_ON_SLOW_LINKS = {
    "nccl": "If the nodes have a faster network, set NCCL_SOCKET_IFNAME.",
    "gloo": "If the nodes have a faster network, start Ray on each with GLOO_SOCKET_IFNAME set.",
    "ray": "Try transport=gloo.",
}


def check_links(pipeline: RemotePipeline, transport: str, findings: Findings, condition: str = "") -> None:
    """Transfer data over each link in both directions, and add its speed. Raise `LinkSetupError` if one fails.

    `condition` says what was changed for this try, such as " with NCCL_P2P_DISABLE=1".
    """
    workers = len(pipeline.devices)
    if workers == 1:
        findings.add(Verdict.NOT_CHECKED, "Links: there is only one stage.")
        return
    for first, second in _list_pairs(workers):
        speed = pipeline.time_link(transport, first, second)
        is_within_node = pipeline.devices[first].node == pipeline.devices[second].node
        route = "in one node" if is_within_node else "between nodes"
        text = (
            f"Link {first}-{second} over {transport}{condition}, {route}: "
            f"{speed.bytes_per_second / 1e9:.2f} GB/s, latency {speed.latency * 1e3:.2f} ms."
        )
        if is_within_node or speed.bytes_per_second >= _SLOW_BYTES_PER_SECOND:
            findings.add(Verdict.OK, text)
        else:
            findings.add(Verdict.WARNING, text, f"That is slow. {_ADVICE_ON_SLOW_LINKS[transport]}")
    if workers > _MAX_FULLY_CHECKED_WORKERS:
        findings.add(Verdict.NOT_CHECKED, "Links between stages that are not neighbours: there are too many.")
    pipeline.links.check_all_reduce(transport)
    findings.add(Verdict.OK, f"An all-reduce of all stages over {transport}{condition}, as replicas make it.")


def _list_pairs(workers: int) -> list[tuple[int, int]]:
    """A plan may link any two stages. Of many stages, return only the neighbours, and the last with the first."""
    if workers <= _MAX_FULLY_CHECKED_WORKERS:
        return list(combinations(range(workers), 2))
    return [(worker, worker + 1) for worker in range(workers - 1)] + [(0, workers - 1)]
