# From the repository's root:  docker build -f deploy/docker/gateway.Dockerfile -t prefixgate-gateway .
FROM python:3.15-slim

RUN --mount=target=/source --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /source/requirements.txt "/source[otel,picker]"

RUN useradd --uid 10001 --user-group --home-dir /cache --create-home prefixgate
USER 10001:10001
WORKDIR /cache
ENV HOME=/cache PREFIXGATE_HOST=0.0.0.0

EXPOSE 8000
ENTRYPOINT ["prefixgate"]
CMD ["serve"]
