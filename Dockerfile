# docker build -t tenserve .            For GPUs, add: --build-arg GPU=1
FROM python:3.12-slim
ARG GPU=
ARG EXTRAS=s3,gcs,azure
COPY . /src
RUN pip install --no-cache-dir -c /src/requirements.lock "/src[$EXTRAS]" ${GPU:+"tensorflow[and-cuda]"} \
    && install /src/docker-entrypoint.sh /usr/local/bin/ \
    && rm -r /src \
    && useradd --uid 1000 --no-create-home tenserve
ENV MODEL_NAME=model MODEL_BASE_PATH=/models TENSERVE_IMAGE=1
USER 1000
EXPOSE 8500 8501
ENTRYPOINT ["docker-entrypoint.sh"]
