# docker build --target cpu .      docker build --target cuda .
# docs/deploying.md explains the arguments BASE, EXTRAS and TORCH_INDEX.
ARG BASE=docker.io/library/python:3.11-slim

FROM $BASE AS base
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 SPEECHFLEET_DATA_DIR=/data HF_HOME=/data/huggingface
RUN useradd --create-home --uid 1000 speechfleet && install -d -o speechfleet /data \
    && python3 -m venv /opt/venv && pip install 'pip>=23.2.1' 'setuptools>=77'
WORKDIR /data
EXPOSE 8470
CMD ["speechfleet", "worker"]

# The package with no source. Installing it brings the dependencies, in a layer that a change of source leaves alone.
FROM base AS empty-package
WORKDIR /src
COPY pyproject.toml .
RUN touch README.md LICENSE && mkdir cli client contract gateway host scheduler store tasks worker

# Only the wheel reaches an image, so no other file among the source does.
FROM base AS wheel
COPY . /src
RUN pip wheel --no-index --no-deps --no-build-isolation --wheel-dir /wheel /src

# PyPI's torch brings the CUDA libraries and Triton, and the NVIDIA Container Toolkit brings the driver.
FROM base AS cuda
# Google's Kubernetes Engine mounts the driver in this folder, and leaves it to the image to look there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# torch.compile and Triton need gcc, g++ and Python's headers. Debian's own Python has its headers in a package.
RUN headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))') \
    && apt-get update \
    && apt-get install -y --no-install-recommends g++ $(test -e "$headers/Python.h" || echo python3-dev) \
    && rm -r /var/lib/apt/lists/* \
    && echo '#include <Python.h>' | g++ -fsyntax-only -I "$headers" -x c++ -
ARG TORCH_INDEX=https://pypi.org/simple
RUN pip install --index-url "$TORCH_INDEX" torch==2.13.0
ARG EXTRAS=all
COPY --from=empty-package /src /src
RUN pip install "/src[$EXTRAS]" && rm -r /src
COPY --from=wheel /wheel /wheel
RUN pip install --no-index --no-deps --force-reinstall /wheel/*.whl && rm -r /wheel
USER speechfleet

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_INDEX" torch==2.13.0
ARG EXTRAS=all
COPY --from=empty-package /src /src
RUN pip install "/src[$EXTRAS]" && rm -r /src
COPY --from=wheel /wheel /wheel
RUN pip install --no-index --no-deps --force-reinstall /wheel/*.whl && rm -r /wheel
USER speechfleet
