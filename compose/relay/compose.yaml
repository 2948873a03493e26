# A relay on one machine. See docs/guides/relay-operator.md for the files that go in config/.
name: underseal-relay
services:
  relay:
    image: ${RELAY_IMAGE:-localhost/underseal-relay}
    command: [--config, /etc/underseal/relay.toml]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 65536
    restart: always
    # Without it, Docker takes `kill -s HUP` for a stop, and never restarts the relay afterwards.
    stop_signal: SIGTERM
    stop_grace_period: 30s
    ports:
      # IPv4 only: Docker's proxy would give every IPv6 client one address, and so one rate limit.
      - "0.0.0.0:443:8443"
      - "127.0.0.1:9464:9464"
    volumes:
      - ./config:/etc/underseal:ro
