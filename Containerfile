# One image for the plugin, the MPS supervisor, the controller and the pods of `gpufrac selftest`.
# Both bases need the same python3 at the same path, and glibc, which NVIDIA's libraries are built for.
# BUILDER also needs pip, cc and a static C library.
ARG BASE=docker.io/library/python:3.13-slim-trixie
ARG BUILDER=docker.io/library/python:3.13-trixie

FROM ${BUILDER} AS dependencies
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
COPY requirements-build.lock requirements-image.lock /locks/
# The Kubernetes client's typed models are most of its size, and are never imported.
RUN python3 -m venv --without-pip /opt/gpufrac \
 && install="install --quiet --no-compile --no-deps --only-binary :all: --require-hashes" \
 && python3 -m pip --python /opt/gpufrac/bin/python $install --requirement /locks/requirements-image.lock \
 && python3 -m pip $install --target /tools --requirement /locks/requirements-build.lock \
 && python3 -m compileall -q -j 0 -x '/kubernetes/(aio|client/api|client/models)/' /opt/gpufrac/lib

FROM dependencies AS build
COPY . /source
WORKDIR /source
RUN PYTHONPATH=/tools python3 -m hatchling build --target wheel \
 && python3 -m pip --python /opt/gpufrac/bin/python install --quiet --no-deps --no-index \
      --no-warn-script-location --root /staged dist/*.whl \
 && cc -O1 -s -o /staged/opt/gpufrac/bin/gpu-alloc sandbox/workload/gpu-alloc.c -ldl \
 && cd /staged/opt/gpufrac/lib/python3*/site-packages \
 && cc -static -Os -s -o kubelet_plugin/hook/gpufrac-hook kubelet_plugin/hook/hook.c \
 && rm -r sandbox gpufrac/demo gpufrac/commands/demo.py gpufrac/commands/sandbox.py

FROM ${BASE}
# Python's images ship no bytecode, and a read-only container could not keep what it compiles at each start.
RUN python3 -m compileall -q -j 0 -x '/(site-packages|test|idlelib)/' \
      "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=dependencies /opt/gpufrac /opt/gpufrac
COPY --from=build /staged/opt/gpufrac /opt/gpufrac
# `void` keeps NVIDIA's runtime from adding GPUs or libraries of its own accord.
ENV PATH=/opt/gpufrac/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin NVIDIA_VISIBLE_DEVICES=void
USER 65532:65532
ENTRYPOINT ["gpufrac"]
