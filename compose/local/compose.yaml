# A whole service on SIMULATED hardware, which protects nothing. It writes state/service.toml.
name: underseal-local
services:
  sandbox:
    image: ${SANDBOX_IMAGE:-localhost/underseal-sandbox}
    command: [up, --dir, /state, --nodes, "2"]
    user: ${SANDBOX_USER:-1000:1000}  # Whoever owns ./state.
    # Clients accept simulated hardware by default only from a relay on their own loopback.
    network_mode: host
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes:
      - ./state:/state
