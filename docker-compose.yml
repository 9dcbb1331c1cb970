# A trial stack. Send mail for example.net to 127.0.0.1:2525, and read it at http://127.0.0.1:8025.
services:
  accfilter:
    build:
      context: .
      dockerfile: deploy/Dockerfile
    environment:
      ACCFILTER_MODEL: ${ACCFILTER_MODEL:-starter}
      ACCFILTER_MODE: ${ACCFILTER_MODE:-observe}
      ACCFILTER_HTTP_TOKEN: ${ACCFILTER_HTTP_TOKEN:-}
    volumes:
      - state:/var/lib/accfilter
    ports:
      - 127.0.0.1:11343:11343
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    stop_grace_period: 45s
    restart: unless-stopped

  postfix:
    build: deploy/compose
    environment:
      DOMAIN: example.net
      MILTER: accfilter:11340
      SINK: "[sink]:1025"
    ports:
      - 127.0.0.1:2525:25
    depends_on:
      - accfilter
      - sink

  sink:
    image: axllent/mailpit:v1.21
    ports:
      - 127.0.0.1:8025:8025

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:11.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/accfilter.json
    volumes:
      - ./deploy/compose/grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/grafana/accfilter.json:/etc/grafana/accfilter.json:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  state:
