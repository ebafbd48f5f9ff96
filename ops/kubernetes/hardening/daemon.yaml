apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  minReadySeconds: 5  # Lets the consumer group rebalance between two replacements.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      terminationGracePeriodSeconds: 45  # A write that is killed midway becomes `unknown`.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/name: reach}}
          matchLabelKeys: [app.kubernetes.io/component]
      containers:
        - name: reach
          ports:
            - {name: health, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          # Not the hub's own /readyz: with Kafka down, hubs must still accept outcomes and return errors to callers.
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 3
          # A high threshold, because a worker also blocks while a store is down, and then resumes by itself.
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 15
