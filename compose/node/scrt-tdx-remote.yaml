name: underseal
services:
  gateway:
    image: _GATEWAY_IMAGE_
    user: 0:0
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
      - seccomp=unconfined
    ulimits:
      core: 0
    restart: on-failure
    stop_grace_period: 630s
    ports:
      - 443:8443
    networks:
      outside: {}
    devices:
      - /dev/tdx_guest:/dev/tdx_guest
    entrypoint:
      - /usr/bin/python3.11
      - -ISc
      - |
        import os, sys
        end = sys.argv.index("--")
        kept = {name: os.environ[name] for name in sys.argv[1:end]}
        os.execve(sys.argv[end + 1], sys.argv[end + 1 :], kept)
      - UNDERSEAL_TLS_CERTIFICATE
      - UNDERSEAL_TLS_KEY
      - UNDERSEAL_RELAY_CREDENTIAL
      - UNDERSEAL_BACKEND_API_KEY
      - UNDERSEAL_SPENT_STORE
      - UNDERSEAL_CONFIG
      - --
      - /usr/local/bin/underseal-gateway
    environment:
      LD_PRELOAD: ""
      LD_LIBRARY_PATH: ""
      LD_AUDIT: ""
      GLIBC_TUNABLES: ""
      GCONV_PATH: ""
      LOCPATH: ""
      NVIDIA_VISIBLE_DEVICES: void
      UNDERSEAL_TLS_CERTIFICATE: ${UNDERSEAL_TLS_CERTIFICATE}
      UNDERSEAL_TLS_KEY: ${UNDERSEAL_TLS_KEY}
      UNDERSEAL_RELAY_CREDENTIAL: ${UNDERSEAL_RELAY_CREDENTIAL}
      UNDERSEAL_BACKEND_API_KEY: ${UNDERSEAL_BACKEND_API_KEY}
      UNDERSEAL_SPENT_STORE: ${UNDERSEAL_SPENT_STORE}
      UNDERSEAL_CONFIG: |
        #_Keep_this_long_line:_it_stops_SecretVM_from_folding_the_text_that_follows.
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
    env_file:
      - usr/.env
networks:
  outside: {}
x-secretvm:
  private_mode: true
  endpoints_mask: "01000"
