# Any base with Python 3.11 or later and its venv module. It must use glibc, since the agent loads the host's NVML.
ARG BASE_IMAGE=docker.io/library/python:3.13-slim-trixie

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source

# Only wheels whose hashes are locked, so no dependency's code runs during the build. pip itself stays behind.
COPY requirements.lock ./
RUN python3 -m venv /opt/pip \
 && python3 -m venv --without-pip /opt/devledger \
 && /opt/pip/bin/pip --python /opt/devledger install --quiet --no-compile --no-deps \
      --require-hashes --only-binary :all: --requirement requirements.lock

COPY . ./
RUN /opt/pip/bin/pip wheel --quiet --no-deps --wheel-dir /wheel . \
 && /opt/pip/bin/pip --python /opt/devledger install --quiet --no-compile --no-deps --no-index /wheel/*.whl \
 && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/devledger/lib

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="devledger" \
      org.opencontainers.image.description="Which physical device each Kubernetes pod has" \
      org.opencontainers.image.licenses="Apache-2.0"
# Python's images ship the standard library without bytecode, and a read-only container cannot cache it.
RUN python3 -m compileall -q -j 0 -x /site-packages/ "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# Under WSL2, NVML loads the real driver from this absolute path. On other hosts the link leads nowhere.
RUN ln -s /host/usr/lib/wsl /usr/lib/wsl
COPY --from=build /opt/devledger /opt/devledger
ENV PATH=/opt/devledger/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["devledger"]
