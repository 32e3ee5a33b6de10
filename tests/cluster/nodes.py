"""Real Ray nodes, each started with `ray start`, and a real S3 server. Nothing here calls outside the machine."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pyarrow.fs

from tests.commands import kill_tree, start
from tests.harness import wait_until

BIN = Path(sys.executable).parent
RAY = [str(BIN / "ray")]
WEED = shutil.which("weed", path=f"{BIN.parent / 'seaweedfs/bin'}{os.pathsep}{os.environ['PATH']}")
S3_KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-secret", "AWS_EC2_METADATA_DISABLED": "true"}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("", 0))).getsockname()[1] for _ in range(count)]


class Nodes(ExitStack):
    """`environment` is that of the nodes, and lets a command join them."""

    def __init__(self, host="127.0.0.1", **more):
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        (self.home / "ray_bootstrap_config.yaml").write_text(
            "{}"
        )  # or the head asks cloud metadata addresses who it is
        self.host, (self.port, self.dashboard_port) = host, free_ports(2)
        self.environment = os.environ | {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_ADDRESS": f"{host}:{self.port}",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if host == "127.0.0.1" else "1",
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
            **more,
        }
        self.environment.pop("GLOO_SOCKET_IFNAME", None)

    def head(self, cpus, *flags, jobs=False, **options):
        dashboard = [f"--dashboard-port={self.dashboard_port}"] if jobs else ["--include-dashboard=false"]
        own = [f"--port={self.port}", "--disable-usage-stats", f"--ray-client-server-port={free_ports(1)[0]}"]
        return self._start(self.host, cpus, "--head", *own, *dashboard, *flags, **options)

    def worker(self, cpus, host=None, **options):
        return self._start(host or self.host, cpus, f"--address={self.host}:{self.port}", **options)

    def raypipe(self, *arguments, **options):
        return self._owned(start(*arguments, env=self.environment, **options))

    def job(self, *arguments, **options):
        environment = self.environment | {"RAY_ADDRESS": f"http://127.0.0.1:{self.dashboard_port}"}
        return self._owned(start("job", *arguments, program=RAY, env=environment, stderr=subprocess.STDOUT, **options))

    def _start(self, host, cpus, *flags, inside=(), wait=True, more=None):
        log = self.home / f"node-{secrets.token_hex(3)}.log"
        flags += (f"--node-ip-address={host}", f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=300000000")
        flags += (
            "--block",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={free_ports(1)[0]}",
        )
        environment = self.environment | {"PYTHONUNBUFFERED": "1"} | (more or {})
        with log.open("w") as file:
            node = start(
                "start", *flags, program=[*inside, *RAY], env=environment, cwd=self.home, stdout=file, stderr=file
            )
        self._owned(node)
        wait_until(lambda: not wait or node.poll() is not None or "Ray runtime started" in log.read_text())
        assert node.poll() is None, log.read_text()
        return node

    def _owned(self, process):
        self.callback(process.wait)
        self.callback(lambda: process.poll() is None and kill_tree(process.pid))
        return process


@contextmanager
def s3_server(folder, host="127.0.0.1"):
    """SeaweedFS with one bucket, `runs`. Gives the variables with which to reach it."""
    names = ("master.port", "volume.port", "filer.port", "s3.port")
    ports = dict(zip([*names, *(f"{each}.grpc" for each in names)], free_ports(8), strict=True))
    flags = [f"-dir={folder}", f"-ip={host}", "-s3", "-s3.port.iceberg=0", "-master.telemetry=false", "-volume.max=50"]
    flags += [
        "-master.volumeSizeLimitMB=64",
        "-master.peers=none",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    flags += [f"-s3.localSocket={folder}/s3.sock", f"-filer.localSocket={folder}/filer.sock"]
    with (folder / "log").open("w") as log:
        server = start("server", *flags, program=[WEED], env=os.environ | S3_KEYS, cwd=folder, stdout=log, stderr=log)
    endpoint = f"http://{host}:{ports['s3.port']}"
    store = pyarrow.fs.S3FileSystem(
        access_key=S3_KEYS["AWS_ACCESS_KEY_ID"],
        secret_key=S3_KEYS["AWS_SECRET_ACCESS_KEY"],
        region="us-east-1",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(OSError):
            socket.create_connection((host, ports["s3.port"])).close()
            store.create_dir("runs")
            return True

    try:
        wait_until(is_up)
        yield S3_KEYS | {"AWS_ENDPOINT_URL": endpoint, "AWS_REGION": "us-east-1"}
    finally:
        kill_tree(server.pid)
        server.wait()
