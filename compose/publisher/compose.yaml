# The release log, and optionally the token issuer, at https://PUBLISHER_HOST.
# The volume `publisher` holds the log and its key, and `issuer` the token keys and accounts.
# Back both up.
name: underseal-publisher

x-publisher: &publisher
  image: ${PUBLISHER_IMAGE:-localhost/underseal-publisher}
  working_dir: /var/lib/underseal
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    UNDERSEAL_ISSUER_DIR: /var/lib/issuer

# They publish no port, so other machines reach them only through the web server's TLS.
x-server: &server
  <<: *publisher
  restart: always
  stop_grace_period: 30s

services:
  # For commands: docker compose run --rm publisher show
  publisher:
    <<: *publisher
    profiles: [commands]
    volumes:
      - publisher:/var/lib/underseal
      - issuer:/var/lib/issuer
      - ./work:/work:ro

  log:
    <<: *server
    command: [serve, --listen, "10.213.0.2:8090", --metrics-listen, "10.213.0.2:9465"]
    volumes:
      - publisher:/var/lib/underseal
    networks:
      default: {ipv4_address: 10.213.0.2}

  issuer:
    <<: *server
    profiles: [tokens]
    command: [issuer, --listen, "10.213.0.3:8083", --metrics-listen, "10.213.0.3:9467"]
    # It reads the public log. An empty folder lies over the log's key, and it cannot unmount that.
    volumes: &issuer-volumes
      - publisher:/var/lib/underseal:ro
      - {type: tmpfs, target: /var/lib/underseal/private, read_only: true}
      - issuer:/var/lib/issuer
    networks:
      default: {ipv4_address: 10.213.0.3}

  # For commands that open the issuer's database, which must not run beside the log's key:
  # docker compose run --rm accounts issuer add NAME
  accounts:
    <<: *publisher
    profiles: [commands]
    volumes: *issuer-volumes

  # Caddy gets and renews the certificate.
  web:
    image: ${CADDY_IMAGE:-caddy:2}
    restart: always
    environment:
      PUBLISHER_HOST: ${PUBLISHER_HOST:-localhost}
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data
    networks:
      default: {ipv4_address: 10.213.0.4}

  limit:
    image: ${HAPROXY_IMAGE:-haproxy:lts}
    command: [haproxy, -f, /etc/haproxy/haproxy.cfg]
    logging: {driver: none}  # Its report of a stall or a crash names a client's address.
    user: "65532:65532"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    sysctls: {net.ipv4.ip_unprivileged_port_start: 0}
    ulimits:
      nofile: 65536
    restart: always
    # IPv4 only: Docker's proxy would give every IPv6 client one address, and so one limit.
    ports: ["0.0.0.0:80:80", "0.0.0.0:443:443"]
    volumes:
      - ./haproxy.cfg:/etc/haproxy/haproxy.cfg:ro

# The proxies use addresses. Docker asks the outside about the name of a stopped service, and
# a false answer would be sent the users' API keys.
networks:
  default:
    ipam:
      config:
        - {subnet: 10.213.0.0/28, gateway: 10.213.0.1, ip_range: 10.213.0.8/29}

volumes:
  publisher:
  issuer:
  certificates:
