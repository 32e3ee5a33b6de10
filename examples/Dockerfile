# The image for rayjob.yaml. Build it from the repository root:
# docker build -f examples/Dockerfile -t my-registry/raypipe:0.1.0 .
FROM rayproject/ray:2.61.0-py311
COPY --chown=ray pyproject.toml README.md LICENSE /tmp/source/
COPY --chown=ray raypipe /tmp/source/raypipe
# This torch brings CUDA 13.0, so the nodes need NVIDIA driver 580 or later. For older ones, see docs/clusters.md.
RUN pip install --no-cache-dir torch==2.13.0 /tmp/source
