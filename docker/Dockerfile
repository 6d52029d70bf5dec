# CUDA itself comes in torch's wheels, and the driver from the host's NVIDIA Container Toolkit.
# Build from the repository's root: docker build -f docker/Dockerfile -t proxygen .
ARG BASE=python:3.15-slim
# hadolint ignore=DL3006
FROM ${BASE} AS dependencies

# g++ is for torch.compile. Debian drops old versions, so these float.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

WORKDIR /opt/proxygen
COPY docker/requirements.txt ./
RUN pip install --no-cache-dir --requirement requirements.txt

FROM dependencies
COPY pyproject.toml README.md ./
COPY pipelines pipelines
COPY proxygen proxygen
RUN pip install --no-cache-dir --no-deps . \
    && install -d -m 1777 /cache /work

# Every cache is on the volume. USER lets torch run under an id that has no account.
ENV HOME=/cache \
    XDG_CACHE_HOME=/cache \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton \
    USER=proxygen \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells neither the loader nor the shell.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
VOLUME /cache
WORKDIR /work
USER 1000:1000
ENTRYPOINT ["tini", "--", "proxygen"]
CMD ["--help"]
