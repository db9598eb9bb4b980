# One image for the proxy and the CPU worker.
# For a proxy alone: --build-arg EXTRAS=routing,kubernetes,redis
FROM python:3.11-slim AS build
ARG EXTRAS=cpu,routing,kubernetes,redis
WORKDIR /src
COPY pyproject.toml README.md ./
COPY disagg_server disagg_server
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir ".[$EXTRAS]"

FROM python:3.11-slim
# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 10001 --user-group --create-home disagg \
    && install -d -o disagg -g disagg /var/cache/huggingface
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
ENV HF_HOME=/var/cache/huggingface
# By number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["disagg-server"]
CMD ["--help"]
