# For launchers that KFP does not start: `trainyard train --on kubernetes`, and plain Argo.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: trainyard
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: trainyard
rules:
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [create, get, delete]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [create, get, list, delete]
  # The launcher monitors the worker pods, and replaces a frozen worker.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kfp-launcher]
    verbs: [get]
  # If you set store_secret, add that secret's name here.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [mlpipeline-minio-artifact, trainyard-mlflow]
    verbs: [get]
  # The launcher creates a Secret for store credentials or certificates that the workers cannot reference directly.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # Argo's executor reports a step's outputs through this resource.
  - apiGroups: [argoproj.io]
    resources: [workflowtaskresults]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: trainyard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trainyard}
subjects:
  - {kind: ServiceAccount, name: trainyard}
