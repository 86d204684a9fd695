# kubectl apply -k manifests/profile --namespace YOUR-PROFILE
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../rbac, ../network-policy, binding.yaml]
