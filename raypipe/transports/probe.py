"""Timing a link, for the planner."""

import time

import torch

from raypipe.transports.base import Message, Transport

_LARGE_BYTES = {"cpu": 32 << 20, "cuda": 64 << 20}


def measure_link(transport: Transport, end: int, device: torch.device) -> tuple[float, float]:
    """Call this at both ends, 0 and 1. Return the seconds of latency, and the bytes a second."""

    def one_way(size: int) -> float:
        message, times = Message({"data": torch.zeros(size, dtype=torch.uint8, device=device)}), []
        for _ in range(4):
            start = time.perf_counter()
            for sender in (0, 1):
                (transport.send(1 - end, message) if end == sender else transport.receive(sender)).result()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append((time.perf_counter() - start) / 2)
        return min(times)

    size = _LARGE_BYTES[device.type]
    latency, large = one_way(4), one_way(size)
    return latency, size / max(large - latency, large / 2)
