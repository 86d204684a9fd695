apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: trainyard-pipeline-runner
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trainyard}
subjects:
  - {kind: ServiceAccount, name: pipeline-runner}
