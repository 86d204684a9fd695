apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: trainyard-default-editor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trainyard}
subjects:
  - {kind: ServiceAccount, name: default-editor}
