# From the repository's root: docker build -f deploy/Dockerfile -t tasktap:0.1.0 .

# The full image has the C compiler that the tap of `tasktap exec` needs.
FROM python:3.15-trixie AS build
COPY . /src
RUN python3 -m venv /opt/tasktap \
    && /opt/tasktap/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM python:3.15-slim-trixie
# For the events of RDMA adapters. NVIDIA's container runtime supplies NVML, and the host the Ascend libraries.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
RUN groupadd --gid 19464 tasktap \
    && useradd --uid 19464 --gid 19464 --no-log-init --shell /usr/sbin/nologin tasktap \
    && install -d -o 19464 -g 19464 /run/tasktap /var/cache/tasktap
COPY --from=build /opt/tasktap /opt/tasktap
# Kernels are compiled at the first start, for the processor that they will run on.
ENV PATH=/opt/tasktap/bin:$PATH TASKTAP_DIR=/run/tasktap NUMBA_CACHE_DIR=/var/cache/tasktap
USER 19464:19464
EXPOSE 19464
HEALTHCHECK --start-period=5m CMD ["tasktap", "status", "--json"]
ENTRYPOINT ["tasktap"]
CMD ["run", "--metrics", "0.0.0.0:19464", "--feed-group", "tasktap"]
