# From the repository's root:
#
#     docker build -f docker/Dockerfile --target server -t fedsight-server .
#
# The targets are server, site and site-cuda. Each runs from the kit that is mounted at /kit.

# Any image of Debian's family whose `python` is 3.11 or newer and has the venv module.
ARG BASE=python:3.11-slim-bookworm

FROM $BASE AS base
# Open to every user, so that `--user` can name the owner of a kit on the host.
RUN python -m venv /opt/fedsight \
    && useradd --uid 10001 --no-create-home fedsight \
    && install --directory --owner fedsight --mode 0700 /kits \
    && install --directory --mode 1777 /cache /runs
ENV PATH=/opt/fedsight/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
    HOME=/tmp USER=fedsight XDG_CACHE_HOME=/cache
HEALTHCHECK --interval=30s --timeout=20s --start-period=2m CMD ["python", "-m", "fedsight.deployment.health", "/kit"]
COPY . /source


# The server and the site share this layer.
FROM base AS cpu-packages
# The tested version of every package. Empty, it takes the newest that fit.
ARG PIP_CONSTRAINT=/source/locks/flower-1.42.txt
ARG CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$CPU_INDEX" --no-deps torch torchvision \
    && pip install '/source[dicom,nifti,onnx,tensorboard,video]' 'flwr==1.42.*'


# PyTorch's usual wheels bring CUDA's libraries, so the host needs only NVIDIA's driver and toolkit.
# For an older GPU or driver:
#
#     --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126 --build-arg PIP_CONSTRAINT=
FROM base AS cuda-packages
ARG PIP_CONSTRAINT=/source/locks/flower-1.42.txt
ARG TORCH_INDEX=""
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} --no-deps torch torchvision \
    && pip install '/source[dicom,nifti,video]' 'flwr==1.42.*'


FROM cpu-packages AS server
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx \
    && rm -rf /var/lib/apt/lists/*
USER 10001
EXPOSE 8443
ENTRYPOINT ["fedsight"]
CMD ["serve", "/kit"]


FROM cpu-packages AS site
USER 10001
ENTRYPOINT ["fedsight"]
CMD ["join", "/kit"]


FROM cuda-packages AS site-cuda
# PyTorch would hand some operations to Triton, which needs a C compiler. The image has none.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TORCH_DISABLE_NATIVE_JIT=1
USER 10001
ENTRYPOINT ["fedsight"]
CMD ["join", "/kit"]
