FROM python:3.11-slim

# For a GPU: --build-arg TORCH_INDEX=https://pypi.org/simple --build-arg EXTRAS=worker,flower,s3,piper,cuda
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# piper is GPL. Leave it out for an image without it, and without the tts unit.
ARG EXTRAS=worker,flower,s3,piper
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
COPY . /src
RUN pip install --no-cache-dir "/src[$EXTRAS]" && rm -r /src

RUN useradd --create-home speechfleet && install -d -o speechfleet /data
USER speechfleet
WORKDIR /data
ENV SPEECHFLEET_DATA_DIR=/data HF_HOME=/data/huggingface
CMD ["speechfleet", "worker"]
