# From the repository's root:  docker build -f deploy/docker/worker.Dockerfile -t prefixgate-worker .
# torch brings its own CUDA libraries, and the container runtime mounts the driver.
FROM python:3.15-slim

# Triton compiles C when it first launches a kernel.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*

RUN --mount=target=/source --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /source/requirements.txt "/source[worker]"

RUN useradd --uid 10001 --user-group --home-dir /cache --create-home prefixgate
USER 10001:10001
WORKDIR /cache
# The folders are where some clusters, such as GKE, mount the driver.
ENV HOME=/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64

EXPOSE 8100
ENTRYPOINT ["prefixgate", "worker", "--host=0.0.0.0"]
