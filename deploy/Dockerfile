# One image for the service, Ray's head and the GPU workers. From the top of the checkout:
#   docker build --file deploy/Dockerfile --tag millpond .
# torch's wheels bring CUDA, so the machine needs only NVIDIA driver 580 and its container toolkit.
FROM python:3.11-slim-trixie

# Triton compiles with gcc, users' graders run in bubblewrap, and older KubeRays probe with wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=nf4
# hadolint ignore=DL3042
RUN --mount=type=bind,target=/source,rw --mount=type=cache,target=/root/.cache/pip \
    pip install --root-user-action=ignore --constraint /source/constraints.txt "/source[${EXTRAS}]"

# Without that file, Ray's dashboard queries three clouds' metadata services when it starts.
RUN useradd --uid 1000 --user-group --create-home millpond \
    && install --directory --owner=millpond --group=millpond --mode=700 /home/millpond/.millpond \
    && echo 'provider: {type: local}' > /home/millpond/ray_bootstrap_config.yaml
COPY --chmod=755 deploy/kuberay-head.sh /usr/local/bin/millpond-kuberay-head

# GKE mounts the driver in /usr/local/nvidia. Ray sends one report unless its URL is unusable too.
ENV PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    HF_HUB_DISABLE_TELEMETRY=1

USER 1000:1000
WORKDIR /home/millpond
EXPOSE 8000
CMD ["millpond", "serve", "--host", "0.0.0.0"]
