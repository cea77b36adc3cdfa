# docs/operating/containers.md explains this file.

x-jobspace: &jobspace
  image: ${JOBSPACE_IMAGE:-jobspace:local}
  build:
    context: .
    args:
      BUILD_IMAGE: ${BUILD_IMAGE:-rust:1-bookworm}
      RUN_IMAGE: ${RUN_IMAGE:-debian:bookworm-slim}
  restart: unless-stopped

x-checks: &checks
  interval: 3s
  timeout: 5s
  retries: 5
  start_period: 60s

x-server: &server
  <<: *jobspace
  healthcheck:
    <<: *checks
    test: [CMD, space, ready, "https://127.0.0.1:7878"]

# Gives the takers a token of their own, once.
x-enrol: &enrol
  <<: *jobspace
  restart: "no"
  command:
    - sh
    - -c
    - test -s /secrets/takers.toml || space token create takers --role taker --access-file /secrets/takers.toml >/dev/null

x-taker: &taker
  <<: *jobspace
  command: [job-taker, --config, /site.toml]
  environment:
    SPACE_ACCESS: /secrets/takers.toml
  # Running jobs get this long to finish.
  stop_grace_period: 1m
  healthcheck:
    <<: *checks
    test: [CMD, space, ready]

x-cluster-server: &cluster-server
  <<: *server
  profiles: [cluster]
  command:
    - sh
    - -c
    - >-
      PGPASSWORD=$$(cat /secrets/password) exec space-server --data /data --listen 0.0.0.0:7878
      --url https://balancer:7878 --files /files --secret-file /keys/secret
      --store 'postgres://jobspace@postgres/jobspace?sslmode=disable'
  depends_on:
    postgres: {condition: service_healthy}

services:
  server:
    <<: *server
    command: [space-server, --data, /data, --listen, "0.0.0.0:7878", --url, "https://server:7878"]
    ports: ["${JOBSPACE_PORT:-127.0.0.1:7878}:7878"]
    volumes: ["data:/data"]

  enrol:
    <<: *enrol
    volumes: ["data:/data:ro", "takers:/secrets"]
    depends_on:
      server: {condition: service_healthy}

  taker:
    <<: *taker
    volumes: ["takers:/secrets:ro", "./deploy/site.toml:/site.toml:ro"]
    depends_on:
      enrol: {condition: service_completed_successfully}

  password:
    <<: *jobspace
    profiles: [cluster]
    restart: "no"
    command: [sh, -c, "test -s /secrets/password || od -An -N24 -tx1 /dev/urandom | tr -d ' \\n' >/secrets/password"]
    volumes: ["password:/secrets"]

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    profiles: [cluster]
    restart: unless-stopped
    environment:
      POSTGRES_USER: jobspace
      POSTGRES_PASSWORD_FILE: /secrets/password
    volumes: ["postgres:/var/lib/postgresql/data", "password:/secrets:ro"]
    healthcheck:
      <<: *checks
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, jobspace]
    depends_on:
      password: {condition: service_completed_successfully}

  server-a:
    <<: *cluster-server
    volumes: ["data-a:/data", "files:/files", "keys:/keys", "password:/secrets:ro"]

  server-b:
    <<: *cluster-server
    volumes: ["data-b:/data", "files:/files", "keys:/keys", "password:/secrets:ro"]

  balancer:
    image: ${BALANCER_IMAGE:-haproxy:lts}
    profiles: [cluster]
    restart: unless-stopped
    ports: ["${JOBSPACE_CLUSTER_PORT:-127.0.0.1:7879}:7878"]
    volumes: ["./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    depends_on:
      server-a: {condition: service_healthy}
      server-b: {condition: service_healthy}

  cluster-enrol:
    <<: *enrol
    profiles: [cluster]
    # The balancer may take a moment to listen.
    restart: on-failure:5
    volumes: ["data-a:/data:ro", "cluster-takers:/secrets"]
    depends_on:
      balancer: {condition: service_started}

  cluster-taker:
    <<: *taker
    profiles: [cluster]
    volumes: ["cluster-takers:/secrets:ro", "./deploy/site.toml:/site.toml:ro"]
    depends_on:
      cluster-enrol: {condition: service_completed_successfully}

volumes:
  data:
  takers:
  password:
  postgres:
  data-a:
  data-b:
  files:
  keys:
  cluster-takers:
