# docker build --target cpu .      docker build --target cuda .
# The extra `all` has piper and kokoro, which are GPL. For an image without them: --build-arg EXTRAS=worker,gateway,flower,s3
FROM python:3.11-slim AS base
RUN useradd --create-home --uid 1000 speechfleet && install -d -o speechfleet /data
RUN pip install --no-cache-dir 'pip>=23.2.1'
WORKDIR /data
ENV SPEECHFLEET_DATA_DIR=/data HF_HOME=/data/huggingface PIP_NO_CACHE_DIR=1
EXPOSE 8470
CMD ["speechfleet", "worker"]

# PyPI's torch brings the CUDA libraries, and the NVIDIA Container Toolkit brings the driver.
FROM base AS cuda
ARG EXTRAS=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# torch.compile needs a compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -r /var/lib/apt/lists
RUN pip install torch==2.13.0
COPY . /src
RUN pip install "/src[$EXTRAS]" && rm -r /src
USER speechfleet

FROM base AS cpu
ARG EXTRAS=all
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
COPY . /src
RUN pip install "/src[$EXTRAS]" && rm -r /src
USER speechfleet
