# Settings shared by every Reach pod. Its container must be named `reach`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - {path: pod.yaml, target: {kind: Deployment|Job}}
  - {path: daemon.yaml, target: {kind: Deployment}}
