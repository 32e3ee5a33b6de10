"""How the emulator is built and switched on."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import emulated_cuda
from tests.emulated_cuda import library

pytestmark = [pytest.mark.gpu, pytest.mark.emulated_gpu]


def test_a_subprocess_loads_nothing_before_torch_and_then_sees_its_visible_gpus(tmp_path):
    script = """
import os, sys, raypipe.runtime.actor
print("torch" in sys.modules, "libtorch" in open("/proc/self/maps").read())
import torch
print(torch.cuda.device_count())
os.environ["CUDA_VISIBLE_DEVICES"] = ""
print(torch.cuda.is_available())
os.environ["CUDA_VISIBLE_DEVICES"] = "2"
print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid.int, torch.cuda.get_device_name())
"""
    environment = emulated_cuda.environment(gpus=3, CUDA_VISIBLE_DEVICES="0,1,2")
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path, text=True)
    assert output.splitlines() == ["False False", "3", "False", "1 3 emulated GPU"]


def test_waits_are_counted_without_a_debug_mode():
    values = torch.arange(3, device="cuda")
    before = emulated_cuda.count_host_waits()
    values[values].sum().item()
    assert emulated_cuda.count_host_waits() == before + 1


def test_a_tensor_stays_on_its_device_while_another_thread_computes_with_it():
    matrix = torch.ones(500, 500, device="cuda")
    seen = set()
    with ThreadPoolExecutor(1) as thread:
        products = thread.submit(lambda: [matrix @ matrix for _ in range(10)])
        while not products.done():
            seen.add(matrix.device.type)
    assert seen == {"cuda"}


def test_without_a_compiler_the_reason_is_given(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "needs a C++ compiler" in library.find_obstacle()


def test_builds_at_one_time_compile_once_and_a_changed_source_compiles_again(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\necho >>"$0.calls"\nsleep 0.2\ntouch "$2"\n')
    compiler.chmod(0o755)
    sources = tmp_path / "sources"
    sources.mkdir()
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(library, "_SOURCES", sources)
    monkeypatch.setattr(library, "_BUILD_FOLDER", tmp_path / "build")

    with ThreadPoolExecutor(3) as threads:
        (first,) = set(threads.map(lambda _: library.build(), range(3)))
    (sources / "rules.h").write_text("// changed")
    assert library.build() != first
    assert len((tmp_path / "compiler.calls").read_text().splitlines()) == 2
