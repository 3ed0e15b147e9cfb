# Gives the sites the host's GPUs:
#
#     docker compose -f compose.yaml -f compose.cuda.yaml up --build --wait
x-gpu: &gpu
  build: {target: site-cuda}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  lyon: *gpu
  oslo: *gpu
  pune: *gpu
