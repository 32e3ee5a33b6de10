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
    """Return different ports on which nothing listens."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("", 0))).getsockname()[1] for _ in range(count)]


class Nodes(ExitStack):
    """A Ray cluster, whose nodes and commands all end with the `with` block.

    `variables` are added to `environment`, which the nodes run in, and which lets a command join them.
    """

    def __init__(self, host="127.0.0.1", **variables):
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        # Without this file, the head asks cloud metadata addresses who hosts it.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.host = host
        self.port, self.dashboard_port = free_ports(2)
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
            **variables,
        }
        self.environment.pop("GLOO_SOCKET_IFNAME", None)

    def start_head(self, cpus, *flags, jobs=False, **options):
        """Start the head node. With `jobs`, it has the dashboard that `ray job` needs."""
        head_flags = [
            "--head",
            f"--port={self.port}",
            "--disable-usage-stats",
            f"--ray-client-server-port={free_ports(1)[0]}",
            f"--dashboard-port={self.dashboard_port}" if jobs else "--include-dashboard=false",
        ]
        return self._start_node(self.host, cpus, *head_flags, *flags, **options)

    def start_worker(self, cpus, host=None, **options):
        """Start a worker node."""
        return self._start_node(host or self.host, cpus, f"--address={self.host}:{self.port}", **options)

    def raypipe(self, *arguments, **options):
        """Start the `raypipe` command on this cluster."""
        return self._kill_at_exit(start(*arguments, env=self.environment, **options))

    def job(self, *arguments, **options):
        """Start the `ray job` command on this cluster."""
        environment = self.environment | {"RAY_ADDRESS": f"http://127.0.0.1:{self.dashboard_port}"}
        process = start("job", *arguments, program=RAY, env=environment, stderr=subprocess.STDOUT, **options)
        return self._kill_at_exit(process)

    def _start_node(self, host, cpus, *flags, command_prefix=(), wait=True, variables=None):
        log = self.home / f"node-{secrets.token_hex(3)}.log"
        flags += (
            f"--node-ip-address={host}",
            f"--num-cpus={cpus}",
            "--num-gpus=0",
            "--object-store-memory=300000000",
            "--block",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={free_ports(1)[0]}",
        )
        environment = self.environment | {"PYTHONUNBUFFERED": "1"} | (variables or {})
        program = [*command_prefix, *RAY]
        with log.open("w") as file:
            node = start("start", *flags, program=program, env=environment, cwd=self.home, stdout=file, stderr=file)
        self._kill_at_exit(node)
        if wait:
            wait_until(lambda: node.poll() is not None or "Ray runtime started" in log.read_text())
        assert node.poll() is None, log.read_text()
        return node

    def _kill_at_exit(self, process):
        def kill():
            if process.poll() is None:
                kill_tree(process.pid)
            process.wait()

        self.callback(kill)
        return process


@contextmanager
def s3_server(folder, host="127.0.0.1"):
    """Run SeaweedFS with one bucket, `runs`. Yield the environment variables with which to reach it."""
    port_flags = ["master.port", "volume.port", "filer.port", "s3.port"]
    port_flags += [f"{flag}.grpc" for flag in port_flags]
    ports = dict(zip(port_flags, free_ports(len(port_flags)), strict=True))
    flags = [
        f"-dir={folder}",
        f"-ip={host}",
        "-s3",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-volume.max=50",
        "-master.volumeSizeLimitMB=64",
        "-master.peers=none",
        f"-s3.localSocket={folder}/s3.sock",
        f"-filer.localSocket={folder}/filer.sock",
    ]
    flags += [f"-{flag}={port}" for flag, port in ports.items()]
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
