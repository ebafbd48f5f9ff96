# Reach and the shop example on one machine: `docker compose up`. See docs/deployment.md.
name: reach

x-image: &image
  build: {context: ., dockerfile: ops/Dockerfile}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-logs: &logs
  driver: local  # Unlike the default driver, it rotates logs.

x-ready: &ready
  interval: 10s
  timeout: 8s
  retries: 6
  start_period: 2m

x-daemon: &daemon
  <<: *image
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped
  stop_grace_period: 30s
  logging: *logs
  healthcheck:
    <<: *ready
    test: [CMD, python, /opt/reach/compose/ready.py, "127.0.0.1:9464"]

x-platform: &platform
  environment: &platform-settings
    REACH_CONFIG: /secrets/platform/settings.yaml
    REACH_KAFKA: kafka:19092
    REACH_URL: http://127.0.0.1:9090  # The hub's address for agents. It is used in links.
  volumes: [&platform-secrets "platform-secrets:/secrets/platform:ro"]
  networks: [default, stores]
  depends_on:
    migrate: {condition: service_completed_successfully}

x-connector-settings: &connector-settings
  REACH_KAFKA: kafka:19092
  REACH_URL: http://hub:9090

x-connector: &connector
  <<: *daemon
  networks: [default, shop]
  depends_on:
    shop-install: {condition: service_completed_successfully}
    erp: {condition: service_healthy}

services:
  # Generates each secret once. Each has its own volume, mounted only by the services that need it.
  secrets:
    <<: *image
    command: [python, /opt/reach/compose/make_secrets.py, /secrets, "postgres:5432", "redis:6379"]
    network_mode: none
    volumes:
      - platform-secrets:/secrets/platform
      - postgres-secrets:/secrets/postgres
      - redis-secrets:/secrets/redis
      - grafana-secrets:/secrets/grafana
      - erp-secrets:/secrets/erp

  kafka:
    image: apache/kafka:4.4.0
    environment:
      CLUSTER_ID: cmVhY2gtY29tcG9zZS0wMQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # A client connects to the advertised address, so containers and the host need separate listeners.
      KAFKA_LISTENERS: CONTAINERS://0.0.0.0:19092,HOST://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 4
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    restart: unless-stopped
    stop_grace_period: 1m
    logging: *logs
    healthcheck:
      <<: *ready
      # The port opens only once the broker has caught up, and Kafka's own tools would start a JVM each time.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/19092"]

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: reach
      POSTGRES_DB: reach
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    volumes: ["postgres:/var/lib/postgresql", "postgres-secrets:/secrets/postgres:ro"]
    networks: [stores]
    shm_size: 256m
    restart: unless-stopped
    stop_grace_period: 1m
    logging: *logs
    depends_on: &after-secrets
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *ready
      # Over TCP, because the server that the image runs during initialization listens only on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=reach]

  # It holds only ephemeral state, so persistence is off.
  redis:
    image: redis:8
    user: redis
    command: [redis-server, /secrets/redis/redis.conf, --bind, 0.0.0.0, --port, "6379", --save, ""]
    volumes: ["redis-secrets:/secrets/redis:ro"]
    networks: [stores]
    restart: unless-stopped
    logging: *logs
    depends_on: *after-secrets
    healthcheck:
      <<: *ready
      test:
        - CMD-SHELL
        - REDISCLI_AUTH=$$(cat /secrets/redis/password) redis-cli -h 127.0.0.1 -p 6379 ping | grep -qx PONG

  migrate:
    <<: [*image, *platform]
    command: [reach, migrate]
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}

  hub:
    <<: [*daemon, *platform]
    command: [reach, hub]
    env_file: [{path: hooks.env, required: false}]  # The secrets of triggers' webhooks.
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      <<: *ready
      test: [CMD, python, /opt/reach/compose/ready.py, "127.0.0.1:9090"]

  router:
    <<: [*daemon, *platform]
    command: [reach, router]
    volumes: [*platform-secrets, "models:/var/cache/reach"]

  coordinator:
    <<: [*daemon, *platform]
    command: [reach, coordinator]

  recorder:
    <<: [*daemon, *platform]
    command: [reach, recorder]

  # The shop example, from here to the monitoring profile. The platform runs without it.
  erp:
    <<: *daemon
    command: [python, /opt/reach/compose/shop.py, erp, /secrets, "0.0.0.0:8100"]
    volumes: [&erp-secrets "erp-secrets:/secrets/erp:ro"]
    networks: [shop]
    depends_on: *after-secrets
    healthcheck:
      <<: *ready
      test: [CMD, python, /opt/reach/compose/ready.py, "127.0.0.1:8100"]

  shop-install:
    <<: *image
    command: [python, /opt/reach/compose/shop.py, install, /secrets, "http://erp:8100"]
    environment:
      <<: *platform-settings
      REACH_URL: http://hub:9090
    volumes: [*platform-secrets, "shop-key:/secrets/shop", "shop-reports-key:/secrets/shop_reports"]
    depends_on:
      hub: {condition: service_healthy}

  shop:
    <<: *connector
    command: [python, /opt/reach/compose/shop.py, connector, /secrets, shop.yaml]
    environment:
      <<: *connector-settings
      REACH_CONFIG: /secrets/shop/settings.yaml
    volumes: [*erp-secrets, "shop-key:/secrets/shop:ro"]

  shop-reports:
    <<: *connector
    command: [python, /opt/reach/compose/shop.py, connector, /secrets, reports.py]
    environment:
      <<: *connector-settings
      REACH_CONFIG: /secrets/shop_reports/settings.yaml
    volumes: [*erp-secrets, "shop-reports-key:/secrets/shop_reports:ro"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9091:9090"]
    volumes:
      - ./ops/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./ops/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped
    logging: *logs
    healthcheck:
      <<: *ready
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/reach.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./ops/monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/reach.yml:ro
      - ./ops/monitoring/grafana/provider.yml:/etc/grafana/provisioning/dashboards/reach.yml:ro
      - ./ops/monitoring/grafana/dashboard.json:/etc/grafana/dashboards/reach.json:ro
      - grafana-secrets:/secrets/grafana:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped
    logging: *logs
    depends_on: *after-secrets
    healthcheck:
      <<: *ready
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

networks:
  stores: {internal: true}  # PostgreSQL and Redis, isolated from the connectors.
  shop: {internal: true}

volumes:
  kafka:
  postgres:
  models:
  prometheus:
  grafana:
  platform-secrets:
  postgres-secrets:
  redis-secrets:
  grafana-secrets:
  erp-secrets:
  shop-key:
  shop-reports-key:
