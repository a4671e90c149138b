# A Postgres for development and tests: postgres://a2a:a2a@127.0.0.1:5433/a2a
services:
  postgres:
    image: postgres:18
    command: ["postgres", "-c", "max_connections=300"]
    environment:
      POSTGRES_USER: a2a
      POSTGRES_PASSWORD: a2a
      POSTGRES_DB: a2a
    ports:
      - "127.0.0.1:${POSTGRES_PORT:-5433}:5432"
    healthcheck:
      # Over TCP, because the image first runs a temporary server on the socket alone.
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "a2a", "-d", "a2a"]
      interval: 1s
      timeout: 3s
      retries: 60
