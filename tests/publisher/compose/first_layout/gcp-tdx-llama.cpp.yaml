# A template: fill in each _BLANK_, or let the command do it. See docs/compose.md.
# An Underseal node, written by `underseal-publisher compose`.
# SecretVM measures these bytes: deploy the very file that was released.
name: underseal
services:
  gateway:
    image: '_GATEWAY_IMAGE_'
    user: '0:0'
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    ulimits:
      core: 0
    restart: on-failure
    volumes:
      - /sys/kernel/config:/sys/kernel/config
    stop_grace_period: '30s'
    ports:
      - '443:8443'
    networks:
      outside: {}
      model-1:
        ipv4_address: 10.213.1.2
    environment:
      UNDERSEAL_TLS_CERTIFICATE: ${UNDERSEAL_TLS_CERTIFICATE}
      UNDERSEAL_TLS_KEY: ${UNDERSEAL_TLS_KEY}
      UNDERSEAL_RELAY_CREDENTIAL: ${UNDERSEAL_RELAY_CREDENTIAL}
      UNDERSEAL_CONFIG: |
        version = 1
        listen = "0.0.0.0:8443"

        [hardware]
        provider = "configfs-tsm"
        attest_url = "https://172.17.0.1:29343"
        gpu = false

        [log]
        url = "https://_LOG_URL_"
        key = "_LOG_KEY_"

        [[models]]
        name = "_MODEL_"
        api_url = "http://10.213.1.3:8080"
        weights_sha256 = "_WEIGHTS_SHA256_"
        server = "llama.cpp"
        tags = []
        extra_fields = []

        [policy]
        tdx_statuses = [
            "UpToDate",
        ]

        [policy.snp_floor]
    depends_on:
      model-1:
        condition: service_started
  weights-1:
    image: '_GATEWAY_IMAGE_'
    user: '65532:65532'
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    ulimits:
      core: 0
    restart: 'no'
    command:
      - fetch-weights
      - --server
      - llama.cpp
      - --url
      - https://_WEIGHTS_URL_
      - --sha256
      - '_WEIGHTS_SHA256_'
      - --into
      - /weights
    networks:
      outside: {}
    volumes:
      - weights-1-_WEIGHTS_SHA256_:/weights
  model-1:
    image: '_SERVER_IMAGE_'
    user: '65532:65532'
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    ulimits:
      core: 0
    restart: on-failure
    command:
      - --model
      - /weights/model.gguf
      - --alias
      - '_MODEL_'
      - --host
      - 0.0.0.0
      - --port
      - '8080'
      - --log-disable
      - --no-slots
      - --no-ui
      - --no-cache-prompt
      - --cache-ram
      - '0'
      - --offline
    environment:
      HOME: /tmp
      NVIDIA_VISIBLE_DEVICES: void
    depends_on:
      weights-1:
        condition: service_completed_successfully
    logging:
      driver: none
    networks:
      model-1:
        ipv4_address: 10.213.1.3
    dns:
      - 127.0.0.1
    volumes:
      - weights-1-_WEIGHTS_SHA256_:/weights:ro
    tmpfs:
      - /tmp:exec
networks:
  outside: {}
  model-1:
    internal: true
    ipam:
      config:
        - subnet: 10.213.1.0/29
volumes:
  weights-1-_WEIGHTS_SHA256_: {}
