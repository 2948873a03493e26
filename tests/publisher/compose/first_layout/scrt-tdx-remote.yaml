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
      - seccomp=unconfined
    ulimits:
      core: 0
    restart: on-failure
    devices:
      - /dev/tdx_guest:/dev/tdx_guest
    stop_grace_period: '30s'
    ports:
      - '443:8443'
    networks:
      outside: {}
    environment:
      UNDERSEAL_TLS_CERTIFICATE: ${UNDERSEAL_TLS_CERTIFICATE}
      UNDERSEAL_TLS_KEY: ${UNDERSEAL_TLS_KEY}
      UNDERSEAL_RELAY_CREDENTIAL: ${UNDERSEAL_RELAY_CREDENTIAL}
      UNDERSEAL_BACKEND_API_KEY: ${UNDERSEAL_BACKEND_API_KEY}
      UNDERSEAL_SPENT_STORE: ${UNDERSEAL_SPENT_STORE}
      UNDERSEAL_CONFIG: |
        version = 1
        listen = "0.0.0.0:8443"

        [hardware]
        provider = "tdx-guest"
        attest_url = "https://172.17.0.1:29343"
        gpu = false

        [log]
        url = "https://_LOG_URL_"
        key = "_LOG_KEY_"

        [[models]]
        name = "_MODEL_"
        api_url = "https://_BACKEND_HOST_"
        weights_sha256 = "_WEIGHTS_SHA256_"
        server = "vllm"
        tags = [
            "tee",
        ]
        extra_fields = []

        [models.backend]
        compose_sha256 = "_BACKEND_COMPOSE_SHA256_"
        gpu = true
        pins_weights = false

        [[models.backend.images]]
        platform = "tdx"
        template_name = "_TEMPLATE_"
        vm_type = "prod"
        artifacts_ver = "_VERSION_"
        mrtd = "_MRTD_"
        rtmr0 = "_RTMR0_"
        rtmr1 = "_RTMR1_"
        rtmr2 = "_RTMR2_"
        rootfs_data = "_ROOTFS_DATA_"

        [policy]
        tdx_statuses = [
            "UpToDate",
        ]

        [policy.snp_floor]

        [tokens]
        max_request_bytes = 4194304
        max_output_tokens = 8192
networks:
  outside: {}
