# A template for a team's connector, here with the shop's manifest. It gets its own key, and no secret of the platform.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shop
resources: [connector.yaml]
components: [../hardening]
labels:
  - {pairs: {app.kubernetes.io/name: reach}, includeSelectors: true}
images:
  - {name: reach, newName: registry.example.com/reach, newTag: 0.1.0}
