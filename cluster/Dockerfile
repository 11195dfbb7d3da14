# From the repository's root:  docker build -f cluster/Dockerfile -t dkm .
FROM python:3.12-slim

# tini passes a stop signal to dkm even when a script has started it.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY dkm /src/dkm
RUN pip install --no-cache-dir "/src[all]" && rm -rf /src
COPY workflows/refresh.sh /usr/local/bin/dkm-refresh

RUN useradd --uid 1000 --create-home dkm
USER 1000
WORKDIR /home/dkm
ENTRYPOINT ["tini", "-g", "--"]
CMD ["dkm", "--help"]
