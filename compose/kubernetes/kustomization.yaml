# A fleet of relays. Make the two secrets first; see docs/guides/relay-operator.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - relay.yaml
# The map's name follows its content, so a new node list rolls the fleet.
configMapGenerator:
  - name: underseal-relay
    files:
      - relay.toml
      - haproxy.cfg
      - openssl.cnf
