"""Stages that don't start as they should. Like `StageActor`'s own module, this one does not import torch."""

import os
import signal
import sys
import time

from raypipe.runtime.actor import StageActor


class StoppedBeforeItsFirstAnswer(StageActor):
    def __init__(self):
        os.kill(os.getpid(), signal.SIGSTOP)


class HungWhileItAnswers(StageActor):
    def start(self):
        time.sleep(200)  # as when the driver of a GPU never returns


class SpinningWithTheGil(StageActor):
    def start(self):
        time.sleep(1.5)  # it answers once first
        sum(range(10**12))


class SlowToImport(StageActor):
    def start(self):
        for number in range(20):
            sys.modules[f"slow_{number}"] = sys
            time.sleep(0.4)
