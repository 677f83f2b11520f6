# From the top of the repository:
#   docker build -f deploy/Dockerfile --target service -t collsynth .
#   docker build -f deploy/Dockerfile --target agent -t collsynth-agent .

FROM rust:1-bookworm AS packages
WORKDIR /source
COPY . .
RUN make packages

# It holds no Postgres: give it COLLSYNTH_DATABASE_URL.
FROM debian:bookworm-slim AS service
RUN --mount=from=packages,source=/source/target/packages,target=/packages \
    apt-get update && \
    apt-get install -y --no-install-recommends ca-certificates /packages/collsynth_*.deb && \
    rm -rf /var/lib/apt/lists/*
USER 65532
EXPOSE 7470
ENTRYPOINT ["collsynth"]
CMD ["serve", "--listen", "0.0.0.0:7470"]

# This base has the one NVRTC that compiles for all GPUs from Volta to B300: 13 has dropped Volta.
# The container runtime adds the driver and NVML.
FROM nvidia/cuda:12.9.1-runtime-ubuntu24.04 AS agent
RUN --mount=from=packages,source=/source/target/packages,target=/packages \
    apt-get update && \
    apt-get install -y --no-install-recommends ca-certificates /packages/collsynth-agent_*.deb && \
    rm -rf /var/lib/apt/lists/*
ENTRYPOINT ["collsynth-agent"]
CMD ["serve"]
