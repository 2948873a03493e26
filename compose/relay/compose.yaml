# A relay on one machine. See docs/guides/relay-operator.md for the files that go in config/.
name: underseal-relay

x-server: &server
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    nofile: 65536
  restart: always
  # Without it, Docker takes `kill -s HUP` for a stop, and never restarts the relay afterwards.
  stop_signal: SIGTERM
  stop_grace_period: 30s

services:
  relay:
    <<: *server
    image: ${RELAY_IMAGE:-localhost/underseal-relay}
    command: [--config, /etc/underseal/relay.toml]
    networks:
      default: {ipv4_address: 10.213.1.3}
    ports: ["127.0.0.1:9464:9464"]
    volumes:
      - ./config:/etc/underseal:ro

  # It adds HTTP/2, without which a browser runs only six streams. Its configuration keeps no log,
  # and offers neither TLS tickets nor HTTP/3, which would link a device's addresses.
  front:
    <<: *server
    image: ${CADDY_IMAGE:-caddy:2}
    command: [caddy, run, --config, /etc/caddy/caddy.json]
    user: "65532:65532"
    cap_add: [NET_BIND_SERVICE]  # The image's program does not start without it.
    environment: {RELAY_ADDRESS: "10.213.1.3:8080", XDG_CONFIG_HOME: /tmp, XDG_DATA_HOME: /tmp}
    tmpfs: ["/tmp:mode=1777"]
    networks:
      default: {ipv4_address: 10.213.1.2}
    # IPv4 only: Docker's proxy would give every IPv6 client one address, and so one rate limit.
    ports: ["0.0.0.0:443:8443"]
    volumes:
      - ./caddy.json:/etc/caddy/caddy.json:ro
      - ./config:/etc/underseal:ro

# Addresses are fixed. Docker asks the outside about the name of a stopped service, and a false
# answer would be sent the clients' addresses.
networks:
  default:
    ipam:
      config:
        - {subnet: 10.213.1.0/28, gateway: 10.213.1.1, ip_range: 10.213.1.8/29}
