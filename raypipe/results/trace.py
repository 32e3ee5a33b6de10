"""trace.json: what each stage did when, in the format that Perfetto and chrome://tracing open."""

import json
from dataclasses import dataclass, field
from typing import Any

from raypipe.io.atomic import write_text
from raypipe.io.storage import Location
from raypipe.results.tables import StageReport

TRACE_FORMAT = 1


@dataclass
class ChromeTrace:
    stages: int
    reports: list[StageReport] = field(default_factory=list)

    def write(self, path: Location) -> None:
        if not self.reports:
            return
        origin = min(span.start for report in self.reports for span in report.spans)
        workers = sorted({report.worker for report in self.reports})
        events: list[dict[str, Any]] = []
        for worker in workers:
            replica, stage = divmod(worker, self.stages)
            name = f"stage {stage}" + (f", replica {replica}" if len(workers) > self.stages else "")
            events.append({"ph": "M", "name": "thread_name", "pid": 0, "tid": worker, "args": {"name": name}})
        for report in self.reports:
            for span in report.spans:
                details = {"step": report.step, "segment": span.segment, "micro_batch": span.micro}
                times = {"ts": round((span.start - origin) * 1e6, 1), "dur": round(span.seconds * 1e6, 1)}
                events.append(
                    {"ph": "X", "name": str(span.op), "pid": 0, "tid": report.worker, "args": details} | times
                )
        write_text(path, json.dumps({"format": TRACE_FORMAT, "displayTimeUnit": "ms", "traceEvents": events}))
