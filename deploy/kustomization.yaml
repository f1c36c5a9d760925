# `kubectl apply -k deploy` applies kuberay.yaml, and hands the service a copy to read its GPUs from.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: millpond
resources: [kuberay.yaml]
configMapGenerator:
  - name: millpond-cluster
    files: [kuberay.yaml]
    options: {disableNameSuffixHash: true}  # kustomize cannot rename it inside a RayCluster
