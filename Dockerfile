# docker build -t tenserve .            For GPUs, add: --build-arg GPU=1
FROM python:3.12-slim
ARG GPU=
ARG EXTRAS=s3,gcs,azure,text,forests
COPY . /src
# The op packages decide which TensorFlow is installed.
RUN grep -v '^tensorflow' /src/requirements.lock > /src/constraints \
    && pip install --no-cache-dir -c /src/constraints "/src[$EXTRAS${GPU:+,gpu}]" \
    && install /src/docker-entrypoint.sh /usr/local/bin/ \
    && rm -r /src \
    && useradd --uid 1000 --no-create-home tenserve
ENV MODEL_NAME=model MODEL_BASE_PATH=/models TENSERVE_IMAGE=1
# GKE mounts the GPU's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 1000
EXPOSE 8500 8501
ENTRYPOINT ["docker-entrypoint.sh"]
