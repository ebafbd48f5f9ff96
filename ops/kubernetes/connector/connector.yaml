# One Deployment for each version of a service: an old version must run until it is retired.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reach-shop-1-0-0
  labels: {app.kubernetes.io/component: shop-1-0-0}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: shop-1-0-0}
  template:
    metadata:
      labels: {app.kubernetes.io/component: shop-1-0-0}
    spec:
      containers:
        - name: reach
          image: reach
          command: [reach, connector, run, /connector/shop.yaml]
          resources:
            requests: {cpu: 250m, memory: 192Mi}
            limits: {memory: 1Gi}
          env:
            - {name: REACH_URL, value: "https://reach.example.com"}
            - {name: REACH_KAFKA, value: "kafka.example.com:9093"}
            - {name: REACH_KAFKA_SCRAM, value: "true"}
          envFrom:
            - secretRef: {name: shop-connector}  # REACH_KEY and SHOP_TOKEN
          volumeMounts:
            - {name: manifest, mountPath: /connector, readOnly: true}
      volumes:
        - {name: manifest, configMap: {name: shop-1-0-0}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: reach-shop-1-0-0}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: shop-1-0-0}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {name: reach-kafka}
spec:
  secretTargetRef:
    - {parameter: username, name: reach-scaler, key: username}
    - {parameter: password, name: reach-scaler, key: password}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: reach-shop-1-0-0}
spec:
  scaleTargetRef: {name: reach-shop-1-0-0}
  minReplicaCount: 2
  maxReplicaCount: 4  # Replicas share one concurrency_limit: more help only when CPU is the bottleneck.
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {stabilizationWindowSeconds: 30}
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    - type: kafka
      authenticationRef: {name: reach-kafka}
      metadata:
        bootstrapServersFromEnv: REACH_KAFKA
        consumerGroup: reach.connector.shop.1.0.0
        topic: reach.invocations.shop
        lagThreshold: "1000"
        offsetResetPolicy: earliest
        sasl: scram_sha512
        tls: enable
