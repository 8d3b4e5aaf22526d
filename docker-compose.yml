# Both services on DynamoDB Local, for development. They have no TLS or tokens, so ports open on 127.0.0.1 only.
name: tracegrid

x-tracegrid: &tracegrid
  build: .
  init: true
  environment:
    TRACEGRID_STORE: dynamodb:tracegrid
    AWS_ENDPOINT_URL: http://dynamodb:8000
    AWS_DEFAULT_REGION: us-east-1
    AWS_ACCESS_KEY_ID: local
    AWS_SECRET_ACCESS_KEY: local

x-server: &server
  <<: *tracegrid
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    init:
      condition: service_completed_successfully

x-probe: &probe
  interval: 5s
  timeout: 10s
  retries: 3
  start_period: 30s

services:
  dynamodb:
    image: amazon/dynamodb-local:3.3.2
    command: [-jar, DynamoDBLocal.jar, -sharedDb, -dbPath, /data, -disableTelemetry]
    user: root # a new volume belongs to root, and the image's own user could not write to it
    restart: unless-stopped
    volumes: ["dynamodb:/data"]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *probe
      # Any answer will do: an unsigned request gets a 400.
      test: [CMD, curl, --silent, --output, /dev/null, "http://127.0.0.1:8000"]

  init:
    <<: *tracegrid
    command: [init]
    depends_on:
      dynamodb:
        condition: service_healthy

  weather:
    <<: *server
    command: [serve, weather, --listen, "0.0.0.0:50051", --insecure]
    ports: ["127.0.0.1:50051:50051"]
    healthcheck:
      <<: *probe
      test: [CMD, tracegrid, health, "127.0.0.1:50051"]

  components:
    <<: *server
    command: [serve, components, --listen, "0.0.0.0:50052", --insecure]
    ports: ["127.0.0.1:50052:50052"]
    healthcheck:
      <<: *probe
      test: [CMD, tracegrid, health, "127.0.0.1:50052"]

volumes:
  dynamodb:
