"""Schedules. Each states the order of one segment's passes; `build` turns that into a program for every stage."""

from raypipe.schedules import gpipe, interleaved, one_f_one_b, seq, zero_bubble
from raypipe.schedules.base import Schedule

SCHEDULES: dict[str, Schedule] = {
    "seq": Schedule(seq.orders, pipelined=False),
    "1f1b": Schedule(one_f_one_b.orders),
    "gpipe": Schedule(gpipe.orders),
    "interleaved": Schedule(interleaved.orders, interleaved.rank, ("rounds",)),
    "zero_bubble": Schedule(zero_bubble.orders, zero_bubble.rank, ("straight", "loop", "v", "rounds", "mixed")),
}
"""`alg: sync` prefers the earlier of two equally fast schedules."""
