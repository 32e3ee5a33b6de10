"""Schedules. Each states the order of one segment's passes; `build` turns that into a program for every stage."""

from raypipe.schedules import gpipe, one_f_one_b, seq
from raypipe.schedules.base import Schedule

SCHEDULES: dict[str, Schedule] = {
    "seq": Schedule(seq.order, pipelined=False),
    "1f1b": Schedule(one_f_one_b.order),
    "gpipe": Schedule(gpipe.order),
}
"""`alg: sync` prefers the earlier of two equally fast schedules."""
