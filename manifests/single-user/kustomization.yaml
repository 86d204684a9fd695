# kubectl apply -k manifests/single-user
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kubeflow
resources: [../rbac, ../network-policy, binding.yaml]
