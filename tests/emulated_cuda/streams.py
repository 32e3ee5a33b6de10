"""Streams and events. A stream is only a name: an operation has finished when its call returns."""

import time

import torch

DEFAULT_STREAM_ID = 0
_CUDA_DEVICE_TYPE = 1  # c10::DeviceType::CUDA


def describe(stream_id, device_index):
    """Return a stream in the form that `torch.cuda.current_stream` gets from C++."""
    return stream_id, device_index, _CUDA_DEVICE_TYPE


class Stream(torch.Stream):
    """`torch.cuda.Stream`."""

    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        with torch.cuda.device(device):
            return super().__new__(cls, torch.device("cuda", torch.cuda.current_device()), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event:
    """`torch.cuda.Event`. Its time is the host's."""

    def __init__(self, enable_timing=False, blocking=False):
        self._enable_timing = enable_timing
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def query(self):
        return True

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass

    def elapsed_time(self, end_event):
        """Return the milliseconds from this event to `end_event`."""
        if not (self._enable_timing and end_event._enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000
