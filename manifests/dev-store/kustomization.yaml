# An object store for a cluster without Kubeflow. Its data is deleted with its pod.
# docs/components.md shows how to create its secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [store.yaml]
