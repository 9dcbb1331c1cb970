FROM debian:12-slim
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends postfix \
    && rm -rf /var/lib/apt/lists/*
COPY start-postfix /usr/local/bin/
EXPOSE 25
ENTRYPOINT ["start-postfix"]
