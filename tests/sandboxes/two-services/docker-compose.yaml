services:
  client:
    build:
      dockerfile: Dockerfile
    image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
    container_name: ${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}
    command: ["sh", "-c", "sleep infinity"]
    environment:
      - TEST_DIR=${T_BENCH_TEST_DIR}
      - LIBRARY=${T_BENCH_TASK_DOCKER_NAME_PREFIX}-library
      - PRICE=$$5
    volumes:
      - ${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}
    depends_on:
      - library

  library:
    image: debian:bookworm
    container_name: ${T_BENCH_TASK_DOCKER_NAME_PREFIX}-library
    command: ["sh", "-c", "exec httpd -f -vv -p $$PORT -h /shelf 2>/logs/library"]
    environment:
      PORT: ${PORT:-8000}
    ports:
      - "8000:8000"
    volumes:
      - ./shelf:/shelf:ro
      - ${T_BENCH_TASK_LOGS_PATH}:/logs
