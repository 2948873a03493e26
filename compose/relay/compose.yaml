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

  # It ends TLS, adds HTTP/2 and limits the connections from each address.
  front:
    <<: *server
    image: ${HAPROXY_IMAGE:-haproxy:lts}
    command: [haproxy, -W, -db, -f, /etc/haproxy/haproxy.cfg]
    # Its report of a stall or a crash names a client's address. To see why it does not start:
    # docker compose run --rm front haproxy -c -f /etc/haproxy/haproxy.cfg
    logging: {driver: none}
    user: "65532:65532"
    stop_signal: SIGUSR1  # Lets streams finish.
    environment: {RELAY_ADDRESS: "10.213.1.3:8080", OPENSSL_CONF: /etc/haproxy/openssl.cnf}
    networks:
      default: {ipv4_address: 10.213.1.2}
    # IPv4 only: Docker's proxy would give every IPv6 client one address, and so one rate limit.
    ports: ["0.0.0.0:443:8443"]
    volumes:
      - ./haproxy.cfg:/etc/haproxy/haproxy.cfg:ro
      - ./openssl.cnf:/etc/haproxy/openssl.cnf:ro
      - ./config:/etc/underseal:ro

# Addresses are fixed. Docker asks the outside about the name of a stopped service, and a false
# answer would be sent the clients' addresses.
networks:
  default:
    ipam:
      config:
        - {subnet: 10.213.1.0/28, gateway: 10.213.1.1, ip_range: 10.213.1.8/29}
