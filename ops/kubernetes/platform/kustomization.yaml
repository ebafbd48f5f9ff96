# The platform, for your own Kafka, PostgreSQL and Redis. See docs/deployment.md for the secrets it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: reach
resources: [migrate.yaml, hub.yaml, router.yaml, coordinator.yaml, recorder.yaml, scaling.yaml]
components: [../hardening]
labels:
  - {pairs: {app.kubernetes.io/name: reach}, includeSelectors: true}
images:
  - {name: reach, newName: registry.example.com/reach, newTag: 0.1.0}
configMapGenerator:
  - name: reach-settings
    options:
      labels: {app.kubernetes.io/component: migrate}  # So that it is applied with the job, ahead of the rest.
    literals:
      - REACH_URL=https://reach.example.com
      - REACH_KAFKA=kafka.example.com:9093
      - REACH_KAFKA_SCRAM=true
      - REACH_LOG__PARTITIONS=12
patches:
  - target: {kind: Deployment|Job}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom
        value: [{configMapRef: {name: reach-settings}}, {secretRef: {name: reach-platform}}]
  # Only these two manage Kafka's users.
  - target: {kind: Deployment|Job, name: reach-hub|reach-migrate}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: {secretRef: {name: reach-kafka-admin, optional: true}}
  # Only the hub verifies the webhooks of triggers.
  - target: {kind: Deployment, name: reach-hub}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: {secretRef: {name: reach-hooks, optional: true}}
