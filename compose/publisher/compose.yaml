# The release log, and optionally the token issuer, at https://PUBLISHER_HOST.
# The volume `publisher` holds the log and its keys: back it up.
name: underseal-publisher

x-publisher: &publisher
  image: ${PUBLISHER_IMAGE:-localhost/underseal-publisher}
  working_dir: /var/lib/underseal
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - publisher:/var/lib/underseal
    - ./work:/work:ro

x-server: &server
  <<: *publisher
  # They listen on the web server's loopback, so nothing reaches them without TLS.
  network_mode: service:web
  restart: always
  stop_grace_period: 30s

services:
  # For commands: docker compose run --rm publisher show
  publisher:
    <<: *publisher
    profiles: [commands]

  log:
    <<: *server
    command: [serve, --listen, "127.0.0.1:8090"]

  issuer:
    <<: *server
    profiles: [tokens]
    command: [issuer, --listen, "127.0.0.1:8083"]

  # Caddy gets and renews the certificate.
  web:
    image: ${CADDY_IMAGE:-caddy:2}
    restart: always
    environment:
      PUBLISHER_HOST: ${PUBLISHER_HOST:-localhost}
    ports: ["80:80", "443:443"]
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data

volumes:
  publisher:
  certificates:
