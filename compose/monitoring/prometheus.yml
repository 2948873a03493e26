# Keep the jobs of the parties that you run.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: underseal-gateway
    scheme: https
    authorization: {credentials_file: credential}
    tls_config: {ca_file: gateways.crt}
    static_configs:
      - targets: ["node-1.example:443", "node-2.example:443"]

  - job_name: underseal-relay
    static_configs:
      - targets: ["127.0.0.1:9464"]

  # Give each of these three its --metrics-listen. In compose/publisher, the log is at
  # 10.213.0.2:9465 and the issuer at 10.213.0.3:9467.
  - job_name: underseal-log
    static_configs:
      - targets: ["127.0.0.1:9465"]

  - job_name: underseal-witness
    static_configs:
      - targets: ["127.0.0.1:9466"]

  - job_name: underseal-issuer
    static_configs:
      - targets: ["127.0.0.1:9467"]
