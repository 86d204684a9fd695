# The rendezvous, Gloo and NCCL do not authenticate peers, so only this namespace's workers may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trainyard
spec:
  podSelector:
    matchExpressions:
      - {key: trainyard/role, operator: In, values: [launcher, worker]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {trainyard/role: worker}
