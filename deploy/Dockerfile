# From the repository's root:  docker build -f deploy/Dockerfile -t prestomap .
# The default torch brings its own CUDA, so the image runs on CPU and GPU nodes. A GPU node needs driver 580 or later.
# For a smaller image without CUDA, give PyTorch's CPU index as --build-arg TORCH_INDEX=URL.
FROM python:3.11-slim AS build
ARG TORCH_INDEX=""
RUN python -m venv /opt/prestomap
ENV PATH=/opt/prestomap/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt ./
RUN pip install --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY pyproject.toml README.md LICENSE ./
COPY errors errors
COPY models models
COPY pipeline pipeline
COPY stac stac
RUN pip install --constraint constraints.txt '.[s3,gs,az]' boto3

FROM python:3.11-slim
# rasterio needs libexpat, KubeRay's probes wget, and the cluster launcher rsync and ssh.
# Pre-training on a GPU is faster where Triton has a C compiler.
# The launcher mounts its token in .ray, which Docker would otherwise make for root.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libexpat1 openssh-client rsync wget \
    && rm -r /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 prestomap \
    && install -d -o prestomap /home/prestomap/.ray \
    && echo 'PATH=/opt/prestomap/bin:$PATH' > /etc/profile.d/prestomap.sh
COPY --from=build /opt/prestomap /opt/prestomap
# The launcher reads HOME from the image. GKE mounts the GPU's driver in /usr/local/nvidia.
ENV HOME=/home/prestomap \
    PATH=/opt/prestomap/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0
USER 1000
WORKDIR /home/prestomap
CMD ["prestomap", "--help"]
