# FLOWER_BASIC_AUTH=user:password docker compose up
# docker compose exec worker speechfleet transcribe /audio/call.mp3
name: speechfleet

x-fleet: &fleet
  build: .
  restart: unless-stopped
  init: true
  depends_on:
    redis:
      condition: service_healthy
  environment: &environment
    SPEECHFLEET_REDIS_URL: redis://redis:6379/0
    SPEECHFLEET_INPUT_ROOTS: /audio

services:
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes"]
    restart: unless-stopped
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 15

  worker:
    <<: *fleet
    command: [speechfleet, worker]
    stop_grace_period: 1m
    volumes:
      - data:/data
      - ./audio:/audio:ro

  beat:
    <<: *fleet
    command: [speechfleet, beat]

  flower:
    <<: *fleet
    command: [speechfleet, flower, --host, 0.0.0.0]
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:-}
    ports:
      - 127.0.0.1:5555:5555

volumes:
  data:
  redis:
