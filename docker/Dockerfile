# From the repository's root:
#
#     docker build -f docker/Dockerfile --target server -t fedsight-server .
#
# The targets are server, site and site-cuda. Each runs from the kit that is mounted at /kit.

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/fedsight/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/fedsight


FROM base AS cpu-packages
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch torchvision
COPY . /source
RUN pip install '/source[dicom,nifti,onnx,tensorboard,video]' 'flwr==1.42.*'


# PyTorch's usual wheels bring CUDA's libraries, so the host needs only NVIDIA's driver and toolkit.
# For an older GPU or driver: --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
FROM base AS cuda-packages
ARG TORCH_INDEX=https://pypi.org/simple
RUN pip install --index-url "$TORCH_INDEX" torch torchvision
COPY . /source
RUN pip install '/source[dicom,nifti,video]' 'flwr==1.42.*'


FROM base AS runtime
# Open to every user, so that `--user` can name the owner of a kit on the host.
RUN useradd --uid 10001 --no-create-home fedsight \
    && install --directory --owner fedsight --mode 0700 /kits \
    && install --directory --mode 1777 /cache /runs
ENV HOME=/tmp USER=fedsight XDG_CACHE_HOME=/cache
HEALTHCHECK --interval=30s --timeout=20s --start-period=2m CMD ["python", "-m", "fedsight.deployment.health", "/kit"]


FROM runtime AS server
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cpu-packages /opt/fedsight /opt/fedsight
USER 10001
EXPOSE 8443
ENTRYPOINT ["fedsight"]
CMD ["serve", "/kit"]


FROM runtime AS site
COPY --from=cpu-packages /opt/fedsight /opt/fedsight
USER 10001
ENTRYPOINT ["fedsight"]
CMD ["join", "/kit"]


FROM runtime AS site-cuda
COPY --from=cuda-packages /opt/fedsight /opt/fedsight
# PyTorch would hand some operations to Triton, which needs a C compiler. The image has none.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TORCH_DISABLE_NATIVE_JIT=1
USER 10001
ENTRYPOINT ["fedsight"]
CMD ["join", "/kit"]
