# A coordinator and two CPU workers on one machine. From this folder:
#
#   for key in SKEIN_API_KEY SKEIN_ADMIN_KEY SKEIN_CLUSTER_TOKEN; do echo "$key=$(openssl rand -hex 24)"; done > .env
#   docker compose up --build
#
# The live view is then at http://127.0.0.1:7450. For an NVIDIA card instead, set SKEIN_MODEL and run
# `docker compose up --build coordinator gpu-worker`.
name: skein

x-container: &container
  image: skein:local
  build: { context: .., dockerfile: deploy/Dockerfile, target: cpu }
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than a drain, which takes at most 90 seconds.
  stop_grace_period: 105s

x-worker: &worker
  <<: *container
  image: skein-worker:local
  command: [worker, "--coordinator=coordinator:7450", "--listen=0.0.0.0:7451", --weight-cache=/var/cache/skein/weights]
  volumes: ["cache:/var/cache/skein"]
  environment: &worker-environment
    SKEIN_CLUSTER_TOKEN: ${SKEIN_CLUSTER_TOKEN:?see the top of compose.yaml}
    SKEIN_BACKEND: cpu

services:
  coordinator:
    <<: *container
    command: [serve, "--listen=0.0.0.0:7450", --state-store=/var/lib/skein/states]
    ports: ["127.0.0.1:7450:7450"]
    volumes: ["cache:/var/cache/skein", "states:/var/lib/skein"]
    environment:
      SKEIN_MODEL: ${SKEIN_MODEL:-tiny}
      SKEIN_API_KEY: ${SKEIN_API_KEY:?see the top of compose.yaml}
      SKEIN_ADMIN_KEY: ${SKEIN_ADMIN_KEY:?see the top of compose.yaml}
      SKEIN_CLUSTER_TOKEN: ${SKEIN_CLUSTER_TOKEN:?see the top of compose.yaml}
      HF_TOKEN: ${HF_TOKEN:-}

  worker:
    <<: *worker
    deploy: { replicas: 2 }

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: skein:local-cuda
    build: { context: .., dockerfile: deploy/Dockerfile, target: cuda }
    environment:
      <<: *worker-environment
      SKEIN_BACKEND: cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  cache:
  states:
