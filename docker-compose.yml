# A federation in twelve containers: `docker compose up`. docs/compose.md describes the variables.

x-service: &service
  image: ${FEDLEDGER_IMAGE:-fedledger}
  pull_policy: never
  user: ${FEDLEDGER_USER:-1000:1000}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  environment:
    FEDLEDGER_LOG: ${FEDLEDGER_LOG:-text}
    FEDLEDGER_RECORDS: ${FEDLEDGER_RECORDS:-100000}
    FEDLEDGER_CEILING: ${FEDLEDGER_CEILING:-8}
  healthcheck:
    test: find /state/home/alive -newermt '30 seconds ago' | grep -q .
    interval: 5s
    start_period: 5m

x-aggregator: &aggregator
  <<: *service
  command: serve aggregator
  networks: [aggregators]
  depends_on: &after-gateway { gateway: { condition: service_healthy } }

x-peer: &peer
  <<: *service
  networks: [peers]
  depends_on: *after-gateway
  restart: on-failure # A peer exits when the federation ends.

# A peer's own folder in FEDLEDGER_DATA. Without that variable it gets ./docker, which holds no data.
x-data: &data { type: bind, target: /data, read_only: true, bind: { create_host_path: true } }

services:
  chain:
    <<: *service
    build: { context: ., args: [BASE, TORCH_INDEX] } # The one image, which all services use.
    command: serve chain
    networks: [owner]
    volumes: [chain:/state]

  ipfs:
    <<: *service
    command: serve ipfs
    networks: { owner: { aliases: [ipfs-api] }, aggregators: {} }
    volumes: [ipfs:/state, swarm-key:/swarm]

  gateway:
    <<: *service
    command: serve gateway
    networks: [owner, aggregators, peers, published]
    ports: ["127.0.0.1:${FEDLEDGER_PORT:-8443}:8443"]
    depends_on: { chain: { condition: service_healthy }, ipfs: { condition: service_healthy } }
    volumes:
      - gateway:/state
      - swarm-key:/swarm:ro
      - { type: bind, source: "${FEDLEDGER_PLAN:-./docker/plan.toml}", target: /plan.toml, read_only: true }
      - aggregator-1-invite:/invites/aggregator-1
      - aggregator-2-invite:/invites/aggregator-2
      - aggregator-3-invite:/invites/aggregator-3
      - peer-1-invite:/invites/peer-1
      - peer-2-invite:/invites/peer-2
      - peer-3-invite:/invites/peer-3
      - peer-4-invite:/invites/peer-4
      - peer-5-invite:/invites/peer-5
      - peer-6-invite:/invites/peer-6

  aggregator-1:
    <<: *aggregator
    hostname: aggregator-1
    volumes: [aggregator-1:/state, aggregator-1-invite:/invite:ro]
  aggregator-2:
    <<: *aggregator
    hostname: aggregator-2
    volumes: [aggregator-2:/state, aggregator-2-invite:/invite:ro]
  aggregator-3:
    <<: *aggregator
    hostname: aggregator-3
    volumes: [aggregator-3:/state, aggregator-3-invite:/invite:ro]

  peer-1:
    <<: *peer
    hostname: peer-1
    command: serve peer 1/6
    volumes: [peer-1:/state, peer-1-invite:/invite:ro, { <<: *data, source: "${FEDLEDGER_DATA:-./docker}${FEDLEDGER_DATA:+/peer-1}" }]
  peer-2:
    <<: *peer
    hostname: peer-2
    command: serve peer 2/6
    volumes: [peer-2:/state, peer-2-invite:/invite:ro, { <<: *data, source: "${FEDLEDGER_DATA:-./docker}${FEDLEDGER_DATA:+/peer-2}" }]
  peer-3:
    <<: *peer
    hostname: peer-3
    command: serve peer 3/6
    volumes: [peer-3:/state, peer-3-invite:/invite:ro, { <<: *data, source: "${FEDLEDGER_DATA:-./docker}${FEDLEDGER_DATA:+/peer-3}" }]
  peer-4:
    <<: *peer
    hostname: peer-4
    command: serve peer 4/6
    volumes: [peer-4:/state, peer-4-invite:/invite:ro, { <<: *data, source: "${FEDLEDGER_DATA:-./docker}${FEDLEDGER_DATA:+/peer-4}" }]
  peer-5:
    <<: *peer
    hostname: peer-5
    command: serve peer 5/6
    volumes: [peer-5:/state, peer-5-invite:/invite:ro, { <<: *data, source: "${FEDLEDGER_DATA:-./docker}${FEDLEDGER_DATA:+/peer-5}" }]
  peer-6:
    <<: *peer
    hostname: peer-6
    command: serve peer 6/6
    volumes: [peer-6:/state, peer-6-invite:/invite:ro, { <<: *data, source: "${FEDLEDGER_DATA:-./docker}${FEDLEDGER_DATA:+/peer-6}" }]

networks:
  owner: { internal: true }
  aggregators: { internal: true }
  peers: { internal: true }
  published: {} # Docker publishes no port from an internal network.

volumes: {
  chain, ipfs, gateway, swarm-key,
  aggregator-1, aggregator-2, aggregator-3,
  aggregator-1-invite, aggregator-2-invite, aggregator-3-invite,
  peer-1, peer-2, peer-3, peer-4, peer-5, peer-6,
  peer-1-invite, peer-2-invite, peer-3-invite, peer-4-invite, peer-5-invite, peer-6-invite
  }
