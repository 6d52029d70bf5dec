# The cifar10 pipeline as batch jobs, written to ./runs/cifar10:
#   mkdir -p runs && HOST_USER=$(id -u):$(id -g) docker compose -f docker/compose.yaml up
# The first two jobs fetch the data and the model. The last needs no network.
x-job: &job
  image: proxygen
  build: { context: .., dockerfile: docker/Dockerfile }
  user: ${HOST_USER:-1000:1000}
  volumes: [../runs:/work, cache:/cache]
  stop_grace_period: 1m
  restart: on-failure:3

services:
  data:
    <<: *job
    command: [run, cifar10, --out, cifar10, --only, real]

  generator:
    <<: *job
    command: [run, cifar10, --out, cifar10, --only, generator]
    depends_on: { data: { condition: service_completed_successfully } }

  pipeline:
    <<: *job
    command: [run, cifar10, --out, cifar10]
    depends_on: { generator: { condition: service_completed_successfully } }
    network_mode: none
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  cache:
