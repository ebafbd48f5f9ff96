apiVersion: apps/v1
kind: Deployment
metadata:
  name: reach-recorder
  labels: {app.kubernetes.io/component: recorder}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: recorder}
  template:
    metadata:
      labels: {app.kubernetes.io/component: recorder}
    spec:
      containers:
        - name: reach
          image: reach
          command: [reach, recorder]
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: reach-recorder}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: recorder}
