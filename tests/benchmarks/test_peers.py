"""The benchmark is fair only if every contender does the same training."""

from pathlib import Path

import pytest

from benchmarks import contenders, peers, workload
from tests import reference, zoo


@pytest.mark.slow
def test_every_kind_of_peer_has_the_losses_of_the_plain_loop(saved, tmp_path):
    rows = zoo.ragged_rows(8, shortest=12, longest=12) * 4  # on repeated rows, a wrong update shows in the next loss
    work = workload.Workload(saved("gpt2"), Path(zoo.write_rows(tmp_path / "rows.jsonl", rows)), 8, "cpu", steps=4)
    optimizer = {"name": "adamw", "lr": workload.LEARNING_RATE, "clip": workload.CLIP, "schedule": "constant"}
    expected = reference.train({"model": work.model, "batch": 8, "steps": 4, "optimizer": optimizer}, rows).losses
    one_of_each = {peer.schedule: peer for peer in contenders.layouts(blocks=4, micro_batches=4)}
    assert set(one_of_each) == {*peers.SINGLE, *peers.V_SHAPED, *peers.LOOPED}
    for group in ([*one_of_each.values(), peers.Unsplit(2, 2)], [peers.Unsplit(1, 2)]):
        for peer, timing in zip(group, contenders.time_peers(group, work), strict=True):
            assert timing.losses == pytest.approx(expected, rel=1e-6), peer
