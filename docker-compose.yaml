# docs/deploying.md says how to use this. Its three secrets come from .env or the environment.
name: speechfleet

# Each service gets an image name of its own, since builds of one name collide. They share all their layers.
x-fleet: &fleet
  build: { context: ., target: cpu }
  pull_policy: build
  restart: unless-stopped
  init: true
  depends_on:
    redis: { condition: service_healthy }
  environment: &environment
    SPEECHFLEET_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env, in letters and digits}@redis:6379/0
    SPEECHFLEET_INPUT_ROOTS: /audio

x-worker: &worker
  <<: *fleet
  stop_grace_period: 1m
  # Docker's 64 MB of /dev/shm is too little for a function that passes tensors between processes. Unused room is free.
  shm_size: 2gb
  volumes:
    - data:/data
    - ./audio:/audio:ro
  healthcheck:
    test: [CMD-SHELL, "speechfleet status --json | grep -qF \"\\\"name\\\":\\\"$$(uname -n)-\""]
    interval: 30s
    start_period: 1m

services:
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD}"]
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes:
      - redis:/data
    ports:
      - 127.0.0.1:6379:6379
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30

  worker:
    <<: *worker
    image: speechfleet:cpu
    command: [speechfleet, worker]
    environment: &worker-environment
      <<: *environment
      HF_TOKEN: "${HF_TOKEN:-}"

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    image: speechfleet:cuda
    build: { context: ., target: cuda }
    command: [speechfleet, worker]
    environment:
      <<: *worker-environment
      SPEECHFLEET_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  beat:
    <<: *fleet
    command: [speechfleet, beat]
    healthcheck:
      test: [CMD-SHELL, "speechfleet status --json | grep -qF '\"beat\":true'"]
      interval: 30s
      start_period: 1m

  gateway:
    <<: *fleet
    command: [speechfleet, gateway, --host, 0.0.0.0]
    environment:
      <<: *environment
      SPEECHFLEET_GATEWAY__API_KEYS: ${API_KEYS:?set it in .env}
      SPEECHFLEET_GATEWAY__FLOWER_URL: http://127.0.0.1:5555
    volumes:
      - data:/data
    ports:
      - 127.0.0.1:8470:8470
    healthcheck:
      # A certificate is for the gateway's public name, so it can't be verified on loopback.
      test:
        - CMD
        - python
        - -c
        - |
          import httpx2
          from speechfleet.host.settings_loader import load_settings
          scheme = "https" if load_settings().gateway.tls_certificate else "http"
          httpx2.get(f"{scheme}://127.0.0.1:8470/readyz", verify=False, trust_env=False).raise_for_status()
      interval: 10s
      start_period: 30s

  flower:
    <<: *fleet
    command: [speechfleet, flower, --host, 0.0.0.0]
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:?set it in .env, as user:password}
    ports:
      - 127.0.0.1:5555:5555
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 10s
      start_period: 30s

volumes:
  data:
  redis:
