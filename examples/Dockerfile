# The image for rayjob.yaml. Build it from the repository root:
# docker build -f examples/Dockerfile -t my-registry/raypipe:0.1.0 .
FROM rayproject/ray:2.61.0-py311
COPY --chown=ray pyproject.toml README.md LICENSE /tmp/source/
COPY --chown=ray raypipe /tmp/source/raypipe
RUN pip install --no-cache-dir torch==2.13.0 /tmp/source
