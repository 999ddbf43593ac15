# A gateway, Redis and two workers on one machine. docs/deployment.md shows how to start it.
name: prefixgate

x-hardened: &hardened
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped

services:
  gateway:
    <<: *hardened
    build: {context: .., dockerfile: deploy/docker/gateway.Dockerfile}
    command: [serve]
    environment:
      PREFIXGATE_API_KEY: ${API_KEY:?set it in deploy/.env}
      PREFIXGATE_ADMIN_KEY: ${ADMIN_KEY:?set it in deploy/.env}
      PREFIXGATE_WORKER_API_KEY: ${WORKER_KEY:?set it in deploy/.env}
      PREFIXGATE_SECRET: ${HASH_SECRET:?set it in deploy/.env}
      PREFIXGATE_REDIS__URL: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379
      PREFIXGATE_DISCOVERY__DNS: http://worker:8100  # The name resolves to every replica.
      PREFIXGATE_BATCH__FOLDER: /cache/batches
      HF_TOKEN:
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    volumes: [gateway:/cache]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 5s
      start_period: 30m  # For a worker to download and load its model.
    stop_grace_period: 130s
    # So it stops first, and its open requests can finish.
    depends_on: [redis, worker]

  worker:
    <<: *hardened
    build: {context: .., dockerfile: deploy/docker/worker.Dockerfile}
    command: ["--model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --cache-events=true]
    environment:
      PREFIXGATE_WORKER_API_KEY: ${WORKER_KEY:?set it in deploy/.env}
      OMP_NUM_THREADS: ${WORKER_THREADS:-1}  # Workers that each take every core stall each other.
      HF_TOKEN:
    volumes: [models:/cache]
    deploy:
      replicas: ${WORKERS:-2}
    stop_grace_period: 130s

  redis:
    <<: *hardened
    image: redis:7.2-alpine
    user: 10001:10001
    # Nothing is saved: the gateway fills an empty Redis from its own copy.
    command: [redis-server, --requirepass, "${REDIS_PASSWORD:?set it in deploy/.env}", --save, ""]

volumes:
  gateway:
  models:
