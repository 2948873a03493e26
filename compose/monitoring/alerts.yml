# A gateway's counters have noise and move in steps of about 128, so its rules look back far
# and overlook a few dozen.
groups:
  - name: underseal-all
    rules:
      - alert: UndersealDown
        expr: up{job=~"underseal-.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics. It is down, or refuses this Prometheus."

  - name: underseal-gateway
    rules:
      - alert: GatewayCannotServe
        expr: underseal_gateway_trouble{reason!="draining"} == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot serve a prompt: {{ $labels.reason }}."

      - alert: GatewayExpiring
        expr: underseal_gateway_expiry_timestamp_seconds{what=~"release|certificate"} - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.what }} of {{ $labels.instance }} expires within two weeks. Replace it."

      - alert: GatewayEvidenceNotRenewed
        expr: |
          underseal_gateway_expiry_timestamp_seconds{what="collateral"} - time() < 2 * 86400
          or underseal_gateway_expiry_timestamp_seconds{what=~"gpu_token|backend_evidence"} - time() < 600
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.what }} of {{ $labels.instance }} is about to expire. See that it can reach its hardware vendors."

      - alert: GatewayCheckpointOld
        expr: time() - underseal_gateway_cosigned_timestamp_seconds > 1200
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had no fresh checkpoint for 20 minutes. See that it can reach the log."

      - alert: GatewaySlowQuotes
        expr: underseal_gateway_quote_seconds > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A quote takes {{ $labels.instance }} over 2 seconds, and new clients wait for it."

      - alert: GatewayRestarting
        expr: changes(underseal_gateway_start_timestamp_seconds[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting."

      - alert: GatewayFull
        expr: |
          sum by (instance) (increase(underseal_gateway_prompts_queued_total[30m]))
          + sum by (instance) (increase(underseal_gateway_requests_total{outcome=~"busy|overloaded"}[30m]))
          > 64 + 0.25 * sum by (instance) (increase(underseal_gateway_requests_total{outcome="answered"}[30m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Many prompts find no free slot at {{ $labels.instance }}. Add a node."

      - alert: GatewayFailingPrompts
        expr: |
          sum by (instance) (increase(underseal_gateway_requests_total{outcome=~"model_error|backend_failed|backend_timeout"}[30m]))
          > 64 + 0.05 * sum by (instance) (increase(underseal_gateway_requests_total{outcome="answered"}[30m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The model server of {{ $labels.instance }} fails many prompts."

  - name: underseal-relay
    rules:
      - alert: RelayNodeFailing
        expr: |
          sum by (node) (rate(underseal_relay_node_requests_total{outcome=~"gateway_unreachable|gateway_refused|bad_gateway|cut"}[5m]))
          > 0.2 * sum by (node) (rate(underseal_relay_node_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over a fifth of the requests for {{ $labels.node }} fail. Check the node, its certificate and the credential."

      - alert: RelayTurningClientsAway
        expr: |
          sum by (instance) (rate(underseal_relay_requests_total{outcome=~"rate_limited|overloaded"}[5m]))
          > 0.05 * sum by (instance) (rate(underseal_relay_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns requests away. It is full or flooded, or sees all clients at one address."

      - alert: RelayHasNoNodes
        expr: underseal_relay_nodes == 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no nodes, and refuses every request."

      - alert: RelayReloadFailed
        expr: underseal_relay_reload_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} still runs on its old files. Run underseal-relay --check."

      - alert: RelayWorkerDied
        expr: increase(underseal_relay_worker_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.instance }} died, and its answers were cut."

      - alert: RelayCertificateExpiring
        expr: underseal_relay_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A certificate in {{ $labels.file }} of {{ $labels.instance }} expires within two weeks."

  - name: underseal-publisher
    rules:
      - alert: LogNotCosigned
        expr: underseal_log_state{state=~"no_quorum|cannot_cosign|not_signing"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The log is in the state {{ $labels.state }}. Clients refuse every node once its checkpoint is stale."

      - alert: LogCheckpointExpiring
        expr: |
          underseal_log_checkpoint_expiry_timestamp_seconds - time() < 1800
          and delta(underseal_log_checkpoint_expiry_timestamp_seconds[5m]) <= 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The checkpoint is not renewed. Clients will refuse every node within 30 minutes, or do so now."

      - alert: LogWitnessFailing
        expr: underseal_log_witnesses_failing > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A witness does not cosign the log."

      - alert: ReleaseExpiring
        expr: underseal_log_release_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A release expires within two weeks. Renew or revoke it."

      - alert: WitnessSawInconsistency
        expr: increase(underseal_witness_requests_total{outcome="inconsistent"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} was shown a fork, or a bad proof, which anyone can send. Audit the log."

      - alert: WitnessFailing
        expr: increase(underseal_witness_requests_total{outcome="failed"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its state, and cosigns nothing."

      - alert: IssuerNotReady
        expr: underseal_issuer_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read its keys or books, and issues no token."

      - alert: IssuerTurningClientsAway
        expr: |
          sum by (instance) (rate(underseal_issuer_requests_total{outcome=~"overloaded|unavailable"}[5m]))
          > 0.05 * sum by (instance) (rate(underseal_issuer_requests_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot serve some requests for tokens."

      - alert: IssuerCertificateExpiring
        expr: underseal_issuer_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within two weeks."
